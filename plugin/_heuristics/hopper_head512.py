"""Which shapes and layouts the Hopper prefill for heads of 512 takes, and in what tiles."""

import math
from dataclasses import replace

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill, portable
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig

NEEDS = {
    "dtype": "q and the cache both in float16 or both in bfloat16, and an output of more than 8 bits",
    "page_size": hopper_prefill.NEEDS["page_size"],
    "layout": "the prefill's layout, and strides of q that are multiples of 16",
}

_ROWS, _KEYS = 128, 64


def tile(shape: Shape) -> tuple[int, int, int]:
    return _ROWS, _KEYS, 216 * 1024


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """The portable kernel runs the same plan in its own, lower tiles."""
    config = portable.prefill(shape, chip, queries)
    tiling = replace(config.tiling, rows=_ROWS, heads=math.gcd(shape.group, 16))
    return replace(config, tiling=tiling, product_rows=config.rows)


def shape_reason(shape: Shape) -> str | None:
    if shape.dtype not in (torch.float16, torch.bfloat16) or shape.kv_dtype != shape.dtype:
        return "dtype"
    return "page_size" if (shape.page_size or 0) % 16 else None


def layout_reason(problem: Problem) -> str | None:
    if problem.result.out.base.itemsize == 1:
        return "dtype"
    return "layout" if hopper_prefill.layout_reason(problem) or math.gcd(*problem.q.strides[:-1]) % 16 else None
