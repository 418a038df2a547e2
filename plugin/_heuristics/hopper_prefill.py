"""Which prefills the Hopper kernel takes, and in what tiles."""

import math

import torch
from torch import Tensor

from weft_attn._base.shape import Shape
from weft_attn._heuristics.constraints import Constraints
from weft_attn.kernels.hopper.prefill.geometry import ROWS, Geometry, choose_geometry
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.tma import suits_tma
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling

REASONS = {
    "dtype": "takes q in float16 or bfloat16, or q, k and v all in float8_e4m3fn",
    "head_size": "takes head sizes up to 256 that are multiples of 8, or of 16 in an 8-bit cache",
    "page_size": "takes pages of a multiple of 16 tokens",
    "options": "takes no mask, bias, ALiBi, dropout, leading keys, padded lengths, scales by token or scale below 0",
    "layout": "needs contiguous heads, and addresses and other strides that are positive multiples of 16 bytes",
    "compile_error": "did not compile: ",
}


def _geometry(shape: Shape) -> Geometry:
    return choose_geometry(shape.head_dim, shape.value_dim, shape.dtype.itemsize, shape.kv_dtype.itemsize)


def tile(shape: Shape) -> tuple[int, int, int, int]:
    """Rows, keys, computing warps and stages."""
    return ROWS, _geometry(shape).keys, 8, 2


def shared_memory(shape: Shape) -> int:
    return _geometry(shape).shared_memory


def config(shape: Shape) -> LaunchConfig:
    """The Hopper kernel's row tiles, with what the portable kernel needs to run the same plan."""
    tiling = Tiling(shape.kv_heads, shape.group, ROWS, heads=math.gcd(shape.group, 4), keys=64, aligned=True)
    stages = 3 if sum(shape.key_columns) + shape.value_columns <= 384 else 2
    return LaunchConfig(tiling, warps=8, stages=stages, peels_masked_tiles=True, dependent_launch=True)


def takes_head_size(dim: int, kv_dtype: torch.dtype) -> bool:
    return dim <= 256 and dim * kv_dtype.itemsize % 16 == 0


def shape_obstacle(shape: Shape, constraints: Constraints) -> str | None:
    if shape.dtype not in (torch.float16, torch.bfloat16) and not shape.dtype == shape.kv_dtype == torch.float8_e4m3fn:
        return "dtype"
    if not all(takes_head_size(dim, shape.kv_dtype) for dim in (shape.head_dim, shape.value_dim)):
        return "head_size"
    if (shape.page_size or 0) % 16:
        return "page_size"
    return "options" if constraints.padded or constraints.batch_invariant else None


def call_obstacle(problem: Problem) -> str | None:
    q, cache, result, scoring, masking, _, dropout = problem
    if masking.has_tables or masking.band.leading or scoring.slopes or dropout or scoring.scale <= 0:
        return "options"
    if any(scales and len(scales.strides) > 1 for scales in (cache.k_scale, cache.v_scale)):
        return "options"
    return None if all(map(_suits_tma, (q.base, cache.k.base, cache.v.base, result.out.base))) else "layout"


def _suits_tma(tensor: Tensor) -> bool:
    if not suits_tma(tensor):
        return False
    shape, (*strides, _) = tensor.shape, tensor.stride()
    reach = shape[0] * strides[0] + (shape[-3] + 256) * strides[-2]
    return reach // math.gcd(strides[0], strides[-2]) < 2**30  # pages and tokens share one 32-bit coordinate
