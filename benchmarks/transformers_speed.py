"""Times attn_implementation="weft" beside "sdpa" in one run, and measures a gpt-oss shape's memory in training.

Models are built from configs with random weights, so nothing is downloaded. It prints Markdown tables.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import weft_attn
import weft_attn.integrations.transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
IMPLEMENTATIONS = ("sdpa", "weft")
MEMORY = "gpt-oss memory, forward and backward"

Run = Callable[[], Tensor | None]  # returns a result that both implementations must agree on, if it has one


@dataclass(frozen=True)
class Sizes:
    llama: dict[str, int]
    gpt_oss: dict[str, int]
    k: int  # the tokens that "1k" stands for
    new_tokens: int
    repeats: int


FULL = Sizes(
    llama={
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128256,
        "num_hidden_layers": 4,
    },
    # One sliding and one full layer of gpt-oss-20b, with only as many experts as a token uses.
    gpt_oss={"num_hidden_layers": 2, "num_local_experts": 4, "vocab_size": 1024},
    k=1024,
    new_tokens=64,
    repeats=7,
)
_TINY_MODEL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 1024,
}
TINY = Sizes(_TINY_MODEL | {"num_hidden_layers": 1}, FULL.gpt_oss | _TINY_MODEL, k=4, new_tokens=2, repeats=1)


def llama(sizes: Sizes, implementation: str) -> Any:
    """The same weights for each implementation. It has no end token, so every answer has its full length."""
    config = transformers.LlamaConfig(**sizes.llama, max_position_embeddings=131072, eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=DTYPE)
    return model.eval().requires_grad_(False)


def prompts(*lengths: int) -> dict[str, Tensor]:
    """Padded on the left, as a tokenizer gives them."""
    longest = max(lengths)
    ids = torch.randint(3, 1024, (len(lengths), longest), generator=torch.Generator().manual_seed(0))
    real = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * real).to(DEVICE), "attention_mask": real.long().to(DEVICE)}


def padded_batch(sizes: Sizes) -> dict[str, Tensor]:
    return prompts(*(count * sizes.k for count in range(1, 9)))


def prefill(model: Any, inputs: dict[str, Tensor]) -> Run:
    return lambda: model(**inputs, logits_to_keep=1).logits


def generate(model: Any, inputs: dict[str, Tensor], new_tokens: int, **options: Any) -> Run:
    def run() -> None:
        model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, **options)

    return run


def padded_prefill(sizes: Sizes, implementation: str) -> Run:
    return prefill(llama(sizes, implementation), padded_batch(sizes))


def long_prefill(sizes: Sizes, implementation: str) -> Run:
    return prefill(llama(sizes, implementation), {"input_ids": prompts(8 * sizes.k)["input_ids"]})


def long_masked_prefill(sizes: Sizes, implementation: str) -> Run:
    return prefill(llama(sizes, implementation), prompts(8 * sizes.k))


def static_generate(sizes: Sizes, implementation: str) -> Run:
    """On a GPU, transformers compiles the steps into CUDA graphs."""
    model = llama(sizes, implementation)
    cache = transformers.StaticCache(config=model.config, max_cache_len=32 * sizes.k)
    answer = generate(model, padded_batch(sizes), sizes.new_tokens, past_key_values=cache)

    def run() -> None:
        answer()
        cache.reset()

    return run


def short_generate(sizes: Sizes, implementation: str) -> Run:
    return generate(llama(sizes, implementation), prompts(32), sizes.new_tokens)


def padded_generate(sizes: Sizes, implementation: str) -> Run:
    return generate(llama(sizes, implementation), padded_batch(sizes), sizes.new_tokens)


def attention_with_backward(sizes: Sizes, implementation: str) -> Run:
    heads, kv_heads, dim = (sizes.llama[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    torch.manual_seed(0)
    q, k, v, d_out = (
        torch.randn(4, 4 * sizes.k, count, dim, dtype=DTYPE, device=DEVICE)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    inputs = [operand.requires_grad_() for operand in (q, k, v)]

    def flash() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            operands = (operand.transpose(1, 2) for operand in inputs)
            return scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True).transpose(1, 2)

    forward = flash if implementation == "sdpa" else lambda: weft_attn.attention(*inputs, causal=True)
    return lambda: torch.autograd.grad(forward(), inputs, d_out)[1]


WORK = {
    "Prefill, 8 prompts of 1k to 8k tokens, left-padded": padded_prefill,
    "Prefill, one 8k prompt": long_prefill,
    "Prefill, one 8k prompt with a mask of ones": long_masked_prefill,
    "`generate`, static cache of 32k, that padded batch": static_generate,
    "`generate`, default cache, that padded batch": padded_generate,
    "`generate`, default cache, one short prompt": short_generate,
    "Attention forward plus backward, 4 x 4k causal, over SDPA's flash kernel": attention_with_backward,
}


def milliseconds(run: Run) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def compare(prepare: Callable[[Sizes, str], Run], sizes: Sizes) -> str:
    """Median times. The implementations take turns, so that a drift in the clock speed reaches both."""
    runs = [prepare(sizes, implementation) for implementation in IMPLEMENTATIONS]
    for _ in range(3):  # compiles, and records CUDA graphs
        expected, result = (run() for run in runs)
    rounds = [[milliseconds(run) for run in runs] for _ in range(sizes.repeats)]
    sdpa, weft = map(statistics.median, zip(*rounds, strict=True))
    difference = ""
    if expected is not None and result is not None:
        difference = f"{(result.float() - expected.float()).norm() / expected.float().norm():.1e}"
    return f"{sdpa:.2f} | {weft:.2f} | {sdpa / weft:.2f} | {difference}"


def report_memory(sizes: Sizes) -> None:
    """The peak beyond weights and their gradients. Equal bytes a token at each length mean linear memory."""
    config = transformers.GptOssConfig(**sizes.gpt_oss)
    with torch.device(DEVICE):
        model = transformers.AutoModel.from_config(
            config, attn_implementation="weft", experts_implementation="eager", dtype=DTYPE
        )

    def step(length: int) -> None:
        model(**prompts(length), use_cache=False).last_hidden_state.square().mean().backward()

    step(sizes.k)  # allocates the gradients
    print(f"\n| {MEMORY} | Peak, MiB | KiB a token |\n|---|--:|--:|")
    for length in 8 * sizes.k, 16 * sizes.k, 32 * sizes.k:
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        step(length)
        peak = torch.cuda.max_memory_allocated() - held
        figures = f"{peak / 2**20:.0f} | {peak / length / 2**10:.1f}" if DEVICE == "cuda" else "needs a GPU | "
        print(f"| {length} tokens | {figures} |", flush=True)
    if not all(parameter.grad.isfinite().all() for parameter in model.parameters()):
        sys.exit("The gradients are not finite.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="run the rows whose names match, in any case")
    parser.add_argument("--tiny", action="store_true", help="check this script on toy sizes; needs no GPU")
    arguments = parser.parse_args()
    try:
        chosen = [name for name in (*WORK, MEMORY) if re.search(arguments.only, name, re.IGNORECASE)]
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join((*WORK, MEMORY))}")
    if DEVICE == "cpu" and not arguments.tiny:
        parser.error("there is no GPU; --tiny runs without one")

    sizes = TINY if arguments.tiny else FULL
    transformers.logging.set_verbosity_error()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{hardware}, {DTYPE}, {versions}" + ". Toy sizes: the figures mean nothing" * arguments.tiny)
    if timed := [name for name in chosen if name in WORK]:
        print("\n| Work | `sdpa`, ms | Weft, ms | Speed over `sdpa` | Relative difference |\n|---|--:|--:|--:|--:|")
    for name in timed:
        print(f"| {name} | {compare(WORK[name], sizes)} |", flush=True)
    if MEMORY in chosen:
        report_memory(sizes)


if __name__ == "__main__":
    main()
