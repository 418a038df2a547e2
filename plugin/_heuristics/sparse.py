"""Sparse attention: what the Hopper kernel takes, in what tiles, and how either kernel's programs share a batch."""

import math
from dataclasses import replace

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_SPLITS
from weft_attn._base.shape import Shape
from weft_attn._heuristics import portable
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.lists import Shares
from weft_attn.kernels.tiles.views import View, padded_width

NEEDS = {
    "dtype": "float16 or bfloat16 q, a cache of q's dtype or of FP8 e4m3, and an output of more than 8 bits",
    "head_size": "a latent of 512 columns, with 64 rotary ones or none",
    "layout": "V as K's first columns, and contiguous rows whose addresses and strides are multiples of 16",
}

_ROWS, _KEYS = 64, 64
_SHARED_MEMORY = 224 * 1024
# In the time of a key tile: what merging the splits adds to a launch, and what a second item adds to a program.
_MERGE_COST, _ITEM_COST = 2, 1


def tile(shape: Shape, tiling: Tiling) -> tuple[int, int]:
    return _KEYS, _SHARED_MEMORY


def configure(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """The portable kernel can run these tiles too."""
    heads = math.ceil(shape.group / math.ceil(shape.group / _ROWS))
    tiling = Tiling(1, shape.group, min(padded_width(shape.group), _ROWS), heads, _KEYS)
    return LaunchConfig(tiling, warps=8, stages=3, peels_masked_tiles=False, dependent_launch=True)


def for_batch(config: LaunchConfig, shape: Shape, chip: Chip, tokens: int) -> LaunchConfig:
    """One scorer converts an FP8 tile more slowly than it arrives. A second fits beside 16 heads, but starts slowly.

    Batches share a prepared call up to a power of two of tokens.
    """
    pays = shape.bits == 8 and config.tiling.rows == 16 and padded_width(tokens) > chip.processors // 4
    return replace(config, scorers=2) if pays else config


def configure_portable(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """As a decode over contiguous keys: the kernel reads its lists ahead, so they take no stage of the pipeline."""
    return portable.decode(shape._replace(page_size=None), chip, 1)


def shape_reason(shape: Shape) -> str | None:
    if shape.dtype.itemsize != 2 or shape.kv_dtype not in (shape.dtype, torch.float8_e4m3fn):
        return "dtype"
    return None if shape.head_dim in (512, 576) and shape.value_dim == 512 else "head_size"


def _is_copyable(view: View) -> bool:
    """Rows are copied 16 bytes at a time, and Triton knows of a stride only whether 16 divides it."""
    *strides, last = view.strides
    return last == 1 and math.gcd(view.base.data_ptr(), *strides) % 16 == 0


def layout_reason(problem: Problem) -> str | None:
    if problem.result.out.base.itemsize == 1:
        return "dtype"
    parts = (problem.q,) if problem.q_rotary is None else (problem.q, problem.q_rotary)
    is_split_there = len(parts) == 1 or problem.q.width.value == 512
    fits = problem.cache.latent and is_split_there and all(map(_is_copyable, (*parts, problem.cache.k)))
    return None if fits else "layout"


def share_out(tokens: int, tiles: int, workers: int, num_splits: int | None) -> Shares:
    """Whole rounds go unsplit. The tokens left over are split evenly, or by stream-K where that ends sooner."""
    if num_splits and num_splits > 1:
        return Shares(tokens, tokens * num_splits, 0, num_splits, 1)
    (rounds, rest), tiles = divmod(tokens, workers), portable.clamp(tiles, 1, MAX_SPLITS)
    plans = [(tiles, 1, 1)]
    if rest and not num_splits:
        splits, share = min(workers // rest, tiles), -(-rest * tiles // workers)
        plans += [(-(-tiles // splits) + _MERGE_COST, splits, 1), (share + _MERGE_COST + _ITEM_COST, tiles, share)]
    _, parts, share = min(plans)
    return Shares(tokens, workers if rounds else -(-rest * parts // share), rounds, parts, share)
