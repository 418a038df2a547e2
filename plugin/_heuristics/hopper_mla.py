"""Which shapes and layouts the Hopper MLA decode takes, and in what tiles."""

import math
from dataclasses import replace

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn._heuristics.schedules import Scheduled, persistent_stream_k, sharing
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.views import padded_width

NEEDS = {
    "dtype": "float16, bfloat16 or float8_e4m3fn, with FP8 q only over an FP8 cache, and an output of more than 8 bits",
    "head_size": "a latent of 512 columns with 64 rotary ones",
    "page_size": "a paged cache, with pages of a multiple of 16 tokens",
    "layout": "the prefill's layout, V as a view of K's first columns, and strides of q that are multiples of 16",
}
MAX_QUERIES = 128  # of a request. All its row tiles read all its keys, which a longer one would waste

_DTYPES = torch.float16, torch.bfloat16, torch.float8_e4m3fn
_ROWS, _KEYS = 64, 64
_SHARED_MEMORY = 224 * 1024  # q and as many stages as fit beside it


def tile(shape: Shape, tiling: Tiling) -> tuple[int, int]:
    return _KEYS, _SHARED_MEMORY


def _tiling(shape: Shape, queries: int, max_rows: int) -> Tiling:
    """The blocks of a request's heads share their keys through L2, and its blocks of tokens do not.

    Beside chunks, most requests have one query.
    """
    rows = min(padded_width(queries * shape.group), max_rows) if queries <= DECODE_QUERIES else max_rows
    tokens, fewest = queries if queries <= DECODE_QUERIES else 1, math.ceil(shape.group / rows)

    def time(blocks: int) -> tuple[int, int]:
        reads = math.ceil(tokens / (rows // math.ceil(shape.group / blocks)))
        return reads * max(blocks, shape.bits // 8), reads  # reading a 16-bit tile takes as long as two tiles' products

    return Tiling(1, shape.group, rows, math.ceil(shape.group / min(range(fewest, fewest + 3), key=time)), _KEYS)


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """The portable kernel can run these tiles too."""
    tiling = _tiling(shape, queries, _ROWS)
    return LaunchConfig(tiling, warps=8, stages=3, peels_masked_tiles=False, dependent_launch=True)


def schedule(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    """Stream-K, with a program for each SM. Over an FP8 cache, a lower tile's products are quicker too."""
    if constraints.few_pairs and shape.bits == 8:
        config = replace(config, tiling=_tiling(shape, constraints.max_query_length or MAX_LENGTH, _ROWS // 2))
    stream = persistent_stream_k(config, chip.processors, split_cost=config.tiling.rows * 3 // 16)
    return sharing(config, replace(stream, max_splits=chip.processors), shape, chip, _ROWS * constraints.shares)


def shape_reason(shape: Shape) -> str | None:
    if shape.kv_dtype not in _DTYPES or shape.dtype not in _DTYPES:
        return "dtype"
    if (shape.head_dim, shape.value_dim) != (576, 512):
        return "head_size"
    return "page_size" if shape.page_size is None or shape.page_size % 16 else None


def layout_reason(problem: Problem) -> str | None:
    if hopper_prefill.layout_reason(problem):
        return "layout"
    if problem.result.out.base.itemsize == 1 or problem.q.base.itemsize < problem.cache.k.base.itemsize:
        return "dtype"
    # Rows of q are copied 16 bytes at a time, and Triton knows of a stride only whether 16 divides it.
    return None if problem.cache.latent and math.gcd(*problem.q.strides[:-1]) % 16 == 0 else "layout"
