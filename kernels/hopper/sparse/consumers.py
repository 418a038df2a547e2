"""The scorer and the accumulator. Only the mask and the items set them apart from the MLA decode's.

A tile of fewer than 64 heads has its products transposed: keys fill the instruction's 64 rows, and no head is padding.
"""

from weft_attn.kernels.hopper.gluon import gl, jit
from weft_attn.kernels.hopper.mla.accumulator import (
    store_partial,
    store_unsplit,
    sum_converted_values,
    sum_transposed_values,
    sum_values,
)
from weft_attn.kernels.hopper.mla.fp8 import adapt_query, multiply_converted
from weft_attn.kernels.hopper.mla.items import tile_span
from weft_attn.kernels.hopper.mla.pipeline import KEYS, LATENT, ROWS, Pipeline, Query, stage, wait_stage
from weft_attn.kernels.hopper.mla.scorer import copy_layout, hand_over, load_query, multiply, row_units, scores_layout
from weft_attn.kernels.hopper.sparse.ds_mla import BlockScales, exponentiate_scaled, multiply_scaled
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.timer import Timer, count_split, start_timer
from weft_attn.kernels.steps.cache import scale_values
from weft_attn.kernels.steps.cost import listed_cost
from weft_attn.kernels.steps.softmax import Softmax, exponentiate
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.items import Item, at_rows, item_rows
from weft_attn.kernels.tiles.lists import Lists, Shares, is_key, item_count, list_item, load_entries

_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_TOKENS = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@jit
def _apply_list(products: gl.tensor, lists: Lists, item: Item, start: gl.tensor, entries: gl.tensor) -> gl.tensor:
    """Hide the entries that are no key. Most tiles have none."""
    if gl.min(is_key(lists, entries).to(gl.int32), 0) == 0:
        position = start + gl.arange(0, KEYS, gl.SliceLayout(0, products.type.layout))
        products = gl.where(is_key(lists, load_entries(lists, item, position))[None, :], products, -float("inf"))
    return products


@jit
def _multiply(
    query: Query, pipe: Pipeline, scales: BlockScales | None, n: gl.tensor, SCORES: gl.constexpr
) -> gl.tensor:
    if scales is not None:
        return gl.convert_layout(multiply_scaled(query, pipe, scales, n).permute(1, 0), SCORES)
    elif pipe.latent.dtype.is_fp8():
        return gl.convert_layout(multiply_converted(query, pipe, n, query.latent.shape[1]).permute(1, 0), SCORES)
    else:
        return multiply(query, pipe, n, SCORES)


@jit
def score_keys(
    pipe: Pipeline, scales: BlockScales | None, query: Query, problem: Problem, lists: Lists, shares: Shares,
    TURN: gl.constexpr, SCORERS: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Where there are two scorers, they take the tiles in turn, each with its own copy of q."""
    CONVERTS: gl.constexpr = pipe.latent.dtype.is_fp8()
    SCORES: gl.constexpr = scores_layout(TILING.rows, 16, CONVERTS or TILING.rows < ROWS)
    SLACK: gl.constexpr = 8 if TILING.rows == ROWS and not CONVERTS else 0  # its sums are dear to rescale
    n = gl.to_tensor(0)
    for index in range(item_count(shares, gl.program_id(0), TILING)):
        item = list_item(lists, shares, gl.program_id(0), index, TILING)
        rows = item_rows(item, gl.arange(0, TILING.rows, gl.SliceLayout(1, copy_layout(16))), TILING)
        starts = at_rows(problem.q, rows)
        rotary_starts = starts + LATENT if problem.q_rotary is None else at_rows(problem.q_rotary, rows)
        load_query(query, starts, rotary_starts, rows.live, copy_layout(16))
        unit = row_units(problem, item, SCORES, TILING.rows, TILING)
        if CONVERTS:
            unit = adapt_query(query, unit, scales is None)
        row_sum = gl.zeros([TILING.rows], gl.float32, gl.SliceLayout(1, SCORES))
        row_max = row_sum - float("inf")
        first, last = tile_span(pipe, item)
        for start in range(first, last + 1, KEYS):
            if SCORERS == 1 or n & 1 == TURN:
                entries = load_entries(lists, item, start + gl.arange(0, KEYS, _IN_EACH_WARP))
                products = _apply_list(_multiply(query, pipe, scales, n, SCORES), lists, item, start, entries)
                if SCORERS > 1 and n > 0:  # between items too, so that neither laps the other
                    wait_stage(pipe, pipe.scored, n - 1)
                if SCORERS > 1 and start > first:
                    row_max = pipe.row_maxes.index(stage(pipe, n - 1)).slice(0, TILING.rows).load(row_max.type.layout)
                    row_sum = pipe.row_sums.index(stage(pipe, n - 1)).slice(0, TILING.rows).load(row_sum.type.layout)
                if scales is None:
                    row_max, weights, rescale = exponentiate(row_max, products, unit, SLACK)
                    tile_sum = gl.sum(weights, 1)
                else:
                    exponents = scales.exponents.index(stage(pipe, n))
                    row_max, weights, rescale, tile_sum = exponentiate_scaled(exponents, row_max, products, unit)
                row_sum = row_sum * rescale + tile_sum
                hand_over(pipe, n, weights, rescale, row_max, row_sum, SCORERS > 1 or start == last)
            n += 1


@jit
def accumulate(
    pipe: Pipeline, scales: BlockScales | None, problem: Problem, lists: Lists, shares: Shares, partials: Partials,
    timer: Timer | None, now: gl.tensor, TILING: gl.constexpr,
) -> None:  # fmt: skip
    if timer is not None and gl.program_id(0) == 0:  # while the first tile is on its way
        start_timer(timer, now, True, listed_cost(lists, shares.tokens, gl.arange(0, 1024, _TOKENS), problem.rates))
    n = gl.to_tensor(0)
    for index in range(item_count(shares, gl.program_id(0), TILING)):
        item = list_item(lists, shares, gl.program_id(0), index, TILING)
        if pipe.latent.dtype.is_fp8():
            halves, n = sum_converted_values(pipe, None if scales is None else scales.ratios, item, n, TILING.rows)
        elif TILING.rows < ROWS:
            halves, n = sum_transposed_values(pipe, item, n, TILING.rows)
        else:
            halves, n = sum_values(pipe, item, n)
        halves = [Softmax(half.row_max, half.row_sum, scale_values(problem.cache, half.acc, n * 0)) for half in halves]
        if item.splits == 1:
            store_unsplit(problem.result, item, halves, TILING)
        else:
            row = gl.arange(0, TILING.rows, halves[0].row_max.type.layout)
            offset = item.slot.to(gl.int64) * TILING.rows + row
            store_partial(partials, offset, item_rows(item, row, TILING).live, halves)
            count_split(timer)
