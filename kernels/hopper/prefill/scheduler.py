"""The warp that draws the Hopper kernel's items, works out which key tiles they visit, and loads their rows of q."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.prefill.pipeline import Desk, Route, post, q_slot
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.timer import Timer, count_part
from weft_attn.kernels.steps.masks import Masking, row_spans
from weft_attn.kernels.tiles.band import Band, visible_keys
from weft_attn.kernels.tiles.items import (
    TICKET,
    Item,
    Lengths,
    Queue,
    Rows,
    dense_item,
    item_rows,
    key_tiles,
    load_item,
    with_keys,
)


class Source(NamedTuple):
    """Where items come from: a planned queue, or the shape of a dense batch."""

    queue: Queue
    count: gl.tensor
    programs: gl.tensor  # that take them
    queries: gl.tensor
    keys: gl.tensor
    splits: gl.tensor


@jit
def _token_rows(item: Item, first: gl.tensor, TILING: gl.constexpr) -> Rows:
    """A row of each of the tile's 32 tokens from `first` on."""
    return item_rows(item, (gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) + first) * TILING.heads, TILING)


@jit
def _unsplit(item: Item, token: gl.tensor, tokens: gl.tensor) -> Item:
    """The request's tokens from `token` up to `tokens`, against all its keys."""
    zero = token * 0
    return Item(
        item.request, item.first_row, tokens, item.queries, item.first_key, item.keys, token, item.head,
        zero, item.keys, zero + 1, zero, zero, zero,
    )  # fmt: skip


@jit
def _first_gap(item: Item, masking: Masking, TILING: gl.constexpr) -> gl.tensor:
    """The first token whose span does not touch the one before it, or else `item.tokens`."""
    gap, opening = item.tokens, item.tokens
    for first in range(0, TILING.tokens, 32):
        rows = _token_rows(item, first, TILING)
        lo, hi = row_spans(masking, item, rows)
        last_lo, last_hi = row_spans(masking, item, _token_rows(item, first - 1, TILING))
        sees, touches = rows.live & (lo < hi), (last_lo < last_hi) & (last_lo <= hi) & (lo <= last_hi)
        opening = gl.minimum(gl.min(gl.where(sees, rows.token, item.tokens), 0), opening)
        gap = gl.minimum(gl.min(gl.where(sees & ~touches & (rows.token > opening), rows.token, item.tokens), 0), gap)
    return gap


@jit
def _cut_at_gap(item: Item, resume: gl.tensor, masking: Masking, TILING: gl.constexpr) -> tuple[Item, gl.tensor]:
    """The item's tokens from `resume` up to a gap between their spans, and the token to resume at, or 0.

    The keys in a gap may hold NaN, so they must not be loaded. A tile with a gap leaves all its keys to its first part.
    """
    token, tokens = gl.where(resume > 0, resume, item.token), gl.minimum(item.token + TILING.tokens, item.tokens)
    gap = _first_gap(_unsplit(item, token, tokens), masking, TILING)
    leads = item.slot == item.first_slot
    if (resume > 0) | (gap < tokens):
        item = _unsplit(item, token, gl.where(leads, gap, 0))
    return item, gl.where(leads & (gap < tokens), gap, 0)


@jit
def _survey(item: Item, masking: Masking, VARIANT: gl.constexpr) -> tuple[Item, Route]:
    """Narrow an item to the hull of its rows' spans, and find the tiles that lie within all of them."""
    TILING: gl.constexpr = VARIANT.tiling
    KEYS: gl.constexpr = VARIANT.geometry.keys
    begin, end, latest_start, earliest_end = item.end, 0, 0, item.end
    for first in range(0, TILING.tokens, 32):
        rows = _token_rows(item, first, TILING)
        lo, hi = row_spans(masking, item, rows)
        sees = rows.live & (lo < hi)
        begin = gl.minimum(gl.min(gl.where(sees, lo, item.end), 0), begin)
        end = gl.maximum(gl.max(gl.where(sees, hi, 0), 0), end)
        latest_start = gl.maximum(gl.max(gl.where(rows.live, lo, 0), 0), latest_start)
        earliest_end = gl.minimum(gl.min(gl.where(rows.live, hi, item.end), 0), earliest_end)
    begin = gl.minimum(begin, end)
    # A copy can fill in zeros at either end of a run, but not at both. A hull inside one run starts its own tile.
    origin = gl.where(begin // VARIANT.run == end // VARIANT.run, begin, begin // KEYS * KEYS)
    clear_first, clear_stop = (latest_start - origin + KEYS - 1) // KEYS, (earliest_end - origin) // KEYS
    return with_keys(item, begin, end, item.slot), Route(origin, key_tiles(begin, end, KEYS), clear_first, clear_stop)


@jit
def _align(item: Item, band: Band, VARIANT: gl.constexpr) -> tuple[Item, Route]:
    """Move the cuts between a tile's parts up to multiples of the key tile, so that they need no mask."""
    KEYS: gl.constexpr = VARIANT.geometry.keys
    _, last = visible_keys(band, item.token + VARIANT.tiling.tokens - 1, item.queries, item.keys)
    begin, end = gl.cdiv(item.begin, KEYS) * KEYS, gl.minimum(gl.cdiv(item.end, KEYS) * KEYS, last)
    return with_keys(item, begin, end, item.slot), Route(begin, key_tiles(begin, end, KEYS), 0, 0)


@jit
def _load_q(desk: Desk, turn: gl.tensor, item: Item, q: tma.tensor_descriptor, VARIANT: gl.constexpr) -> None:
    BAND: gl.constexpr = q.block_shape[3]
    HELD: gl.constexpr = VARIANT.geometry.held
    mbarrier.expect(desk.q_full, 2 * VARIANT.geometry.columns // BAND * q.block_type.nbytes)
    for group in gl.static_range(2):
        request, row = item.request if VARIANT.dense else 0, item.first_row + item.token + group * q.block_shape[1]
        for part in gl.static_range(len(desk.q)):
            boxes = as_boxes(desk.q[part].index(q_slot(turn, group, part)), desk.q[part].shape[2] // BAND, q)
            for band in gl.static_range(desk.q[part].shape[2] // BAND):
                tma_load(q, [request, row, item.head, part * HELD + band * BAND], desk.q_full, boxes.index(band))


@jit
def schedule(
    desk: Desk, q: tma.tensor_descriptor, source: Source, problem: Problem, timer: Timer | None, VARIANT: gl.constexpr
) -> None:
    """Program p starts with item p, and then draws tickets for the next ones."""
    TILING: gl.constexpr = VARIANT.tiling
    index, turn, resume = gl.program_id(0), 0, 0
    live = turn == 0
    while live:
        mbarrier.wait(desk.taken, (turn & 1) ^ 1)
        if (turn > 0) & (resume == 0):
            ticket = gl.atomic_add(source.queue.header + TICKET, 1, sem="relaxed")
            if ticket == source.count - 1:  # the launch's last: leave the counter ready for the next launch
                gl.store(source.queue.header + TICKET, 0)
            index = ticket + source.programs
        live = index < source.count
        index = gl.where(live, index, 0)
        if VARIANT.dense:
            item = dense_item(
                index, source.queries, source.keys, Lengths(), source.splits, problem.masking.band, TILING
            )
        else:
            item = load_item(source.queue, index)
        if problem.masking.span_starts is not None:
            item, resume = _cut_at_gap(item, resume, problem.masking, TILING)
        if VARIANT.edges:
            item, route = _survey(item, problem.masking, VARIANT)
        else:
            item, route = _align(item, problem.masking.band, VARIANT)
        post(desk, turn, item, Route(route.origin, gl.where(live, route.tiles, 0), route.clear_first, route.clear_stop))
        _load_q(desk, turn, item, q, VARIANT)
        if live & (item.parts > 1):
            count_part(timer)
        turn += 1
