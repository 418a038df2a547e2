"""Times the CPU's part of each entry point, with lengths that change at every call, as a server's do."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import weft_attn

HEADS, KV_HEADS, DIM, PAGE, REQUESTS, PAGES = 32, 8, 128, 16, 8, 4
STEPS, ROUNDS = 48, 41  # a round is short enough for the GPU's queue to take it whole

Call = Callable[[], object]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ints(values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


CACHES = randn(REQUESTS * PAGES, PAGE, KV_HEADS, DIM), randn(REQUESTS * PAGES, PAGE, KV_HEADS, DIM)
LAYOUT = (
    ints([*range(REQUESTS), REQUESTS + 40]),
    ints([PAGES * PAGE] * REQUESTS),
    ints(range(REQUESTS * PAGES)).view(REQUESTS, PAGES),
)
PLAN = weft_attn.plan_attention(randn(64 + STEPS, HEADS, DIM), *CACHES, *LAYOUT, causal=True)


def dense_decode(step: int) -> Call:
    q, k = randn(1, 1, HEADS, DIM), randn(1, 100 + step, KV_HEADS, DIM)
    return lambda: weft_attn.attention(q, k, k, causal=True)


def ragged_prefill(step: int) -> Call:
    q, k, offsets = randn(64 + step, HEADS, DIM), randn(64 + step, KV_HEADS, DIM), ints([0, 20, 64 + step])
    return lambda: weft_attn.ragged_attention(q, k, k, offsets, causal=True)


def paged_step(step: int) -> Call:
    q, out = randn(64 + step, HEADS, DIM), randn(64 + step, HEADS, DIM)
    return lambda: weft_attn.paged_attention(q, *CACHES, *LAYOUT, plan=PLAN, out=out)


def cache_write(step: int) -> Call:
    k, slots = randn(1 + step, KV_HEADS, DIM), ints(range(1 + step))
    return lambda: weft_attn.write_cache(k, k, *CACHES, slots)


def plan_update(step: int) -> Call:
    return lambda: PLAN.update(*LAYOUT)


def combine(step: int) -> Call:
    outputs, lses = randn(2, 1 + step, HEADS, DIM), randn(2, 1 + step, HEADS).float()
    return lambda: weft_attn.combine(outputs, lses)


def microseconds(calls: list[Call]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e6 / len(calls)


def main() -> None:
    if len(sys.argv) > 1:
        sys.exit(__doc__)
    print("| Call | CPU time, µs |\n|---|--:|")
    for prepare in dense_decode, ragged_prefill, paged_step, cache_write, plan_update, combine:
        calls = list(map(prepare, range(STEPS)))
        median = statistics.median(microseconds(calls) for _ in range(ROUNDS))
        print(f"| {prepare.__name__.replace('_', ' ')} | {median:.1f} |")


if __name__ == "__main__":
    main()
