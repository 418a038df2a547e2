"""Which decodes over a latent cache (MLA) the Hopper tier takes, and in what tiles."""

import math

import torch
from torch import Tensor

from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.views import padded_width

REASONS = {
    "mla_dtype": "takes q, its cache and out in float16 or bfloat16",
    "mla_head_size": "takes a latent of 512 columns with 64 rotary ones",
    "mla_page_size": "takes a paged cache, with pages of a multiple of 16 tokens",
    "mla_num_splits": "chooses its own splits",
    "mla_options": "takes causal, window, sinks and positive scales given as numbers, but no other option",
    "mla_layout": "needs v to be a view of k's first columns, contiguous heads, and strides that are multiples of 16",
    "mla_compile_error": hopper_prefill.REASONS["compile_error"],
}

ROWS, _KEYS = 64, 64
MAX_QUERIES = 128  # of a request. All its row tiles walk over all its keys, which a longer one would waste
_BOOKKEEPING = 8 * 1024


def is_latent(shape: Shape) -> bool:
    """One wide KV head, whose keys are its values and a rotary part."""
    return shape.kv_heads == 1 and 256 <= shape.value_dim < shape.head_dim


def _tile_heads(group: int, queries: int) -> int:
    """Rows that fill more than one tile are cut into an even number of head blocks, which can run in pairs."""
    return group if queries * group <= ROWS else math.ceil(group / (2 * math.ceil(group / (2 * ROWS))))


def tile(shape: Shape) -> tuple[int, int, int, int]:
    """Rows, keys, the warps that sum values, and stages."""
    return ROWS, _KEYS, 8, 2


def shared_memory(shape: Shape) -> int:
    return (ROWS + 2 * _KEYS) * shape.head_dim * shape.dtype.itemsize + _BOOKKEEPING


def config(shape: Shape, queries: int) -> LaunchConfig:
    """For requests of up to `queries` tokens. Beside chunks, most have one. The portable kernel can run it too."""
    rows = min(padded_width(queries * shape.group), ROWS) if queries <= DECODE_QUERIES else ROWS
    tiling = Tiling(1, shape.group, rows, _tile_heads(shape.group, 1 if queries > DECODE_QUERIES else queries), _KEYS)
    return LaunchConfig(tiling, warps=8, stages=3, peels_masked_tiles=False, dependent_launch=True)


def shape_obstacle(shape: Shape, constraints: Constraints) -> str | None:
    if shape.dtype not in (torch.float16, torch.bfloat16) or shape.kv_dtype != shape.dtype:
        return "mla_dtype"
    if (shape.kv_heads, shape.head_dim, shape.value_dim) != (1, 576, 512):
        return "mla_head_size"
    if shape.page_size is None or shape.page_size % 16:
        return "mla_page_size"
    if constraints.num_splits is not None:
        return "mla_num_splits"
    return "mla_options" if constraints.padded else None


def call_obstacle(problem: Problem) -> str | None:
    if obstacle := hopper_prefill.call_obstacle(problem):
        return f"mla_{obstacle}"
    if problem.scoring.softcap is not None or problem.masking.span_starts is not None:
        return "mla_options"
    if problem.scoring.q_scale or problem.cache.k_scale or problem.cache.v_scale:
        return "mla_options"
    if problem.result.out.base.itemsize == 1:
        return "mla_dtype"
    return None if problem.cache.latent and _has_aligned_rows(problem.q.base) else "mla_layout"


def _has_aligned_rows(q: Tensor) -> bool:
    """Rows of q are copied 16 bytes at a time, and Triton knows of a stride only whether 16 divides it."""
    return math.gcd(*q.stride()[:-1]) % 16 == 0
