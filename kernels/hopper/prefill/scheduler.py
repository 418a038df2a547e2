"""The warp that claims a program's items, works out which key tiles they visit, and loads their rows of q."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import ONE_WARP, gdc_wait, gl, jit, mbarrier, tma
from weft_attn.kernels.hopper.prefill.pipeline import ItemPipeline, KeyRange, push_item
from weft_attn.kernels.hopper.prefill.queries import gather_q, load_q
from weft_attn.kernels.hopper.prefill.segments import next_segment
from weft_attn.kernels.hopper.tickets import claim, first_index
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.timer import Timer, count_split
from weft_attn.kernels.steps.masks import Masking, row_spans
from weft_attn.kernels.steps.prefixes import Sharing, load_prefix
from weft_attn.kernels.steps.split_k import Partials, needs_no_merge
from weft_attn.kernels.tiles.band import Band, visible_keys
from weft_attn.kernels.tiles.items import (
    Item,
    Lengths,
    Queue,
    Request,
    Rows,
    dense_item,
    item_rows,
    key_tiles,
    load_item,
    packs_heads,
    tile_shape,
    whole_item,
    with_keys,
)
from weft_attn.kernels.tiles.views import View

_NONE = gl.constexpr(-1)


class SchedulerParams(NamedTuple):
    """Where items come from: a planned queue, or the shape of a dense batch."""

    queue: Queue
    partials: Partials | None
    sharing: Sharing | None
    shared_count: gl.tensor
    count: gl.tensor
    programs: gl.tensor  # that take them
    at_front: gl.tensor | None  # if only so many do from the queue's front, and the rest from its back
    queries: gl.tensor
    keys: gl.tensor
    splits: gl.tensor


@jit
def _token_rows(item: Item, first: gl.tensor, TILING: gl.constexpr) -> Rows:
    """A row of each of the tile's 32 tokens from `first` on."""
    return item_rows(item, (gl.arange(0, 32, ONE_WARP) + first) * tile_shape(item, TILING).heads, TILING)


@jit
def _unsplit(item: Item, token: gl.tensor, tokens: gl.tensor) -> Item:
    """The request's tokens from `token` up to `tokens`, against all its keys."""
    request = Request(item.request, item.first_row, tokens, item.queries, item.first_key, item.keys)
    return whole_item(request, token, item.head)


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
def _cut_at_gap(
    item: Item, resume: gl.tensor, masking: Masking, partials: Partials | None, TILING: gl.constexpr
) -> tuple[Item, gl.tensor]:
    """The item's tokens from `resume` up to a gap between their spans, and the token to resume at, or 0.

    The keys in a gap may hold NaN, so they are not loaded. A tile with a gap leaves all its keys to its first split.
    """
    token, tokens = (
        gl.where(resume > 0, resume, item.token),
        gl.minimum(item.token + tile_shape(item, TILING).tokens, item.tokens),
    )
    gap = _first_gap(_unsplit(item, token, tokens), masking, TILING)
    leads = item.slot == item.first_slot
    if partials is not None and leads & (item.splits > 1) & (resume == 0):
        gl.store(needs_no_merge(partials, item), (gap < tokens).to(gl.int32))
    if (resume > 0) | (gap < tokens):
        item = _unsplit(item, token, gl.where(leads, gap, 0))
    return item, gl.where(leads & (gap < tokens), gap, 0)


@jit
def _narrow_to_spans(item: Item, masking: Masking, VARIANT: gl.constexpr) -> tuple[Item, KeyRange]:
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
    unmasked_first, unmasked_stop = (latest_start - origin + KEYS - 1) // KEYS, (earliest_end - origin) // KEYS
    key_range = KeyRange(origin, key_tiles(begin, end, KEYS), unmasked_first, unmasked_stop)
    return with_keys(item, begin, end, item.slot), key_range


@jit
def _align(item: Item, band: Band, VARIANT: gl.constexpr) -> tuple[Item, KeyRange]:
    """Move the cuts between a tile's splits up to multiples of the key tile, so that they need no mask."""
    TILING: gl.constexpr = VARIANT.tiling
    KEYS: gl.constexpr = VARIANT.geometry.keys
    _, earliest = visible_keys(band, gl.maximum(item.token, 0), item.queries, item.keys)
    _, last = visible_keys(band, item.token + tile_shape(item, TILING).tokens - 1, item.queries, item.keys)
    begin, end = gl.cdiv(item.begin, KEYS) * KEYS, gl.minimum(gl.cdiv(item.end, KEYS) * KEYS, last)
    key_range = KeyRange(begin, key_tiles(begin, end, KEYS), 0, (earliest - begin) // KEYS)
    return with_keys(item, begin, end, item.slot), key_range


@jit
def _whole_tiles(item: Item, VARIANT: gl.constexpr) -> KeyRange:
    """Of a shared item, all of whose rows see all its keys."""
    tiles = (item.end - item.begin) // VARIANT.geometry.keys
    return KeyRange(item.begin, tiles, 0, tiles)


@jit
def _find_keys(item: Item, masking: Masking, VARIANT: gl.constexpr) -> tuple[Item, KeyRange]:
    if VARIANT.shared:
        return item, _whole_tiles(item, VARIANT)
    elif VARIANT.starts_late:
        return _narrow_to_spans(item, masking, VARIANT)
    else:
        return _align(item, masking.band, VARIANT)


@jit
def _push_shared(items: ItemPipeline, q: View, sharing: Sharing, count: gl.tensor, VARIANT: gl.constexpr) -> gl.tensor:
    """Shared items go round-robin, and nothing waits for them but the merge. Returns how many the program has."""
    ordinal = 0
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        item = load_item(sharing.items, index)
        mbarrier.wait(items.empty, (ordinal & 1) ^ 1)
        push_item(items, ordinal, item, _whole_tiles(item, VARIANT), (), ())
        gdc_wait()
        gather_q(items, ordinal, item, q, sharing, VARIANT)
        ordinal += 1
    return ordinal


@jit
def schedule(
    items: ItemPipeline, q: tma.tensor_descriptor | None, q_rest: tma.tensor_descriptor | None, work: SchedulerParams,
    problem: Problem, timer: Timer | None, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """A program starts with an item of its own, and then claims more from an atomic counter, or follows its share."""
    TILING: gl.constexpr = VARIANT.tiling
    index, ordinal, resume = first_index(work.count, work.at_front), 0, 0
    if VARIANT.some_shared:
        ordinal = _push_shared(items, problem.q, work.sharing, work.shared_count, VARIANT)
        index = gl.where(index < work.count, index, _NONE)
    live = ordinal >= 0
    while live:
        if not VARIANT.stream_k:  # a claim waits until it is needed, lest another program be free sooner
            mbarrier.wait(items.empty, (ordinal & 1) ^ 1)
        if not VARIANT.stream_k and (ordinal > 0) & (resume == 0):
            index = claim(work.queue.header, work.count, work.programs, work.at_front)
        live = index != _NONE if VARIANT.stream_k else index < work.count
        index = gl.where(live, index, 0)
        if VARIANT.dense:
            item = dense_item(index, work.queries, work.keys, Lengths(), work.splits, problem.masking.band, TILING)
        else:
            item = load_item(work.queue.items, index)
        if problem.masking.span_starts is not None:
            gdc_wait()
            item, resume = _cut_at_gap(item, resume, problem.masking, work.partials, TILING)
        prefix: gl.tuple = ()
        if work.sharing is not None and not VARIANT.shared:
            prefix = load_prefix(work.sharing, item, work.shared_count > 0)
        segment: gl.tuple = ()
        if TILING.segment and not VARIANT.shared:
            item, segment = next_segment(item, resume, TILING)
            resume = segment.index
        item, key_range = _find_keys(item, problem.masking, VARIANT)
        origin, tiles, unmasked_first, unmasked_stop = key_range
        if VARIANT.stream_k:
            mbarrier.wait(items.empty, (ordinal & 1) ^ 1)
        key_range = KeyRange(origin, gl.where(live, tiles, 0), unmasked_first, unmasked_stop)
        push_item(items, ordinal, item, key_range, prefix, segment)
        gdc_wait()
        if not live:
            mbarrier.arrive(items.q_full)
        elif VARIANT.boxes_rows and (not TILING.packed_heads or not packs_heads(item, TILING)):
            load_q(items, ordinal, item, q, q_rest, VARIANT)
        else:
            gather_q(items, ordinal, item, problem.q, work.sharing if VARIANT.shared else None, VARIANT)
        if not VARIANT.shared and live & (item.splits > 1):
            count_split(timer)
        if VARIANT.stream_k:
            index = gl.where(item.successor != 0, item.successor, _NONE)
        ordinal += 1
