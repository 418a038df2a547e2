"""Which shapes and layouts the Hopper MLA decode takes, and in what tiles."""

import math

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn._heuristics.schedules import Scheduled, sharing
from weft_attn.kernels.planner.schedule import Schedule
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


def tile(shape: Shape) -> tuple[int, int]:
    return _KEYS, _SHARED_MEMORY


def _heads(shape: Shape, tokens: int) -> int:
    """Of a tile. The blocks of a request's heads share their keys through L2, and its blocks of tokens do not."""

    def time(blocks: int) -> tuple[float, int]:
        reads = math.ceil(tokens / (_ROWS // math.ceil(shape.group / blocks)))
        return reads * max(blocks, shape.bits / 8), reads  # reading a 16-bit tile takes as long as two products

    fewest = math.ceil(shape.group / _ROWS)
    return math.ceil(shape.group / min(range(fewest, fewest + 3), key=time))


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """Beside chunks, most requests have one query. The portable kernel can run these tiles too."""
    rows = min(padded_width(queries * shape.group), _ROWS) if queries <= DECODE_QUERIES else _ROWS
    tiling = Tiling(1, shape.group, rows, _heads(shape, queries if queries <= DECODE_QUERIES else 1), _KEYS)
    return LaunchConfig(tiling, warps=8, stages=3, peels_masked_tiles=False, dependent_launch=True)


def schedule(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    """Stream-K, with a program for each SM. Those that take one share fetch its keys from DRAM once."""
    swizzle = math.gcd(config.tiling.head_blocks, 12)
    wave = max(chip.processors // swizzle, 1) * swizzle
    stream = Schedule(
        config.tiling,
        1,
        MAX_LENGTH,
        wave=wave,
        stream_programs=wave,
        head_swizzle=swizzle,
        max_splits=wave,
        split_cost=max(config.tiling.rows * 3 // 16, 1),
    )
    return sharing(config, stream, shape, chip, _ROWS * constraints.shares)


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
