"""Dealing by tile: each row tile is an item, or several if its keys are split, and long requests come first."""

import triton
import triton.language as tl

from weft_attn.kernels._band import Band
from weft_attn.kernels._schedule import CHUNK, FEW_TOKENS, GAP, ITEMS, Batch, Lane, emit, load_requests, row_tiles
from weft_attn.kernels._work import Request, key_range, key_tiles, leading_parts, tiled_item


@triton.jit
def _splits(request: Request, band: Band, least: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Where keys go by segments, a request that has at least `least` gets an item for each."""
    if SCHEDULE.tiling.segment:
        begin, end = key_range(request, band, request.tokens * 0, request.tokens)
        segments = key_tiles(begin, end, SCHEDULE.tiling.segment)
        splits = tl.where((request.tokens <= FEW_TOKENS) & (segments >= least), segments + leading_parts(band), 1)
    else:
        splits = request.tokens * 0 + SCHEDULE.splits
    return splits


@triton.jit
def _ration_slots(
    batch: Batch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many segments a request needs to be split, so that the slots suffice; and the items that makes.

    The longest gain most. Whether a request is split does not change its bits.
    """
    TILING: tl.constexpr = SCHEDULE.tiling
    least, items = 1, tl.full([], 0, tl.int64)
    slots = items + SCHEDULE.segment_slots + 1
    while slots > SCHEDULE.segment_slots:
        least, slots, items = least * 2, slots * 0, items * 0
        for chunk in range(0, batch.size, CHUNK):
            requests = load_requests(batch, chunk + tl.arange(0, CHUNK), PACKED, SCHEDULE)
            splits = _splits(requests, band, least, SCHEDULE)
            counts = row_tiles(requests, band, TILING).to(tl.int64) * splits
            slots += tl.sum(tl.where(splits > 1, counts, 0))
            items += tl.sum(counts)
    return least, items.to(tl.int32)


@triton.jit
def measure_tiles(batch: Batch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> tl.tensor:
    """About how many key tiles all items walk over: a request's middle token stands for all of them."""
    TILING: tl.constexpr = SCHEDULE.tiling
    steps = 0.0
    for chunk in range(0, batch.size, CHUNK):
        requests = load_requests(batch, chunk + tl.arange(0, CHUNK), PACKED, SCHEDULE)
        begin, end = key_range(requests, band, requests.tokens // 2, requests.tokens // 2 + TILING.tokens // 2)
        steps += tl.sum(row_tiles(requests, band, TILING).to(tl.float32) * (key_tiles(begin, end, TILING.keys) + GAP))
    return steps


@triton.jit
def deal_tiles(batch: Batch, lane: Lane, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Returns the number of items. Each has a program, except by segments, where a fixed grid takes them in turn."""
    TILING: tl.constexpr = SCHEDULE.tiling
    least, total = _ration_slots(batch, band, PACKED, SCHEDULE) if TILING.segment else (0, 0)
    items_dealt, slots_dealt = 0, 0
    for chunk in range(0, batch.size, CHUNK):
        others = load_requests(batch, chunk + tl.arange(0, CHUNK), PACKED, SCHEDULE)
        own = load_requests(batch, chunk + tl.program_id(0), PACKED, SCHEDULE)
        splits, own_splits = _splits(others, band, least, SCHEDULE), _splits(own, band, least, SCHEDULE)
        items, count = row_tiles(others, band, TILING) * splits, row_tiles(own, band, TILING) * own_splits
        slots = tl.where(splits > 1, items, 0)
        earlier = (others.keys > own.keys) | ((others.keys == own.keys) & (others.number < own.number))
        first_item = items_dealt + tl.sum(tl.where(earlier, items, 0))
        first_slot = slots_dealt + tl.sum(tl.where(earlier, slots, 0))
        for start in range(0, count, ITEMS):
            ordinal = start + tl.arange(0, ITEMS)
            successor = first_item + ordinal + SCHEDULE.segment_programs
            successor = tl.where(successor < total, successor, 0)
            item = tiled_item(own, ordinal, first_slot + ordinal, successor, own_splits, band, TILING)
            emit(lane, first_item + ordinal, item, ordinal < count)
        items_dealt += tl.sum(items)
        slots_dealt += tl.sum(slots)
    return items_dealt
