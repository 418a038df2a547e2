"""The planner of the backward pass. For each tile of keys it finds the rows that see it, and how soon it should run."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.masks import Masking, row_spans, within
from weft_attn.kernels.tiles.band import Band, diagonal
from weft_attn.kernels.tiles.batch import Layout, find_tile, first_tile, load_request
from weft_attn.kernels.tiles.items import Item, Rows, load_records, store_records, whole_item

COHORT = tl.constexpr(6)  # tiles. With 2 a launch is bound by memory, and with 16 it ends on long items
_SCAN = tl.constexpr(1024)  # rows at once


class KeyTile(NamedTuple):
    """A tile of a request's keys. With each KV head it makes a work item."""

    request: tl.tensor
    first_row: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor
    start: tl.tensor  # its first key, within the request
    keys: tl.tensor  # that it holds; 0 if there is no such tile
    first_slot: tl.tensor  # of the request's rows
    first: tl.tensor  # it visits the row tiles [first, stop). Neither bound falls from one key tile to the next
    stop: tl.tensor
    lead: tl.tensor  # it walks them last to first, but puts off so many of the last until the end
    earlier_stop: tl.tensor  # that of the key tile before, which thus adds to the row tiles below it first
    unmasked_first: tl.tensor  # in these row tiles every row sees all of its keys
    unmasked_stop: tl.tensor
    has_blind_rows: tl.tensor  # rows that see no key at all. They may hold NaN,
    has_hidden_keys: tl.tensor  # and so may keys that no row sees


KEY_TILE_SIZE = tl.constexpr(len(KeyTile._fields))


class Plan(NamedTuple):
    tiles: Any  # int32 [key tiles, KEY_TILE_SIZE]
    seen: Any  # int8 [key tiles, keys]: whether any row sees the key
    ranks: Any  # int32 [key tiles]
    ticket: Any  # int32 [1], from which programs claim items


class _Survey(NamedTuple):
    """Of the tokens that see a key."""

    begin: tl.tensor  # the first whose span ends after the tile's start
    end: tl.tensor  # past the last whose span begins before the tile's end
    earlier_end: tl.tensor  # or before its start
    whole_begin: tl.tensor  # the range of those that see the whole tile, if no other lies among them
    whole_end: tl.tensor


@triton.jit
def load_key_tile(plan: Plan, index: tl.tensor) -> KeyTile:
    return KeyTile(*load_records(plan.tiles, index, True, KEY_TILE_SIZE))


@triton.jit
def _spans(masking: Masking, item: Item, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return row_spans(masking, item, Rows(item.request, item.first_row, token, item.head, token < item.queries))


@triton.jit
def _survey(masking: Masking, item: Item, start: tl.tensor, KEYS: tl.constexpr) -> _Survey:
    none = tl.full([_SCAN], 0, tl.int32)
    begin, end, earlier_end = none + item.queries, none, none
    whole_begin, whole_end, wholes = begin, none, none
    for first in range(0, item.queries, _SCAN):
        token = first + tl.arange(0, _SCAN)
        lo, hi = _spans(masking, item, token)
        begin = tl.where((lo < hi) & (hi > start), tl.minimum(begin, token), begin)
        end = tl.where((lo < hi) & (lo < start + KEYS), token + 1, end)
        earlier_end = tl.where((lo < hi) & (lo < start), token + 1, earlier_end)
        whole = (lo <= start) & (hi >= start + KEYS)
        whole_begin = tl.where(whole, tl.minimum(whole_begin, token), whole_begin)
        whole_end, wholes = tl.where(whole, token + 1, whole_end), wholes + whole.to(tl.int32)
    unbroken = tl.max(whole_end) - tl.min(whole_begin) == tl.sum(wholes)
    whole_stop = tl.where(unbroken, tl.max(whole_end), 0)
    return _Survey(tl.min(begin), tl.max(end), tl.max(earlier_end), tl.min(whole_begin), whole_stop)


@triton.jit
def _find_unused(
    masking: Masking, item: Item, key: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Whether any of the tokens [begin, end) sees each key, and whether one of them is blind."""
    BLOCK: tl.constexpr = _SCAN if masking.span_starts is None else _SCAN // 8
    seen, blind = key < 0, tl.full([BLOCK], False, tl.int1)
    for first in range(begin, end, BLOCK):
        token = first + tl.arange(0, BLOCK)
        lo, hi = _spans(masking, item, token)
        blind |= (lo >= hi) & (token < end)
        if masking.span_starts is None:  # a band has no gaps
            seen |= (key >= tl.min(tl.where(lo < hi, lo, item.keys))) & (key < tl.max(tl.where(lo < hi, hi, 0)))
        else:
            seen |= tl.max(within(key, lo, hi).to(tl.int32), 0) != 0
    return seen, tl.max(blind.to(tl.int32))


@triton.jit
def _lead(band: Band, item: Item, first: tl.tensor, stop: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """A cohort starts together, and only rows that it reaches together are shared through L2.

    Under a window each key tile has other last rows. So a row tile's turn goes by its index modulo their number.
    """
    lead = first * 0
    if band.left is not None and band.right is not None:
        offset = (-diagonal(band, lead, item.queries, item.keys) - band.right) & (TILING.rows - 1)
        period = (offset + band.left + band.right + TILING.keys - 1) // TILING.rows + 1
        later = tl.cdiv(item.queries, TILING.rows) - stop
        lead = tl.where((stop - first == period), period - 1 - (later + period - 1) % period, 0)
    return lead


@Launcher
@triton.jit(do_not_specialize=["requests", "tokens", "keys", "count"])
def _backward_plan(
    masking: Masking, huge: tl.tensor, plan: Plan, layout: Layout, timer: Timer | None,
    requests: tl.tensor, tokens: tl.tensor, keys: tl.tensor, count: tl.tensor, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles run by rank, the longest first. A cohort of neighbours shares a rank, to meet the same rows in L2.

    Ranks never fall within a request, since a tile waits for the one before it.
    """
    ROWS: tl.constexpr = TILING.rows
    KEYS: tl.constexpr = TILING.keys
    index = tl.program_id(0)
    if timer is not None and index == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    number, tile = find_tile(layout.key_offsets, requests, keys, tl.minimum(index, count - 1), KEYS)
    item, start = whole_item(load_request(layout, tokens, keys, number), index * 0, index * 0), tile * KEYS
    exists = (index < count) & (tile >= 0) & (start < item.keys)

    survey = _survey(masking, item, start, KEYS)
    first = survey.begin // ROWS
    stop = tl.where(exists & (survey.begin < item.queries), tl.maximum(tl.cdiv(survey.end, ROWS), first), first)
    unmasked_stop = tl.where(survey.whole_end == item.queries, stop, survey.whole_end // ROWS)
    key = start + tl.arange(0, KEYS)
    seen, blind = _find_unused(masking, item, key, first * ROWS, tl.minimum(stop * ROWS, item.queries))
    record = KeyTile(
        number, item.first_row, item.queries, item.first_key, start,
        tl.where(exists, tl.minimum(item.keys - start, KEYS), 0),
        first_tile(layout.row_offsets, tokens, number, ROWS) * TILING.head_blocks,
        first, stop, _lead(masking.band, item, first, stop, TILING), tl.cdiv(survey.earlier_end, ROWS),
        tl.cdiv(survey.whole_begin, ROWS), tl.where(tl.load(huge + number), 0, unmasked_stop),  # masks cap weights
        blind, tl.max((~seen & (key < item.keys)).to(tl.int32)),
    )  # fmt: skip
    store_records(plan.tiles, index, record, True)
    tl.store(plan.seen + index.to(tl.int64) * KEYS + tl.arange(0, KEYS), seen)
    longest = tl.minimum(item.keys - tile // COHORT * COHORT * KEYS, item.queries)
    tl.store(plan.ranks + index, tl.where(exists, -longest, 1))
    tl.store(plan.ticket, 0, index == 0)
    stop_timer(timer)
