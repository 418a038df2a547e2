"""The public view of a launch: what the chooser would pick for a workload, and the means to override it."""

import functools
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Literal

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH, MAX_SPLITS
from weft_attn._base.shape import FLOATS, Shape, make_shape
from weft_attn._base.values import check_dtype, parse_bool, parse_int
from weft_attn._heuristics import hopper_mla, hopper_prefill, portable
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.schedules import sub_batch_configs
from weft_attn.kernels.planner.schedule import Capacity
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
    kv_dtype: torch.dtype | None = None
    page_size: int | None = None
    num_splits: int | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        _shape_of(self)
        for name in "batch", "queries", "keys":
            parse_int(name, getattr(self, name), 1, MAX_LENGTH)
        if self.num_splits is not None:
            parse_int("num_splits", self.num_splits, 1, MAX_SPLITS)
        portable.check_invariance(parse_bool("batch_invariant", self.batch_invariant), self.num_splits)


def _shape_of(work: Workload) -> Shape:
    return make_shape(
        work.heads, work.kv_heads, work.head_dim, work.value_dim, work.dtype, work.kv_dtype, work.page_size
    )


def _hopper_rules(work: Workload) -> ModuleType:
    """Of the kernel that would take the workload on the Hopper tier."""
    most = hopper_mla.MAX_QUERIES if hopper_mla.is_latent(_shape_of(work)) else portable.DECODE_QUERIES
    return hopper_prefill if work.queries > most else hopper_mla


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """How a kernel runs a workload on a chip. Vary it with `dataclasses.replace`, and pass it as `config=`."""

    tier: Literal["portable", "hopper"]
    rows: int  # of a tile: query tokens times the query heads that share a KV head
    keys: int  # of a tile
    warps: int  # that compute
    stages: int  # of the load pipeline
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
        rules, shape = _hopper_rules(self.workload), _shape_of(self.workload)
        if obstacle := rules.shape_obstacle(shape, Constraints()):
            raise ValueError(f"a config's tier cannot be hopper, because that kernel {rules.REASONS[obstacle]}")
        if (self.rows, self.keys, self.warps, self.stages, self.partial_dtype) != (*rules.tile(shape), torch.float32):
            raise ValueError('the Hopper kernel has no settings: add tier="portable" to change them')

    @property
    def grid(self) -> int:
        """The programs of the launch."""
        programs, _ = self._sizes()
        return min(programs, self.chip.processors) if self.tier == "hopper" else programs

    @property
    def shared_memory(self) -> int:
        """A bound on the bytes that a program takes, without a bias or mask."""
        shape = _shape_of(self.workload)
        if self.tier == "hopper":
            return _hopper_rules(self.workload).shared_memory(shape)
        return portable.shared_memory(self._launch(self.chip, self.workload.batch_invariant), shape)

    @property
    def workspace(self) -> int:
        """The bytes of split-K's partial results."""
        _, slots = self._sizes()
        return slots * portable.slot_bytes(self._launch(self.chip, False), _shape_of(self.workload))

    @property
    def _is_latent(self) -> bool:
        return self.tier == "hopper" and _hopper_rules(self.workload) is hopper_mla

    def _launch(self, chip: Chip, invariant: bool) -> LaunchConfig:
        shape, peels_masked_tiles = (
            _shape_of(self.workload),
            self.workload.queries > portable.DECODE_QUERIES and not invariant,
        )
        if self.tier == "hopper":
            return hopper_mla.config(shape, self.workload.queries) if self._is_latent else hopper_prefill.config(shape)
        config = portable.portable_config(
            shape, chip, self.rows, self.keys, self.stages, peels_masked_tiles=peels_masked_tiles, invariant=invariant
        )
        return replace(config, warps=self.warps, partial_dtype=self.partial_dtype)

    def _sizes(self) -> tuple[int, int]:
        """Programs and partial results."""
        work, shape = self.workload, _shape_of(self.workload)
        launch = self._launch(self.chip, work.batch_invariant)
        if work.page_size is None:
            tiles = work.batch * launch.tiling.head_blocks * -(-work.queries // launch.tiling.tokens)
            splits = work.num_splits or portable.dense_splits(launch, shape, self.chip, tiles, work.queries, work.keys)
            return tiles * splits, tiles * splits if splits > 1 else 0
        constraints = Constraints(work.queries, work.num_splits, work.batch_invariant, launch)
        (sub_batch,) = sub_batch_configs(shape, self.chip, constraints, False, self._is_latent)
        capacity = Capacity(work.batch, work.batch * work.queries, work.keys)
        return sub_batch.schedule.programs(capacity), sub_batch.schedule.slots(capacity)


def choose_config(workload: Workload, chip: Chip) -> KernelConfig:
    """The config that a call picks by default. It is a pure function, and needs no GPU."""
    shape, invariant = _shape_of(workload), workload.batch_invariant
    rules, constraints = _hopper_rules(workload), Constraints(None, workload.num_splits, invariant)
    hopper = chip.capability == 90 and not invariant and rules.shape_obstacle(shape, constraints) is None
    launch = portable.choose_launch(shape, chip, workload.queries, invariant, hopper)
    tile = launch.tiling.rows, launch.tiling.keys, launch.warps, launch.stages
    rows, keys, warps, stages = rules.tile(shape) if hopper else tile
    return KernelConfig(
        tier="hopper" if hopper else "portable",
        rows=rows,
        keys=keys,
        warps=warps,
        stages=stages,
        partial_dtype=launch.partial_dtype,
        workload=workload,
        chip=chip,
    )


@functools.lru_cache(maxsize=256)
def forced_launch(config: KernelConfig, shape: Shape, chip: Chip, invariant: bool) -> LaunchConfig | None:
    """Check an override against a call. None leaves the choice as it is, which for the Hopper tier is the override."""
    if (chosen_for := _shape_of(config.workload)._replace(page_size=shape.page_size)) != shape:
        raise ValueError(f"config was chosen for {chosen_for}, but the call has {shape}")
    if invariant and (config.tier != "portable" or config.partial_dtype != torch.float32):
        raise ValueError("batch_invariant needs a config of the portable tier, with float32 partials")
    if config.tier == "hopper":
        if chip.capability != 90:
            raise ValueError(f"config is for the Hopper kernel, which does not run on {chip}")
        return None
    launch = config._launch(chip, invariant)
    portable.check_fits(launch, shape, chip)
    return launch
