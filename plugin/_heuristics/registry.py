"""Every attention kernel, with all that it takes. A feature that no kernel lists is refused."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import (
    hopper_backward,
    hopper_head512,
    hopper_mla,
    hopper_prefill,
    invariant,
    portable,
    schedules,
    sparse,
)
from weft_attn._heuristics.constraints import Constraints
from weft_attn.kernels.planner.schedule import Schedule
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps import scores
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling

Phase = Literal["prefill", "decode", "sparse", "backward"]


class KernelSpec(NamedTuple):
    tier: Literal["portable", "hopper"]
    phase: Phase
    module: str  # within `weft_attn.kernels`. It has `prepare`, and is imported at first use
    features: frozenset[str]  # as `options.features` names them
    configure: Callable[[Shape, Chip, int], LaunchConfig]  # for requests of up to so many queries
    # Of a planned batch. Sparse kernels have no plan.
    schedule: Callable[[LaunchConfig, Shape, Chip, Constraints], tuple[LaunchConfig, Schedule]] = schedules.by_tile
    applies: Callable[[Shape, Chip], bool] = lambda shape, chip: True  # if not, passing it over is no fallback
    max_queries: int = portable.DECODE_QUERIES  # of a request that a decode kernel takes
    needs: Mapping[str, str] = {}  # for each reason that the next two may give
    shape_reason: Callable[[Shape], str | None] = lambda shape: None
    layout_reason: Callable[[Problem], str | None] = lambda problem: None
    reason_prefix: str = ""  # in the labels of weft_fallbacks_total
    fixed_tile: Callable[[Shape, Tiling], tuple[int, int]] | None = None  # keys, and bytes of shared memory
    optional: bool = False  # if it does not run, the next launch does its work


def _scales(form: str, names: str = "q k v out") -> set[str]:
    return {f"{name}_scale{form}" for name in names.split()}


# What the band, the epilogue and the host code give every kernel.
COMMON = frozenset(
    {"causal", "window", "scale", "sinks", "return_lse", "out", "out_dtype", "max_query_length", "config", "kv_dtype"}
    | _scales("")
)
_PORTABLE = COMMON | {
    *scores.OPTIONS,
    *("scale <= 0", "leading_keys", "key_spans", "mask", "packed_mask", "bias", "query_lengths", "key_lengths"),
    *("dropout_p", "dropout_seed", "num_splits", "batch_invariant"),
    *_scales(" by head"),
    *_scales(" by token", "k v"),
}
_SPARSE = frozenset(
    {"scale", "sinks", "num_splits", "return_lse", "out", "out_dtype", *_scales("", "k v"), *_scales(" by head", "k v")}
)
_PORTABLE_SPARSE = _SPARSE | {"scale <= 0", *_scales(" by token", "k v")}
# The backward kernels list their score options themselves, since each needs a derivative.
_DIFFERENTIATED = {"softcap", "alibi_slopes", "alibi_sqrt"}
BACKWARD = _PORTABLE - {*scores.OPTIONS, *_scales(" by head"), *_scales(" by token")} | _DIFFERENTIATED

HOPPER_PREFILL = KernelSpec(
    tier="hopper",
    phase="prefill",
    module="hopper.prefill.kernel",
    features=COMMON | {"softcap", "key_spans", "num_splits", *_scales(" by head")},
    configure=hopper_prefill.configure,
    schedule=schedules.by_tile,
    applies=lambda shape, chip: chip.capability == 90,
    needs=hopper_prefill.NEEDS,
    shape_reason=hopper_prefill.shape_reason,
    layout_reason=hopper_prefill.layout_reason,
    fixed_tile=hopper_prefill.tile,
)
HOPPER_DRAFTS = HOPPER_PREFILL._replace(
    phase="decode",
    features=HOPPER_PREFILL.features - {"key_spans", "num_splits"},
    configure=hopper_prefill.configure_drafts,
    schedule=schedules.persistent_drafts,
)
HOPPER_PREFIXES = HOPPER_DRAFTS._replace(configure=hopper_prefill.configure_prefixes, optional=True)
INVARIANT_PREFILL = HOPPER_PREFILL._replace(
    features=COMMON | {"batch_invariant", "softcap", *_scales(" by head", "v out")},
    configure=invariant.configure_prefill,
    schedule=schedules.persistent_segments,
    applies=invariant.suits_hopper,
    needs=invariant.NEEDS,
    layout_reason=invariant.layout_reason,
)
INVARIANT_DECODE = INVARIANT_PREFILL._replace(
    phase="decode", configure=invariant.configure_decode, applies=invariant.suits_hopper_decode
)
INVARIANT_PREFIXES = INVARIANT_DECODE._replace(configure=invariant.configure_prefixes, optional=True)
HOPPER_HEAD_512 = KernelSpec(
    tier="hopper",
    phase="prefill",
    module="hopper.head512.kernel",
    features=COMMON | {"num_splits", *_scales(" by head")},
    configure=hopper_head512.configure,
    schedule=hopper_head512.schedule,
    applies=lambda shape, chip: chip.capability == 90 and shape.head_dim == shape.value_dim == 512,
    needs=hopper_head512.NEEDS,
    shape_reason=hopper_head512.shape_reason,
    layout_reason=hopper_head512.layout_reason,
    reason_prefix="head512_",
    fixed_tile=hopper_head512.tile,
)
HEAD_512_DRAFTS = HOPPER_HEAD_512._replace(
    phase="decode",
    features=HOPPER_HEAD_512.features - {"num_splits"},
    configure=hopper_head512.configure_drafts,
    schedule=hopper_head512.schedule_drafts,
)
HOPPER_MLA = KernelSpec(
    tier="hopper",
    phase="decode",
    module="hopper.mla.kernel",
    features=COMMON | _scales(" by head"),
    configure=hopper_mla.configure,
    schedule=hopper_mla.schedule,
    applies=lambda shape, chip: chip.capability == 90 and shape.is_latent,
    max_queries=hopper_mla.MAX_QUERIES,
    needs=hopper_mla.NEEDS,
    shape_reason=hopper_mla.shape_reason,
    layout_reason=hopper_mla.layout_reason,
    reason_prefix="mla_",
    fixed_tile=hopper_mla.tile,
)
HOPPER_SPARSE = KernelSpec(
    tier="hopper",
    phase="sparse",
    module="hopper.sparse.kernel",
    features=_SPARSE,
    configure=sparse.configure,
    applies=lambda shape, chip: chip.capability == 90 and shape.kv_heads == 1 and shape.value_dim >= 256,
    needs=sparse.NEEDS,
    shape_reason=sparse.shape_reason,
    layout_reason=sparse.layout_reason,
    reason_prefix="sparse_",
    fixed_tile=sparse.tile,
)
HOPPER_BACKWARD = KernelSpec(
    tier="hopper",
    phase="backward",
    module="hopper.backward.kernel",
    features=COMMON
    | {"softcap", "key_spans", "num_splits", "batch_invariant", "query_lengths", "key_lengths", "scale <= 0"},
    configure=hopper_backward.configure,
    applies=lambda shape, chip: chip.capability == 90 and max(shape.head_dim, shape.value_dim) > 32,
    needs=hopper_backward.NEEDS,
    shape_reason=hopper_backward.shape_reason,
    layout_reason=hopper_prefill.layout_reason,
    reason_prefix="backward_",
)
PORTABLE: dict[Phase, KernelSpec] = {
    "prefill": KernelSpec("portable", "prefill", "portable.kernel", _PORTABLE, portable.prefill, schedules.by_tile),
    "decode": KernelSpec("portable", "decode", "portable.kernel", _PORTABLE, portable.decode, schedules.stream_k),
    "sparse": KernelSpec("portable", "sparse", "portable.sparse", _PORTABLE_SPARSE, sparse.configure_portable),
}
# The fastest first.
KERNELS = HOPPER_HEAD_512, HOPPER_PREFILL, HOPPER_MLA, HOPPER_SPARSE, HOPPER_BACKWARD, *PORTABLE.values()
INVARIANT_KERNELS = INVARIANT_PREFILL, INVARIANT_DECODE  # under batch invariance, in place of those
