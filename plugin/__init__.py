"""Weft: Triton attention kernels for inference servers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weft_attn._api.functions import (
        attention,
        combine,
        paged_attention,
        plan_attention,
        ragged_attention,
        sparse_attention,
        write_cache,
    )
    from weft_attn._api.layouts import from_interleaved, make_cache, pack_mask, to_interleaved
    from weft_attn._api.plan import Plan
    from weft_attn._api.tree import PrefixTree
    from weft_attn._base.chip import Chip
    from weft_attn._heuristics.config import KernelConfig, Workload, choose_config
    from weft_attn._reference.dropout import dropout_mask

__all__ = [
    "Chip",
    "KernelConfig",
    "Plan",
    "PrefixTree",
    "Workload",
    "attention",
    "choose_config",
    "combine",
    "dropout_mask",
    "from_interleaved",
    "make_cache",
    "pack_mask",
    "paged_attention",
    "plan_attention",
    "ragged_attention",
    "sparse_attention",
    "to_interleaved",
    "write_cache",
]
# They hold every public name.
_HOMES = "_api.functions", "_api.layouts", "_api.tree", "_heuristics.config", "_reference.dropout"


def __getattr__(name: str) -> Any:
    """Load the library at first use: vLLM imports this package in every process, also when it is not selected."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home in _HOMES:
        names = vars(importlib.import_module(f"{__name__}.{home}"))
        globals().update({public: names[public] for public in __all__ if public in names})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
