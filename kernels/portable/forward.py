"""The forward pass of one work item: the mainloop, with the online softmax as its step."""

import triton
import triton.language as tl

from weft_attn.kernels.portable.mainloop import Scored, mainloop
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import restore_columns, scale_values
from weft_attn.kernels.steps.softmax import Softmax, add_keys, add_softmax, empty_softmax
from weft_attn.kernels.steps.tma import Descriptors
from weft_attn.kernels.tiles.items import Item, Rows, key_tiles, leading_splits, slice_keys, with_keys


@triton.jit
def _step(softmax: Softmax, problem: Problem, tile: Scored, TILING: tl.constexpr) -> Softmax:
    return add_keys(softmax, tile.scores, problem.scoring.unit, tile.v, tile.kept, TILING.segment != 0)


@triton.jit
def _forward_range(
    problem: Problem, pages: tl.tensor | None, tma: Descriptors | None, item: Item, rows: Rows, CONFIG: tl.constexpr
) -> Softmax:
    TILING: tl.constexpr = CONFIG.tiling
    softmax = empty_softmax(rows.head.shape[0], problem.cache.v.padded)
    softmax = mainloop(_step, softmax, problem, pages, tma, item, rows, CONFIG)
    acc = scale_values(problem.cache, restore_columns(problem.cache, softmax.acc), item.head // TILING.group)
    return Softmax(softmax.row_max, softmax.row_sum, acc)


@triton.jit
def _forward_segments(
    problem: Problem, pages: tl.tensor | None, item: Item, rows: Rows, CONFIG: tl.constexpr
) -> Softmax:
    SEGMENT: tl.constexpr = CONFIG.tiling.segment
    softmax = empty_softmax(rows.head.shape[0], problem.cache.v.padded)
    segments = key_tiles(item.begin, item.end, SEGMENT)
    for done in range(segments + leading_splits(problem.masking.band)):
        segment = segments - 1 - done
        begin, end = slice_keys(item.begin, item.end, segment, segment + 1, SEGMENT)
        slot = tl.where(segment < 0, item.slot, -1)  # only the last pass may take the leading keys
        alone = _forward_range(problem, pages, None, with_keys(item, begin, end, slot), rows, CONFIG)
        softmax = add_softmax(softmax, alone)
    return softmax


@triton.jit
def forward(
    problem: Problem, pages: tl.tensor | None, tma: Descriptors | None, item: Item, rows: Rows, CONFIG: tl.constexpr
) -> Softmax:
    """Attend to all of an item's keys."""
    if CONFIG.tiling.segment:
        return _forward_segments(problem, pages, item, rows, CONFIG)
    else:
        return _forward_range(problem, pages, tma, item, rows, CONFIG)
