"""The gradients of K and V: a tile of keys is resident, and the tiles of rows that see it are streamed."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.portable.backward.steps import Keys, dproducts, dsoftmax, load_keys, rescore, rows_that_see
from weft_attn.kernels.portable.mainloop import load_q
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.keys import at_place
from weft_attn.kernels.steps.masks import Masking
from weft_attn.kernels.steps.products import add_to_operand, multiply, store_operand, zero_operand
from weft_attn.kernels.steps.statistics import Upstream, load_stats
from weft_attn.kernels.tiles.band import diagonal
from weft_attn.kernels.tiles.batch import Layout, find_tile, load_request
from weft_attn.kernels.tiles.items import Request, Rows, at_rows, first_head, item_rows, whole_item
from weft_attn.kernels.tiles.views import View, store_rows

_SCAN = tl.constexpr(1024)  # spans read at once


class _Sums(NamedTuple):
    d_k: tl.tuple
    d_v: tl.tensor


@triton.jit
def _band_query_range(
    masking: Masking, request: Request, first: tl.tensor, last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The range of tokens whose band ends at key `first` or later, and begins at key `last` or earlier."""
    begin, end = first * 0, request.queries
    centre = diagonal(masking.band, begin, request.queries, request.keys)
    if masking.band.right is not None:
        begin = tl.maximum(begin, first - centre - masking.band.right)
    if masking.band.left is not None:
        end = tl.minimum(end, last - centre + masking.band.left + 1)
    return begin, end


@triton.jit
def _query_range(masking: Masking, request: Request, first: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A range that holds every token which sees one of the keys from `first` to `last`."""
    begin, end = _band_query_range(masking, request, first, last)
    if masking.band.leading is not None:
        end = tl.where(first < masking.band.leading, request.queries, end)
    if masking.span_starts is not None:
        earliest, latest = end, begin
        for start in range(begin, end, _SCAN):
            token = start + tl.arange(0, _SCAN)
            rows = Rows(request.number, request.first_row, token, first * 0, token < end)
            sees = tl.load(at_rows(masking.span_ends, rows), rows.live, 0) > first
            sees &= tl.load(at_rows(masking.span_starts, rows), rows.live, 0) <= last
            earliest = tl.minimum(earliest, tl.min(tl.where(sees, token, end)))
            latest = tl.maximum(latest, tl.max(tl.where(sees, token + 1, begin)))
        begin, end = earliest, latest
    return begin, end


@triton.jit
def _step(
    sums: _Sums, problem: Problem, upstream: Upstream, request: Request, keys: Keys, begin: tl.tensor,
    index: tl.tensor, MASKED: tl.constexpr, TILING: tl.constexpr,
) -> _Sums:  # fmt: skip
    """Add the KV head's `index`-th tile of rows. Swapped products leave their transposes in registers."""
    head_block = keys.place.head * TILING.blocks_per_group + index % TILING.blocks_per_group
    token = index // TILING.blocks_per_group * TILING.tokens
    item = whole_item(request, token, first_head(head_block, TILING))
    rows = item_rows(item, tl.arange(0, TILING.rows), TILING)
    if MASKED:
        rows = Rows(rows.request, rows.first_row, rows.token, rows.head, rows.live & (rows.token >= begin))
    rows = rows_that_see(problem.masking, item, rows, keys, MASKED)
    q, stats = load_q(problem, rows), load_stats(upstream, rows)
    tile = rescore(problem, item, rows, q, keys, MASKED, True)
    weights, d_scores = dsoftmax(problem, tile, stats, MASKED, True)
    d_products = dproducts(problem, tile, d_scores, MASKED)
    d_v = multiply(tl.trans(weights).to(stats.d_out.dtype), stats.d_out, sums.d_v, False)
    return _Sums(add_to_operand(sums.d_k, tl.trans(d_products), q), d_v)


@triton.jit
def _sum_rows(
    problem: Problem, upstream: Upstream, request: Request, keys: Keys, start: tl.tensor, CONFIG: tl.constexpr
) -> _Sums:
    TILING: tl.constexpr = CONFIG.tiling
    TOKENS: tl.constexpr = TILING.tokens
    BLOCKS: tl.constexpr = TILING.blocks_per_group
    sums = _Sums(zero_operand(problem.cache.k, TILING.keys), tl.full(keys.v[0].shape, 0.0, tl.float32))
    begin, end = _query_range(problem.masking, request, start, tl.minimum(start + TILING.keys, request.keys) - 1)
    trimmed = Request(request.number, request.first_row, end, request.queries, request.first_key, request.keys)
    first = begin // TOKENS * BLOCKS
    stop = tl.where(begin < end, tl.cdiv(end, TOKENS) * BLOCKS, first)
    unmasked_first, unmasked = first, 0
    if CONFIG.peels_masked_tiles and problem.masking.span_starts is None:
        unmasked_begin, unmasked_end = _band_query_range(problem.masking, request, start + TILING.keys - 1, start)
        unmasked_first = tl.cdiv(unmasked_begin, TOKENS) * BLOCKS
        unmasked = tl.maximum(unmasked_end // TOKENS * BLOCKS - unmasked_first, 0)
        unmasked = tl.where(tl.load(upstream.huge + request.number), 0, unmasked)  # only masked tiles cap weights
        for index in range(unmasked_first, unmasked_first + unmasked):
            sums = _step(sums, problem, upstream, trimmed, keys, begin, start * 0 + index, False, TILING)
    for masked in range(first, stop - unmasked):
        index = tl.where(masked < unmasked_first, masked, masked + unmasked)
        sums = _step(sums, problem, upstream, trimmed, keys, begin, index, True, TILING)
    return sums


@Launcher
@triton.jit(do_not_specialize=["requests", "tokens", "keys"])
def _backward_keys(
    problem: Problem, upstream: Upstream, d_k: View, d_v: View, layout: Layout, timer: Timer | None,
    requests: tl.tensor, tokens: tl.tensor, keys: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    TILING: tl.constexpr = CONFIG.tiling
    program = tl.program_id(0)
    if timer is not None and program == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    number, tile = find_tile(layout.key_offsets, requests, keys, program // TILING.kv_heads, TILING.keys)
    request, start = load_request(layout, tokens, keys, number), tile * TILING.keys
    if (tile >= 0) & (start < request.keys):
        item = whole_item(request, start * 0, program % TILING.kv_heads * TILING.group)
        own = load_keys(problem, item, start, TILING)
        sums = _sum_rows(problem, upstream, request, own, start, CONFIG)
        store_operand(d_k, at_place(d_k, own.place), sums.d_k, problem.scoring.scale, own.live)
        values = sums.d_v if problem.result.gain is None else sums.d_v * problem.result.gain
        store_rows(d_v, at_place(d_v, own.place), tl.arange(0, d_v.padded), values, own.live)
    stop_timer(timer)
