"""Which shapes and layouts the Hopper prefill takes, and in what tiles."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.portable import DECODE_QUERIES, decode_rows, look_ahead
from weft_attn.kernels.hopper.prefill.geometry import ROWS, Geometry, choose_geometry
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.tma import suits_tma
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.nibbles import codes_of
from weft_attn.kernels.tiles.views import padded_width

NEEDS = {
    "dtype": "q in float16 or bfloat16, or q, K and V all in float8_e4m3fn",
    "head_size": "head sizes up to 256 that are multiples of 8, of 16 in 8 bits or of 32 in 4, and in int4 equal",
    "page_size": "pages of a multiple of 16 tokens",
    "layout": "contiguous heads, and addresses and other strides that are positive multiples of 16 bytes",
}
_MAX_HEADS = 32  # of a tile


def geometry(shape: Shape) -> Geometry:
    return choose_geometry(shape.head_dim, shape.value_dim, shape.dtype.itemsize, *shape.formats)


def tile(shape: Shape, tiling: Tiling) -> tuple[int, int]:
    tiles = geometry(shape).for_tiling(tiling)
    return tiles.keys, tiles.shared_memory


def packed_heads(shape: Shape, heads: int) -> int:
    """For a paged request that they give fewer tiles than `heads` do: its group, in as few equal blocks as may be."""
    packed = -(-shape.group // -(-shape.group // _MAX_HEADS))
    return packed if shape.page_size and packed > heads else 0


@functools.lru_cache(maxsize=256)
def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """This kernel's row tiles, with what the portable kernel needs to run the same plan.

    The more of a group's heads a tile holds, the fewer tiles of a short request read its context. TMA moves the rows
    of a power of two of heads, and a paged request packs more where that is worth doing without it.
    """
    heads = math.gcd(shape.group, _MAX_HEADS)
    tiling = Tiling(shape.kv_heads, shape.group, ROWS, heads, 64, aligned=True, packed_heads=packed_heads(shape, heads))
    stages = 3 if sum(shape.key_columns) + shape.value_columns <= 384 else 2
    config = LaunchConfig(tiling, warps=8, stages=stages, peels_masked_tiles=True, dependent_launch=True)
    return look_ahead(config, shape, chip)


def _portable_rows(shape: Shape, constraints: Constraints) -> int:
    """Of a request and a KV head: the most that the portable decode takes sooner than this kernel."""
    if shape.dtype.itemsize == 2:
        if shape.bits == 4 or (geometry(shape).dequantises_k and shape.value_dim <= 128):
            return 32
        return 0 if 128 < shape.head_dim <= 192 and shape.bits == 16 and not constraints.short else 16
    # That kernel converts FP8 keys, which this one multiplies as they are. It keeps up only if they fill its tiles.
    if shape.head_dim in (64, 128) and constraints.very_short:
        return ROWS if constraints.tiny else 16
    return 4 if shape.head_dim == 128 and not constraints.short else 0


def takes_drafts(shape: Shape, constraints: Constraints) -> bool:
    """Whether this kernel takes a batch of decodes."""
    rows = (constraints.max_query_length or MAX_LENGTH) * shape.group
    return shape.group <= ROWS // 2 and rows > _portable_rows(shape, constraints)


def heads_of_drafts(shape: Shape, queries: int, rows: int) -> int:
    """A tile has all of a request's tokens, so that the tiles which read the same keys can run side by side."""
    most = rows // queries if queries <= DECODE_QUERIES else rows
    return -(-shape.group // -(-shape.group // most))


def drafts_tiling(shape: Shape, queries: int, rows: int) -> Tiling:
    """Where all heads of a group fit with padding, TMA can load them."""
    padded = padded_width(shape.group, 1)
    heads = padded if queries * padded <= rows else heads_of_drafts(shape, queries, rows)
    return Tiling(shape.kv_heads, shape.group, rows, heads, geometry(shape).keys)


def configure_drafts(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """A low tile needs room for the handover of its sums. Over 4 bits it would only wait for the dequantiser."""
    is_low = queries * shape.group <= ROWS // 2 and geometry(shape).staged and shape.bits > 4
    tiling = drafts_tiling(shape, queries, ROWS // 2 if is_low else ROWS)
    rows = decode_rows(shape, chip, queries) if queries * shape.group <= ROWS // 2 else 0
    return replace(configure(shape, chip, queries), tiling=tiling, peels_masked_tiles=False, product_rows=rows)


def for_long_requests(tiling: Tiling, shape: Shape) -> Tiling:
    """A step over narrow FP8 heads takes longer than its keys do to arrive, unless a low tile has twice as many."""
    is_narrow = shape.dtype.itemsize == 1 and max(shape.head_dim, shape.value_dim) <= 64
    return replace(tiling, keys=2 * tiling.keys) if is_narrow and tiling.rows < ROWS else tiling


def configure_prefixes(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    return replace(configure_drafts(shape, chip, MAX_LENGTH), only_prefixes=True)


def takes_head_size(dim: int, bits: int) -> bool:
    return dim <= 256 and dim * bits % 128 == 0


def takes_dtypes(shape: Shape) -> bool:
    return shape.dtype in (torch.float16, torch.bfloat16) or shape.dtype == shape.kv_dtype == torch.float8_e4m3fn


def shape_reason(shape: Shape) -> str | None:
    if not takes_dtypes(shape):
        return "dtype"
    if not all(takes_head_size(dim, shape.bits) for dim in (shape.head_dim, shape.value_dim)):
        return "head_size"
    if shape.formats[1].rotates and shape.head_dim != shape.value_dim:  # there is room for one rotation's matrices
        return "head_size"
    return "page_size" if (shape.page_size or 0) % 16 else None


def layout_reason(problem: Problem) -> str | None:
    views = problem.q, problem.cache.k, problem.cache.v, problem.result.out
    return None if all(_suits_descriptor(codes_of(view)) for view in views) else "layout"


def _suits_descriptor(tensor: Tensor) -> bool:
    if not suits_tma(tensor):
        return False
    (*shape, _), (*strides, _) = tensor.shape, tensor.stride()
    if tensor.ndim == 3:  # packed batches share a prepared call up to a power of two
        shape[0] = padded_width(shape[0], 1)
    reach = shape[0] * strides[0] + (shape[-2] + 256) * strides[-2]
    return reach // math.gcd(strides[0], strides[-2]) < 2**30  # pages and tokens share one 32-bit coordinate
