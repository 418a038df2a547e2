"""Which shapes and layouts the Hopper prefill for heads of 512 takes, and in what tiles."""

import math

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling

NEEDS = {
    "dtype": "q and the cache both in float16 or both in bfloat16, and an output of more than 8 bits",
    "page_size": hopper_prefill.NEEDS["page_size"],
    "layout": "the prefill's layout, and strides of q that are multiples of 16",
}

_ROWS, _KEYS = 128, 64


def tile(shape: Shape) -> tuple[int, int, int]:
    return _ROWS, _KEYS, 216 * 1024


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    tiling = Tiling(shape.kv_heads, shape.group, _ROWS, math.gcd(shape.group, 16), _KEYS)
    return LaunchConfig(tiling, warps=8, stages=1, peels_masked_tiles=True, dependent_launch=True)


def shape_reason(shape: Shape) -> str | None:
    if shape.dtype not in (torch.float16, torch.bfloat16) or shape.kv_dtype != shape.dtype:
        return "dtype"
    return "page_size" if (shape.page_size or 0) % 16 else None


def layout_reason(problem: Problem) -> str | None:
    if problem.result.out.base.itemsize == 1:
        return "dtype"
    return "layout" if hopper_prefill.layout_reason(problem) or math.gcd(*problem.q.strides[:-1]) % 16 else None
