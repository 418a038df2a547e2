"""Scheduling by tile: each row tile is an item, or several if its keys are split, and long items come first."""

import triton
import triton.language as tl

from weft_attn.kernels.planner.by_prefix import shared_keys
from weft_attn.kernels.planner.estimates import Cut, tile_length
from weft_attn.kernels.planner.schedule import (
    BLOCK,
    FEW_TOKENS,
    ITEMS,
    Batch,
    Findings,
    SubBatch,
    emit,
    load_requests,
    row_tiles,
)
from weft_attn.kernels.planner.scratch import place_in_scratch
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Item, Request, key_range, key_tiles, leading_splits, slice_keys, tiled_item


@triton.jit
def _item_length(request: Request, band: Band, splits: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """In keys. Where they go by segments, a request's items stay together in the order of its length."""
    begin, end = key_range(request, band, request.tokens - 1, request.tokens)
    return request.keys if TILING.segment else (end - begin) // splits


@triton.jit
def _splits(
    batch: Batch, findings: Findings | None, request: Request, band: Band, limit: tl.tensor, SCHEDULE: tl.constexpr
) -> tl.tensor:
    """By segments, a request with `limit` or more gets an item for each. Others split every `limit` key tiles."""
    TILING: tl.constexpr = SCHEDULE.tiling
    if TILING.segment:
        begin, end = key_range(request, band, request.tokens * 0, request.tokens)
        segments = key_tiles(tl.maximum(begin, shared_keys(batch, findings, request)), end, TILING.segment)
        splits = tl.where((request.tokens <= FEW_TOKENS) & (segments >= limit), segments + leading_splits(band), 1)
    elif SCHEDULE.chunk_slots:
        splits = tl.cdiv(tile_length(request, band, TILING), limit)
    else:
        splits = request.tokens * 0 + SCHEDULE.splits
    return splits


@triton.jit
def _fit_segments(
    batch: Batch, findings: Findings | None, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many segments a request needs to be split, so that the slots suffice; and the items that makes.

    The longest gain most. Whether a request is split does not change its bits.
    """
    TILING: tl.constexpr = SCHEDULE.tiling
    min_segments, items = 1, tl.full([], 0, tl.int64)
    slots = items + SCHEDULE.segment_slots + 1
    while slots > SCHEDULE.segment_slots:
        min_segments, slots, items = min_segments * 2, slots * 0, items * 0
        for block in range(0, batch.size, BLOCK):
            requests = load_requests(batch, block + tl.arange(0, BLOCK), PACKED, SCHEDULE)
            splits = _splits(batch, findings, requests, band, min_segments, SCHEDULE)
            counts = row_tiles(requests, band, TILING).to(tl.int64) * splits
            slots += tl.sum(tl.where(splits > 1, counts, 0))
            items += tl.sum(counts)
    return min_segments, items.to(tl.int32)


@triton.jit
def _emit_tail(
    sub_batch: SubBatch, place: tl.tensor, tile: Item, live: tl.tensor, cut: Cut, TILING: tl.constexpr
) -> None:
    """The splits of the tiles at `place` in the tail. Those that read the same keys follow each other."""
    splits, first_slot = place * 0 + cut.tail_splits, place * cut.tail_splits
    for split in range(cut.tail_splits):
        size = tl.cdiv(key_tiles(tile.begin, tile.end, TILING.keys), splits)
        begin, end = slice_keys(tile.begin, tile.end, split * size, (split + 1) * size, TILING.keys)
        item = Item(
            tile.request, tile.first_row, tile.tokens, tile.queries, tile.first_key, tile.keys, tile.token, tile.head,
            begin, end, splits, first_slot, first_slot + split, tile.successor,
        )  # fmt: skip
        emit(sub_batch, cut.whole + split * cut.tail + place, item, live)


@triton.jit
def schedule_by_tile(
    batch: Batch, sub_batch: SubBatch, band: Band, cut: Cut, uses_scratch: tl.tensor, PACKED: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the number of items, and of the first ones, among which are all splits.

    Each item has a program, except by segments, where a fixed grid takes them in turn.
    """
    TILING: tl.constexpr = SCHEDULE.tiling
    limit, total = (
        _fit_segments(batch, sub_batch.findings, band, PACKED, SCHEDULE) if TILING.segment else (cut.limit, 0)
    )
    items_before, decodes_before, slots_before, split_items = 0, 0, SCHEDULE.own_slots, 0
    for block in range(0, batch.size, BLOCK):
        others = load_requests(batch, block + tl.arange(0, BLOCK), PACKED, SCHEDULE)
        own = load_requests(batch, block + batch.offset, PACKED, SCHEDULE)
        if SCHEDULE.scratch_tiles and uses_scratch:
            own = place_in_scratch(batch, sub_batch.scratch, own, band, SCHEDULE)
        splits = _splits(batch, sub_batch.findings, others, band, limit, SCHEDULE)
        own_splits = _splits(batch, sub_batch.findings, own, band, limit, SCHEDULE)
        own_shared = shared_keys(batch, sub_batch.findings, own)
        items = row_tiles(others, band, TILING, cut.halves) * splits
        count = row_tiles(own, band, TILING, cut.halves) * own_splits
        slots = tl.where(splits > 1, items, 0)
        length, own_length = _item_length(others, band, splits, TILING), _item_length(own, band, own_splits, TILING)
        earlier = (length > own_length) | ((length == own_length) & (others.number < own.number))
        first_item = items_before + tl.sum(tl.where(earlier, items, 0))
        first_slot = slots_before + tl.sum(tl.where(earlier, slots, 0))
        step = 1
        if SCHEDULE.two_ended:
            is_decode, decodes = own.tokens <= FEW_TOKENS, tl.where(others.tokens <= FEW_TOKENS, items, 0)
            first_decode = decodes_before + tl.sum(tl.where(earlier, decodes, 0))
            first_item = tl.where(is_decode, total - 1 - first_decode, first_item - first_decode)
            step = tl.where(is_decode, -1, 1)
            decodes_before += tl.sum(decodes)
        for start in range(0, count, ITEMS):
            ordinal = start + tl.arange(0, ITEMS)
            index = first_item + ordinal * step
            successor = tl.where(index + SCHEDULE.segment_programs < total, index + SCHEDULE.segment_programs, 0)
            item = tiled_item(own, ordinal, first_slot, successor, own_splits, band, TILING, own_shared, cut.halves)
            live = ordinal < count
            if SCHEDULE.chunk_slots and cut.tail > 0:
                _emit_tail(sub_batch, index - cut.whole, item, live & (index >= cut.whole), cut, TILING)
                live &= index < cut.whole
            emit(sub_batch, index, item, live)
        shortest_split = tl.min(tl.where(slots > 0, length, tl.max(length)))
        split_items = tl.where(
            tl.sum(slots) > 0, items_before + tl.sum(tl.where(length >= shortest_split, items, 0)), split_items
        )
        items_before += tl.sum(items)
        slots_before += tl.sum(slots)
    if SCHEDULE.two_ended:
        split_items = tl.where(split_items > 0, total, 0)
    if SCHEDULE.chunk_slots and cut.tail > 0:
        items_before = cut.whole + cut.tail * cut.tail_splits
        split_items = items_before
    return items_before, split_items
