"""Which shapes and layouts the Hopper prefill for heads of 512 takes, and in what tiles."""

import math
from dataclasses import replace

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill, portable
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.schedules import Scheduled, by_tile, persistent_stream_k, sharing
from weft_attn.kernels.planner.schedule import Schedule
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.views import padded_width

NEEDS = {
    "dtype": "the prefill's dtypes, a cache of 8 or 16 bits, and an output of more than 8",
    "page_size": hopper_prefill.NEEDS["page_size"],
    "layout": "the prefill's layout, and strides of q that are multiples of 16",
}

_SM_ROWS, _KEYS = 64, 64


def tile(shape: Shape, tiling: Tiling) -> tuple[int, int]:
    return _KEYS, 216 * 1024


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """The portable kernel runs the same plan in its own, lower tiles."""
    config, heads = portable.prefill(shape, chip, queries), math.gcd(shape.group, 16)
    packed = hopper_prefill.packed_heads(shape, heads)
    tiling = replace(config.tiling, rows=_SM_ROWS * shape.bits // 8, heads=heads, keys=_KEYS, packed_heads=packed)
    return replace(config, tiling=tiling, product_rows=config.rows)


def configure_drafts(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """A tile is no taller than a request, so that the merge has little to look through."""
    rows = min(padded_width(queries * shape.group), _SM_ROWS * shape.bits // 8)
    config, heads = portable.decode(shape, chip, queries), hopper_prefill.heads_of_drafts(shape, queries, rows)
    tiling = replace(config.tiling, rows=rows, heads=heads, keys=_KEYS)
    return replace(config, tiling=tiling, product_rows=config.rows, merge_tokens=MAX_LENGTH)


def _wave(config: LaunchConfig, chip: Chip) -> int:
    return chip.processors // -(-config.tiling.rows // _SM_ROWS)


def schedule_drafts(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    schedule = persistent_stream_k(
        config, _wave(config, chip), split_cost=2, slack=3 if shape.bits == 16 else Schedule.slack
    )
    shares = constraints.shares and 2 * (constraints.max_query_length or MAX_LENGTH) * shape.group <= _SM_ROWS
    return sharing(config, schedule, shape, chip, _SM_ROWS * shares)


def schedule(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    """Two SMs that share their keys are slow to start together, and to multicast runs of 16 keys."""
    if constraints.short or (shape.page_size or 0) % 32:
        config = replace(config, tiling=replace(config.tiling, rows=_SM_ROWS))
    config, tiles = by_tile(config, shape, chip, constraints)
    return config, replace(tiles, wave=_wave(config, chip))


def shape_reason(shape: Shape) -> str | None:
    if not hopper_prefill.takes_dtypes(shape) or shape.bits < 8:
        return "dtype"
    return "page_size" if (shape.page_size or 0) % 16 else None


def layout_reason(problem: Problem) -> str | None:
    if problem.result.out.base.itemsize == 1:
        return "dtype"
    return "layout" if hopper_prefill.layout_reason(problem) or math.gcd(*problem.q.strides[:-1]) % 16 else None
