"""Which shapes and layouts the Hopper prefill for heads of 512 takes, and in what tiles."""

import math
from dataclasses import replace

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill, portable
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.schedules import Scheduled, by_tile
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig

NEEDS = {
    "dtype": "the prefill's dtypes, a cache of 8 or 16 bits, and an output of more than 8",
    "page_size": hopper_prefill.NEEDS["page_size"],
    "layout": "the prefill's layout, and strides of q that are multiples of 16",
}

_SM_ROWS, _KEYS = 64, 64


def tile(shape: Shape) -> tuple[int, int]:
    return _KEYS, 216 * 1024


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """The portable kernel runs the same plan in its own, lower tiles."""
    config, heads = portable.prefill(shape, chip, queries), math.gcd(shape.group, 16)
    packed = hopper_prefill.packed_heads(shape, heads)
    tiling = replace(config.tiling, rows=_SM_ROWS * shape.bits // 8, heads=heads, keys=_KEYS, packed_heads=packed)
    return replace(config, tiling=tiling, product_rows=config.rows)


def schedule(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    config, tiles = by_tile(config, shape, chip, constraints)
    return config, replace(tiles, wave=chip.processors * _SM_ROWS // config.tiling.rows)


def shape_reason(shape: Shape) -> str | None:
    if not hopper_prefill.takes_dtypes(shape) or shape.bits < 8:
        return "dtype"
    return "page_size" if (shape.page_size or 0) % 16 else None


def layout_reason(problem: Problem) -> str | None:
    if problem.result.out.base.itemsize == 1:
        return "dtype"
    return "layout" if hopper_prefill.layout_reason(problem) or math.gcd(*problem.q.strides[:-1]) % 16 else None
