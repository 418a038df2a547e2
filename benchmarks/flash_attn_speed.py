"""Times Weft's FlashAttention-3 functions beside vLLM's FlashAttention-3, eagerly, so that the host's time counts.

The workloads are the core suite's plain ones. Every call plans for itself and allocates its output.
"""

import argparse
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weft_attn._host.compiling import compile_ahead
from weft_attn.integrations import flash_attn_interface as weft
from weft_attn.integrations.cli._bench.batch import Batch
from weft_attn.integrations.cli._bench.suites import CORE
from weft_attn.integrations.cli._bench.timing import CAREFUL
from weft_attn.integrations.cli._bench.workload import Workload
from weft_attn.integrations.vllm._cli.peer_kernels import flash_attention

ROUND_SECONDS = 0.01
FEWEST_CALLS, MOST_CALLS = 8, 128  # of a round, which the GPU's queue has to take whole
PEER_SPLITS = 0, 1  # its heuristic, and none. The faster counts

Layers = list[Callable[[], Tensor]]


class Pair(NamedTuple):
    form: str
    ours: Layers
    theirs: list[Layers]


class Timing(NamedTuple):
    """Microseconds a call."""

    total: float
    host: float


def is_plain(work: Workload) -> bool:
    return work == Workload(work.lengths, work.heads, work.kv_heads)


def pairs(batch: Batch, peer: Any) -> Iterator[Pair]:
    """The batch in pages, packed end to end, and if its requests are all alike as a dense one."""
    work, q, offsets = batch.work, batch.q, batch.offsets
    requests, longest = len(work.lengths), (work.max_queries, work.max_keys)

    def layers(function: Any, q: Tensor, caches: Any, *arguments: Any, **keywords: Any) -> Layers:
        return [functools.partial(function, q, k, v, *arguments, causal=True, **keywords) for k, v in caches]

    def theirs(caches: Any, **keywords: Any) -> list[Layers]:
        arguments = work.max_queries, offsets, work.max_keys
        return [layers(peer, q, caches, *arguments, **keywords, num_splits=n, fa_version=3) for n in PEER_SPLITS]

    def by_request(x: Tensor) -> Tensor:
        return x.unflatten(0, (requests, -1))

    paging = {"cache_seqlens": batch.key_lengths, "page_table": batch.table}
    if len(q) == requests * work.max_queries:
        ours = layers(weft.flash_attn_with_kvcache, by_request(q), batch.caches, **paging)
    else:
        packing = {"cu_seqlens_q": offsets, "max_seqlen_q": work.max_queries}
        ours = layers(weft.flash_attn_with_kvcache, q, batch.caches, **paging, **packing)
    yield Pair("paged", ours, theirs(batch.caches, seqused_k=batch.key_lengths, block_table=batch.table))

    keys = [keys for _, keys in work.lengths]
    key_offsets = batch.integers([0, *accumulate(keys)])
    packed = [
        [torch.cat([x[pages].flatten(0, 1)[:n] for pages, n in zip(batch.pages, keys, strict=True)]) for x in cache]
        for cache in batch.caches
    ]
    unpaged = theirs(packed, cu_seqlens_k=key_offsets)
    yield Pair("varlen", layers(weft.flash_attn_varlen_func, q, packed, offsets, key_offsets, *longest), unpaged)
    if len(set(work.lengths)) == 1:
        yield Pair("dense", layers(weft.flash_attn_func, by_request(q), [map(by_request, x) for x in packed]), unpaged)


def run(layers: Layers, count: int, rest: float) -> Timing:
    calls = [layers[index % len(layers)] for index in range(count)]
    torch.cuda.synchronize()
    time.sleep(rest)  # so that no one inherits the other's power limit
    calls[-1]()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    launched = time.perf_counter()
    torch.cuda.synchronize()
    return Timing((time.perf_counter() - start) * 1e6 / count, (launched - start) * 1e6 / count)


def measure(pair: Pair, rounds: int, rest: float) -> tuple[Timing, Timing]:
    """Ours, and the peer's best. Each is the median of rounds in which they take turns."""
    everyone = [pair.ours, *pair.theirs]
    ours, *theirs = (layers[0]().flatten().float() for layers in everyone)
    if not (error := max(float((ours - other).norm() / other.norm()) for other in theirs)) < 0.01:
        raise RuntimeError(f"the {pair.form} outputs differ by {error:.3g} of their norm")
    count = max(FEWEST_CALLS, min(MOST_CALLS, int(ROUND_SECONDS * 1e6 / run(pair.ours, FEWEST_CALLS, 0).total)))
    timings = [[run(layers, count, rest) for layers in everyone] for _ in range(rounds)]
    medians = [Timing(*map(statistics.median, zip(*each, strict=True))) for each in zip(*timings, strict=True)]
    return medians[0], min(medians[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the workloads whose names match")
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rest", type=float, default=0.03, metavar="SECONDS", help="before each round")
    arguments = parser.parse_args()
    suite = {
        name: replace(work, page_size=arguments.page_size)
        for name, work in CORE.items()
        if is_plain(work) and re.search(arguments.only, name)
    }
    if not suite:
        parser.error(f"no plain workload matches {arguments.only!r}")
    _, peer = flash_attention(3)
    compile_ahead(lambda: [pair.ours[0]() for work in suite.values() for pair in pairs(Batch(work, 1, "cuda"), peer)])

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Times are µs a call.\n")
    print("| Workload | Form | FA3 | Weft | Speed-up | FA3's host | Weft's host |\n|---|---|--:|--:|--:|--:|--:|")
    speed_ups: dict[str, list[float]] = {}
    for name, work in suite.items():
        for pair in pairs(Batch(work, CAREFUL.layers(work), "cuda"), peer):
            ours, theirs = measure(pair, arguments.rounds, arguments.rest)
            speed_ups.setdefault(pair.form, []).append(speed_up := theirs.total / ours.total)
            figures = f"{theirs.total:.1f} | {ours.total:.1f} | {speed_up:.2f} | {theirs.host:.0f} | {ours.host:.0f}"
            print(f"| {name} | {pair.form} | {figures} |", flush=True)
    print("\n| Form | Rows | Geometric mean | Lowest |\n|---|--:|--:|--:|")
    for form, values in (speed_ups | {"all": [value for each in speed_ups.values() for value in each]}).items():
        print(f"| {form} | {len(values)} | {statistics.geometric_mean(values):.3f} | {min(values):.2f} |")


if __name__ == "__main__":
    main()
