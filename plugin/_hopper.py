"""Which prefills the Hopper kernel takes, and in what tiles."""

import math

import torch
from torch import Tensor

from weft_attn._demands import Demands
from weft_attn._shape import Shape
from weft_attn.kernels._config import LaunchConfig, Tiling
from weft_attn.kernels._views import padded_width
from weft_attn.kernels._walk import Problem

REASONS = {
    "dtype": "takes q, k, v and the output in one dtype, float16 or bfloat16",
    "head_size": "takes head sizes that are multiples of 8, both up to 64 or both from 72 to 128",
    "page_size": "takes pages of a multiple of 16 tokens",
    "num_splits": "does not split keys",
    "options": "takes causal, window, softcap, sinks and positive scales given as numbers, but no other option",
    "layout": "needs contiguous heads, and addresses and other strides that are positive multiples of 16 bytes",
    "compile_error": "did not compile: ",
}


def tile(shape: Shape) -> tuple[int, int, int, int]:
    """Rows, keys, computing warps and stages."""
    return 128, 128, 8, 2


def shared_memory(shape: Shape) -> int:
    """Tiles of q and of the output, two each of K and V, and barriers."""
    rows, keys, _, stages = tile(shape)
    return (2 * rows + 2 * stages * keys) * max(padded_width(shape.head_dim), 64) * 2 + 1024


def config(shape: Shape) -> LaunchConfig:
    """The Hopper kernel's row tiles, with what the portable kernel needs to run the same plan."""
    tiling = Tiling(shape.kv_heads, shape.group, rows=128, heads=math.gcd(shape.group, 4), keys=64, aligned=True)
    return LaunchConfig(tiling, warps=8, stages=3, peel_edges=True, dependent_launch=True)


def shape_obstacle(shape: Shape, demands: Demands) -> str | None:
    dims = shape.head_dim, shape.value_dim
    if shape.dtype not in (torch.float16, torch.bfloat16) or shape.kv_dtype != shape.dtype:
        return "dtype"
    if any(dim % 8 or dim > 128 for dim in dims) or min(dims) <= 64 < max(dims):
        return "head_size"
    if (shape.page_size or 0) % 16:
        return "page_size"
    if (demands.num_splits or 1) > 1:
        return "num_splits"
    return "options" if demands.padded or demands.batch_invariant else None


def call_obstacle(problem: Problem) -> str | None:
    q, cache, result, scoring, masking, _, dropout = problem
    if result.out.base.dtype != q.base.dtype:
        return "dtype"
    if masking.has_tables or masking.span_starts or masking.band.leading or scoring.slopes or dropout:
        return "options"
    if scoring.scale <= 0 or scoring.q_scale or cache.k_scale or cache.v_scale:
        return "options"
    return None if all(map(_suits_tma, (q.base, cache.k.base, cache.v.base, result.out.base))) else "layout"


def _suits_tma(tensor: Tensor) -> bool:
    shape, (*strides, last) = tensor.shape, tensor.stride()
    if last != 1 or 0 in shape or 0 in strides or math.gcd(*strides) % 8 or tensor.data_ptr() % 16:
        return False
    reach = shape[0] * strides[0] + (shape[-3] + 256) * strides[-2]
    return reach // math.gcd(strides[0], strides[-2]) < 2**30  # pages and tokens share one 32-bit coordinate
