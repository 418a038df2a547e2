"""The public view of a launch: what the chooser would pick for a workload, and the means to override it."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH, MAX_SPLITS
from weft_attn._base.shape import FLOATS, KVDtype, Shape, make_shape
from weft_attn._base.values import check_dtype, parse_bool, parse_int
from weft_attn._heuristics import portable
from weft_attn._heuristics.chooser import Choice, select, select_dense
from weft_attn._heuristics.constraints import Constraints, check_invariance
from weft_attn._heuristics.schedules import for_capacity
from weft_attn.kernels.planner.schedule import Capacity, Schedule
from weft_attn.kernels.tiles.config import LaunchConfig

_CHOICES = {
    "tier": ("portable", "hopper"),
    "rows": (16, 32, 64, 128, 256),
    "keys": (16, 32, 64, 128, 256),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5, 6, 7, 8),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A batch of requests with `queries` query tokens and `keys` keys each: dense, or paged if it has a page size."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    dtype: torch.dtype
    kv_dtype: KVDtype | None = None
    page_size: int | None = None
    num_splits: int | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if isinstance(kv_dtype := _shape_of(self).kv_dtype, str):
            object.__setattr__(self, "kv_dtype", kv_dtype)  # in its one spelling
        for name in "batch", "queries", "keys":
            parse_int(name, getattr(self, name), 1, MAX_LENGTH)
        if self.num_splits is not None:
            parse_int("num_splits", self.num_splits, 1, MAX_SPLITS)
        check_invariance(parse_bool("batch_invariant", self.batch_invariant), self.num_splits)


def _shape_of(work: Workload) -> Shape:
    return make_shape(*(getattr(work, name) for name in Shape._fields))


def _capacity_of(work: Workload) -> Capacity:
    return Capacity(work.batch, work.batch * work.queries, work.keys)


def _hopper_settings(launch: LaunchConfig, keys: int) -> tuple[int, int, int, int]:
    """Rows, keys, warps and stages. No product has fewer than 64 rows."""
    return max(launch.tiling.rows, 64), keys, 8, 2


def _choose(work: Workload, chip: Chip, forced: LaunchConfig | None = None) -> tuple[Choice, Schedule | None]:
    """The launch that takes the workload's requests, in a call with `max_query_length=work.queries`."""
    features = frozenset({"num_splits"} if work.num_splits else ())
    constraints = Constraints(work.queries, work.num_splits, work.batch_invariant, forced, features=features)
    shape = _shape_of(work)
    if work.page_size is None:
        return select_dense(shape, chip, constraints, work.queries), None
    choices = select(shape, chip, for_capacity(constraints, shape, chip, _capacity_of(work), unplanned=False))
    return next(each[:2] for each in choices if work.queries <= each.schedule.max_tokens)


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """How a kernel runs a workload on a chip. Vary it with `dataclasses.replace`, and pass it as `config=`."""

    tier: Literal["portable", "hopper"]
    rows: int  # of a tile: query tokens times the query heads that share a KV head
    keys: int  # of a tile
    warps: int  # that compute
    stages: int  # of the portable kernel's load pipeline. The Hopper tier says 2, the fewest that it has
    partial_dtype: torch.dtype  # in which split-K's partial outputs wait for the combine
    workload: Workload
    chip: Chip

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices or type(value) is not type(choices[0]):
                raise ValueError(f"a config's {name} must be one of {choices}; got {value!r}")
        check_dtype("a config's partial_dtype", self.partial_dtype, FLOATS)
        if self.tier == "portable":
            return
        kernel, launch, fallback = self._choice()[0]
        if kernel.fixed_tile is None:
            why = fallback.why if fallback else "is not the one for this workload"
            raise ValueError(f"a config's tier cannot be hopper, because that kernel {why}")
        fixed = *_hopper_settings(launch, kernel.fixed_tile(_shape_of(self.workload), launch.tiling)[0]), torch.float32
        if (self.rows, self.keys, self.warps, self.stages, self.partial_dtype) != fixed:
            raise ValueError('the Hopper kernel has no settings: add tier="portable" to change them')

    @property
    def grid(self) -> int:
        """The programs of the launch."""
        programs, _ = self._sizes()
        return min(programs, self.chip.processors) if self.tier == "hopper" else programs

    @property
    def shared_memory(self) -> int:
        """A bound on the bytes that a program takes, without a bias or mask."""
        (kernel, launch, _), shape = self._choice()[0], _shape_of(self.workload)
        return (
            kernel.fixed_tile(shape, launch.tiling)[1] if kernel.fixed_tile else portable.shared_memory(launch, shape)
        )

    @property
    def workspace(self) -> int:
        """The bytes of split-K's partial results."""
        _, slots = self._sizes()
        return slots * portable.slot_bytes(self._choice()[0].config, _shape_of(self.workload))

    def _choice(self) -> tuple[Choice, Schedule | None]:
        if self.tier == "hopper":
            return _choose(self.workload, self.chip._replace(capability=90))
        return _choose(self.workload, self.chip, self._launch(self.chip, self.workload.batch_invariant))

    def _launch(self, chip: Chip, invariant: bool) -> LaunchConfig:
        shape, peels = _shape_of(self.workload), self.workload.queries > portable.DECODE_QUERIES and not invariant
        config = portable.make_config(
            shape, chip, self.rows, self.keys, self.stages, peels_masked_tiles=peels, invariant=invariant
        )
        return replace(config, warps=self.warps, partial_dtype=self.partial_dtype)

    def _sizes(self) -> tuple[int, int]:
        """Programs and partial results."""
        work, shape, ((kernel, launch, _), schedule) = self.workload, _shape_of(self.workload), self._choice()
        if schedule is None:
            tiles = work.batch * launch.tiling.head_blocks * -(-work.queries // launch.tiling.tokens)
            splits = portable.dense_splitter(launch, shape, self.chip, tiles, work.queries, work.num_splits)(work.keys)
            adds_segments = kernel.tier == "hopper" and 0 < launch.tiling.segment < work.keys
            return tiles * splits, tiles * splits if splits > 1 else self.chip.processors * adds_segments
        return schedule.programs(_capacity_of(work)), schedule.slots(_capacity_of(work))


def choose_config(workload: Workload, chip: Chip) -> KernelConfig:
    """The config that a call picks by default. It is a pure function, and needs no GPU."""
    (kernel, launch, _), _ = _choose(workload, chip)
    rows, keys, warps, stages = launch.tiling.rows, launch.tiling.keys, launch.warps, launch.stages
    if kernel.fixed_tile is not None:
        rows, keys, warps, stages = _hopper_settings(launch, kernel.fixed_tile(_shape_of(workload), launch.tiling)[0])
    return KernelConfig(
        tier=kernel.tier, rows=rows, keys=keys, warps=warps, stages=stages, partial_dtype=launch.partial_dtype,
        workload=workload, chip=chip,
    )  # fmt: skip


@functools.lru_cache(maxsize=256)
def forced_launch(config: KernelConfig, shape: Shape, chip: Chip, invariant: bool) -> LaunchConfig | None:
    """Check an override against a call. None leaves the choice as it is, which for the Hopper tier is the override."""
    if (chosen_for := _shape_of(config.workload)._replace(page_size=shape.page_size)) != shape:
        raise ValueError(f"config was chosen for {chosen_for}, but the call has {shape}")
    if invariant and config.partial_dtype != torch.float32:
        raise ValueError("batch_invariant needs a config with float32 partials")
    if config.tier == "hopper":
        if chip.capability != 90:
            raise ValueError(f"config is for the Hopper kernel, which does not run on {chip}")
        return None
    launch = config._launch(chip, invariant)
    portable.check_fits(launch, shape, chip)
    return launch
