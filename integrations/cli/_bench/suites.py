"""The workloads that `bench` runs, by name."""

import math
import random
from dataclasses import replace
from itertools import product

from weft_attn.integrations.cli._bench.workload import Workload

Suite = dict[str, Workload]

_K = 1024
_SWEEP_REQUESTS = (1, 4, 12, 16, 64, 100, 256, 512)
_SWEEP_KEYS = (256, _K, 3000, 4 * _K, 16 * _K, 40000, 64 * _K, 128 * _K)
SWEEP_PAGE_SIZES = (16, 64)


def _ragged(count: int, median: int) -> list[int]:
    """Log-normal lengths, the same in every run."""
    draw = random.Random(count)
    return [int(draw.lognormvariate(math.log(median), 1.0)) + 1 for _ in range(count)]


def _decodes(count: int, median: int) -> list[tuple[int, int]]:
    return [(1, keys) for keys in _ragged(count, median)]


_SKEWED = [(1, 64 * _K)] + [(1, 512)] * 63
_D64_SINKS = Workload(heads=64, head_dim=64, value_dim=64, sinks=True)
_D256_SOFTCAP = Workload(heads=16, head_dim=256, value_dim=256, softcap=50.0)
_MLA = Workload(_decodes(64, 4 * _K), kv_heads=1, head_dim=576, value_dim=512, mla=True)

STANDARD: Suite = {
    "prefill 16x1k": Workload([(_K, _K)] * 16),
    "prefill 4x4k": Workload([(4 * _K, 4 * _K)] * 4),
    "prefill 1x16k": Workload([(16 * _K, 16 * _K)]),
    "prefill ragged": Workload([(keys, keys) for keys in _ragged(24, 256)]),
    "prefill chunk 2k of 32k": Workload([(2 * _K, 32 * _K)]),
    "prefill d64 sinks": replace(_D64_SINKS, lengths=[(4 * _K, 4 * _K)] * 2),
    "prefill d256 softcap": replace(_D256_SOFTCAP, lengths=[(4 * _K, 4 * _K)] * 2),
    "prefill fp8 4x4k": Workload([(4 * _K, 4 * _K)] * 4, fp8=True),
    "decode 1x1k": Workload([(1, _K)]),
    "decode 1x32k": Workload([(1, 32 * _K)]),
    "decode 1x128k": Workload([(1, 128 * _K)]),
    "decode 20x4k": Workload([(1, 4 * _K)] * 20),
    "decode 256x1k": Workload([(1, _K)] * 256),
    "decode ragged 128": Workload(_decodes(128, _K)),
    "decode skewed": Workload(_SKEWED),
    "decode one kv head": Workload(_decodes(32, 4 * _K), heads=8, kv_heads=1),
    "decode gqa7": Workload(_decodes(64, 2 * _K), heads=28, kv_heads=4),
    "decode d64 window sinks": replace(_D64_SINKS, lengths=[(1, 4 * _K)] * 64, window=128),
    "decode d256 softcap": replace(_D256_SOFTCAP, lengths=[(1, 4 * _K)] * 32),
    "decode fp8 64x8k": Workload([(1, 8 * _K)] * 64, fp8=True),
    "speculative 1x4 of 64k": Workload([(4, 64 * _K)]),
    "speculative 32x4 ragged": Workload([(4, keys + 4) for keys in _ragged(32, 4 * _K)]),
    "mixed 512 + 96 decodes": Workload([*_decodes(96, 2 * _K), (512, 4 * _K)]),
    "mixed 2k + 64 decodes": Workload([(1, 4 * _K)] * 64 + [(2 * _K, 8 * _K)]),
    "shared prefix 64x8k": Workload([(1, 8 * _K + 256)] * 64, shared_prefix=8 * _K),
    "invariant skewed": Workload(_SKEWED, invariant=True),
    "mla 16 heads": replace(_MLA, heads=16),
    "mla 128 heads": replace(_MLA, heads=128),
}

FOR_A_MODEL: Suite = {
    name: STANDARD[name]
    for name in (
        *("prefill 16x1k", "prefill 4x4k", "prefill chunk 2k of 32k"),
        *("decode 1x1k", "decode 1x32k", "decode 20x4k", "decode 256x1k", "decode ragged 128"),
        *("speculative 32x4 ragged", "mixed 2k + 64 decodes"),
    )
}

ACCURACY: Suite = {
    name + " fp8" * fp8: Workload(lengths, fp8=fp8)
    for fp8 in (False, True)
    for name, lengths in {
        "prefill 4x1k": [(_K, _K)] * 4,
        "prefill 1x4k": [(4 * _K, 4 * _K)],
        "prefill chunk 256 of 128k": [(256, 128 * _K)],
        "decode ragged 32": _decodes(32, 2 * _K),
        "decode 2x128k": [(1, 128 * _K)] * 2,
    }.items()
}


def sweep(page_sizes: tuple[int, ...]) -> Suite:
    return {
        f"decode {requests}x{spell_length(keys)} page {size}": Workload([(1, keys)] * requests, page_size=size)
        for size, requests, keys in product(page_sizes, _SWEEP_REQUESTS, _SWEEP_KEYS)
    }


def spell_length(keys: int) -> str:
    return str(keys) if keys % _K else f"{keys // _K}k"
