"""The workloads that `bench` runs, by name."""

import math
import random
from dataclasses import replace
from itertools import product

from weft_attn.integrations.cli._bench.quantized import INT4, NVFP4, TURBOQUANT, QuantizedWorkload
from weft_attn.integrations.cli._bench.report import SuiteName
from weft_attn.integrations.cli._bench.sparse import SparseWorkload
from weft_attn.integrations.cli._bench.workload import Branches, Workload

Suite = dict[str, Workload]

_K = 1024
_SWEEP_REQUESTS = (1, 4, 12, 16, 64, 100, 256, 512)
_SWEEP_KEYS = (256, _K, 3000, 4 * _K, 16 * _K, 40000, 64 * _K, 128 * _K)
SWEEP_PAGE_SIZES = (16, 64)


def _ragged(count: int, median: int) -> list[int]:
    """Log-normal lengths, the same in every run."""
    draw = random.Random(count)
    return [int(draw.lognormvariate(math.log(median), 1.0)) + 1 for _ in range(count)]


def _decodes(count: int, median: int, prefix: int = 0) -> list[tuple[int, int]]:
    return [(1, prefix + keys) for keys in _ragged(count, median)]


def _drafts(count: int, queries: int, median: int) -> list[tuple[int, int]]:
    return [(queries, context + queries) for context in _ragged(count, median)]


def _prompts(count: int, median: int) -> list[tuple[int, int]]:
    return [(keys, keys) for keys in _ragged(count, median)]


_SKEWED = [(1, 64 * _K)] + [(1, 512)] * 63
_D64_SINKS = Workload(heads=64, head_dim=64, value_dim=64, sinks=True)
_D256_SOFTCAP = Workload(heads=16, head_dim=256, value_dim=256, softcap=50.0)
_D256_GQA8 = Workload(heads=16, kv_heads=2, head_dim=256, value_dim=256)
_D512 = Workload(kv_heads=4, head_dim=512, value_dim=512)
_MLA = Workload(_decodes(64, 4 * _K), kv_heads=1, head_dim=576, value_dim=512, mla=True)

CORE: Suite = {
    "prefill 16x1k": Workload([(_K, _K)] * 16),
    "prefill 4x4k": Workload([(4 * _K, 4 * _K)] * 4),
    "prefill 1x16k": Workload([(16 * _K, 16 * _K)]),
    "prefill ragged": Workload(_prompts(24, 256)),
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
    "speculative 32x4 ragged": Workload(_drafts(32, 4, 4 * _K)),
    "mixed 512 + 96 decodes": Workload([*_decodes(96, 2 * _K), (512, 4 * _K)]),
    "mixed 2k + 64 decodes": Workload([(1, 4 * _K)] * 64 + [(2 * _K, 8 * _K)]),
    "shared prefix 64x8k": Workload([(1, 8 * _K + 256)] * 64, shared_prefix=8 * _K),
    "invariant skewed": Workload(_SKEWED, invariant=True),
    "mla 16 heads": replace(_MLA, heads=16),
    "mla 128 heads": replace(_MLA, heads=128),
}

WIDE: Suite = {
    "prefill mla 192/128": Workload([(8 * _K, 8 * _K)], heads=16, kv_heads=16, head_dim=192),
    "prefill d256 gqa8": replace(_D256_GQA8, lengths=[(8 * _K, 8 * _K)]),
    "prefill d512": replace(_D512, lengths=[(4 * _K, 4 * _K)]),
    "prefill invariant 4x4k": replace(CORE["prefill 4x4k"], invariant=True),
    "prefill agent turns": Workload([(size + 16, 8 * _K + 40 * size) for size in _ragged(16, 60)]),
    "encoder ragged d64": Workload(_prompts(256, 80), heads=12, kv_heads=12, head_dim=64, value_dim=64, causal=False),
    "encoder images d72": Workload([(2500, 2500)] * 4, heads=16, kv_heads=16, head_dim=72, value_dim=72, causal=False),
    "decode d256 gqa8": replace(_D256_GQA8, lengths=_decodes(48, 8 * _K)),
    "decode d512": replace(_D512, lengths=_decodes(24, 4 * _K)),
    "decode fp8 4x16k": Workload([(1, 16 * _K)] * 4, heads=16, kv_heads=2, fp8=True),
    "decode fp8 gqa16": Workload(_decodes(64, 8 * _K), heads=64, kv_heads=4, fp8=True),
    "decode invariant 20x4k": replace(CORE["decode 20x4k"], invariant=True),
    "speculative 24x8 gqa8": Workload(_drafts(24, 8, 8 * _K), heads=64),
    "speculative 8x16 fp8": Workload(_drafts(8, 16, 16 * _K), fp8=True),
    "mixed invariant": replace(CORE["mixed 2k + 64 decodes"], invariant=True),
    "shared prefix tree": Workload([(1, 20 * _K + 256)] * 128, shared_prefix=16 * _K, branches=Branches(4, 4 * _K)),
    "shared prefix rollouts": Workload(_decodes(384, 200, prefix=4 * _K), branches=Branches(16, 4 * _K)),
    "shared prefix 32k gqa8": Workload(_decodes(96, 300, prefix=32 * _K), kv_heads=4, shared_prefix=32 * _K),
    "mla fp8 16 heads": replace(_MLA, heads=16, fp8=True),
    "mla fp8 128 heads": replace(_MLA, heads=128, fp8=True),
    "mla speculative 16 heads": replace(_MLA, lengths=_drafts(32, 3, 8 * _K), heads=16),
    "mla 1x64k": replace(_MLA, lengths=[(1, 64 * _K)], heads=16),
}

STANDARD: Suite = CORE | WIDE

SPARSE: Suite = {
    **{
        f"sparse decode {cache} b{requests} h{heads}": SparseWorkload([(1, 16 * _K)] * requests, heads, ds_mla=ds_mla)
        for cache, ds_mla in (("bf16", False), ("fp8_ds_mla", True))
        for requests, heads in ((1, 16), (32, 16), (128, 16), (32, 64), (128, 128))
    },
    "sparse mtp fp8_ds_mla b32x2 h16": SparseWorkload([(2, 16 * _K)] * 32, heads=16, ds_mla=True),
    "sparse prefill bf16 h16": SparseWorkload([(4 * _K, 32 * _K)], heads=16),
    "sparse prefill bf16 h128": SparseWorkload([(4 * _K, 32 * _K)], heads=128),
    "sparse prefill fp8_ds_mla h16": SparseWorkload([(4 * _K, 32 * _K)], heads=16, ds_mla=True),
}

FOUR_BIT: Suite = {
    **{
        f"{name} decode {requests}x{keys}k": QuantizedWorkload([(1, keys * _K)] * requests, kv_dtype=kv_dtype)
        for name, kv_dtype in (("int4", INT4), ("turboquant", TURBOQUANT), ("nvfp4", NVFP4))
        for requests, keys in ((1, 32), (64, 8))
    },
    "int4 prefill chunk 2k of 32k": QuantizedWorkload([(2 * _K, 32 * _K)], kv_dtype=INT4),
}

FOR_A_MODEL: Suite = {
    name: CORE[name]
    for name in (
        *("prefill 16x1k", "prefill 4x4k", "prefill chunk 2k of 32k"),
        *("decode 1x1k", "decode 1x32k", "decode 20x4k", "decode 256x1k", "decode ragged 128"),
        *("speculative 32x4 ragged", "mixed 2k + 64 decodes"),
    )
}

ACCURACY_FOR_A_MODEL: Suite = {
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
ACCURACY: Suite = ACCURACY_FOR_A_MODEL | {
    "prefill d72": replace(WIDE["encoder images d72"], lengths=[(2500, 2500)]),
    "prefill d512": replace(_D512, lengths=[(2 * _K, 2 * _K)]),
    "prefill turns gqa7": Workload([(47, 20 * _K), (130, 5 * _K)], heads=28, kv_heads=4),
    "speculative 8x16": Workload(_drafts(8, 16, 4 * _K)),
    "speculative 8x16 fp8": Workload(_drafts(8, 16, 4 * _K), fp8=True),
    "shared prefix tree": Workload([(1, 5 * _K + 256)] * 96, shared_prefix=4 * _K, branches=Branches(4, _K)),
    "mla fp8 16 heads": WIDE["mla fp8 16 heads"],
    "mla fp8 128 heads": WIDE["mla fp8 128 heads"],
}


def suite_of(workload: str) -> SuiteName:
    named: dict[SuiteName, Suite] = {"sparse": SPARSE, "4bit": FOUR_BIT, "wide": WIDE}
    return next((name for name, suite in named.items() if workload in suite), "core")


def sweep(page_sizes: tuple[int, ...]) -> Suite:
    return {
        f"decode {requests}x{spell_length(keys)} page {size}": Workload([(1, keys)] * requests, page_size=size)
        for size, requests, keys in product(page_sizes, _SWEEP_REQUESTS, _SWEEP_KEYS)
    }


def spell_length(keys: int) -> str:
    return str(keys) if keys % _K else f"{keys // _K}k"
