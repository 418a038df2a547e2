"""Which shapes the Hopper backward pass takes, and in what tiles."""

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill
from weft_attn.kernels.hopper.backward.geometry import choose_tiling
from weft_attn.kernels.tiles.config import LaunchConfig

NEEDS = {
    "dtype": "float16 or bfloat16",
    "head_size": "head sizes up to 256 that are multiples of 8",
    "layout": "the prefill's layout",
}


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    tiling = choose_tiling(shape.kv_heads, shape.group, shape.head_dim, shape.value_dim)
    return LaunchConfig(tiling, warps=8, stages=2, peels_masked_tiles=True, dependent_launch=False)


def is_faster(shape: Shape, chip: Chip, queries: int) -> bool:
    """A tile holds one head's rows, so requests that fill no more than half of it are as well off in portable tiles."""
    return 2 * queries > configure(shape, chip, queries).tiling.rows


def shape_reason(shape: Shape) -> str | None:
    if shape.dtype not in (torch.float16, torch.bfloat16):
        return "dtype"
    return hopper_prefill.shape_reason(shape)
