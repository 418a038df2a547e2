"""Times a decode and a prefill chunk over each cache format, with bfloat16 queries and 32 heads over 8 of size 128."""

import argparse
from typing import Any

import torch
from triton.testing import do_bench_cudagraph

import weft_attn

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 64
LOADS = {"decode 64x8k": (64, 1, 8192), "prefill chunk 2k of 32k": (1, 2048, 32768)}  # requests, queries, keys
ELEMENTS = {"bfloat16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
BY_TOKEN = {"fp8_per_token_head": torch.float8_e4m3fn, "int8_per_token_head": torch.int8}
FORMATS = [*ELEMENTS, *BY_TOKEN, "turboquant_k8v4", "nvfp4", "int4_per_token_head", "turboquant_4bit_nc"]


def filled_cache(name: str, pages: int) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """K, V and the options that say how to read them."""
    slots, options = (pages, PAGE, KV_HEADS), {}
    if name in ELEMENTS | BY_TOKEN:
        k_cache, v_cache = torch.empty(2, *slots, DIM, dtype=(ELEMENTS | BY_TOKEN)[name])
    else:
        k_cache, v_cache = weft_attn.make_cache(*slots, DIM, kv_dtype=name)
        options = {"kv_dtype": name}
    if name in BY_TOKEN:
        options = {"k_scale": torch.empty(slots), "v_scale": torch.empty(slots)}
    k, v = torch.randn(2, pages * PAGE, KV_HEADS, DIM, dtype=torch.bfloat16)
    weft_attn.write_cache(k, v, k_cache, v_cache, torch.arange(len(k)), **options)
    return k_cache, v_cache, options


def microseconds(name: str, requests: int, queries: int, keys: int) -> float:
    pages = requests * keys // PAGE
    k_cache, v_cache, options = filled_cache(name, pages)
    q = torch.randn(requests * queries, HEADS, DIM, dtype=torch.bfloat16)
    layout = (
        torch.arange(requests + 1) * queries,
        torch.full((requests,), keys),
        torch.randperm(pages).view(requests, -1),
    )
    batch = q, k_cache, v_cache, *(index.int() for index in layout)
    plan = weft_attn.plan_attention(*batch, causal=True, max_query_length=queries, **options)
    return 1000 * do_bench_cudagraph(
        lambda: weft_attn.paged_attention(*batch, plan, **options), 4, return_mode="median"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", type=str.lower, choices=FORMATS, default=FORMATS)
    formats = parser.parse_args().formats
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.set_default_device("cuda")
    print(f"| Format | {' | '.join(f'{load}, µs' for load in LOADS)} |\n|---|--:|--:|")
    for name in formats:
        print(
            f"| `{name}` | {' | '.join(f'{microseconds(name, *load):,.0f}' for load in LOADS.values())} |", flush=True
        )
