"""The gradient of q: the mainloop of the forward pass with another step. It runs first, and stores row statistics."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.portable.backward.steps import dproducts, dsoftmax, spans_meet
from weft_attn.kernels.portable.forward import forward
from weft_attn.kernels.portable.mainloop import Scored, mainloop
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.products import add_to_operand, store_operand, zero_operand
from weft_attn.kernels.steps.softmax import add_sink
from weft_attn.kernels.steps.statistics import RowStats, Upstream, base_from_lse, has_huge_scores, store_stats
from weft_attn.kernels.tiles.batch import Layout, find_tile, load_request
from weft_attn.kernels.tiles.items import Item, Rows, at_rows, item_rows, tiled_item, with_keys
from weft_attn.kernels.tiles.views import View


class _State(NamedTuple):
    stats: RowStats
    d_q: tl.tuple


@triton.jit
def _compute_stats(problem: Problem, upstream: Upstream, item: Item, rows: Rows, CONFIG: tl.constexpr) -> RowStats:
    if problem.masking.bias is None:
        base = base_from_lse(problem.result, rows)
        norm = base
    else:
        softmax = forward(problem, None, None, item, rows, CONFIG)
        if problem.result.sinks is not None:
            softmax = add_sink(softmax, tl.load(problem.result.sinks + rows.head, rows.live, 0))
        base, norm = softmax.row_max, 1.0 / tl.maximum(softmax.row_sum, 1.0)
    return store_stats(upstream, problem.result, rows, base, norm)


@triton.jit
def _step(state: _State, problem: Problem, tile: Scored, TILING: tl.constexpr, CAPPED: tl.constexpr = False) -> _State:
    _, d_scores = dsoftmax(problem, tile, state.stats, CAPPED, False)
    return _State(state.stats, add_to_operand(state.d_q, dproducts(problem, tile, d_scores, False), tile.k))


@triton.jit
def _capped_step(state: _State, problem: Problem, tile: Scored, TILING: tl.constexpr) -> _State:
    return _step(state, problem, tile, TILING, True)


@triton.jit
def _keys_if(wanted: tl.tensor, item: Item) -> Item:
    """The item, or else one with no keys, not even leading ones. In a branch, ptxas serialises the products."""
    return with_keys(item, item.begin, tl.where(wanted, item.end, item.begin), tl.where(wanted, item.slot, -1))


@triton.jit
def _where_rows(sees: tl.tensor, gradient: tl.tuple) -> tl.tuple:
    """A row that sees no key may hold NaN."""
    kept: tl.tuple = ()
    for i in tl.static_range(len(gradient)):
        kept += (tl.where(sees[:, None], gradient[i], 0.0),)
    return kept


@Launcher
@triton.jit(do_not_specialize=["requests", "tokens", "keys"])
def _backward_queries(
    problem: Problem, upstream: Upstream, d_q: View, layout: Layout, timer: Timer | None,
    requests: tl.tensor, tokens: tl.tensor, keys: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    TILING: tl.constexpr = CONFIG.tiling
    ALL_MASKED: tl.constexpr = CONFIG.all_masked
    program = tl.program_id(0)
    if timer is not None and program == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    number, tile = find_tile(layout.row_offsets, requests, tokens, program // TILING.head_blocks, TILING.tokens)
    request = load_request(layout, tokens, keys, number)
    if (tile >= 0) & (tile * TILING.tokens < request.queries):
        ordinal = tile * TILING.head_blocks + program % TILING.head_blocks
        item = tiled_item(request, ordinal, program, program, 1, problem.masking.band, TILING)
        rows = item_rows(item, tl.arange(0, TILING.rows), TILING)
        state = _State(_compute_stats(problem, upstream, item, rows, CONFIG), zero_operand(d_q, TILING.rows))
        huge = has_huge_scores(state.stats, rows)
        state = mainloop(_capped_step, state, problem, None, None, _keys_if(huge, item), rows, ALL_MASKED)
        state = mainloop(_step, state, problem, None, None, _keys_if(~huge, item), rows, CONFIG)
        sees = spans_meet(problem.masking, item, rows, 0, item.keys)
        store_operand(d_q, at_rows(d_q, rows), _where_rows(sees, state.d_q), problem.scoring.scale, rows.live)
    stop_timer(timer)
