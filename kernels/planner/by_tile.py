"""Dealing by tile: each row tile is an item, or several if its keys are split, and long requests come first."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.planner.schedule import (
    CHUNK,
    FEW_TOKENS,
    GAP,
    ITEMS,
    Batch,
    SubBatch,
    emit,
    load_requests,
    row_tiles,
)
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Request, key_range, key_tiles, leading_parts, tiled_item

# In the time of a key tile: what it costs to leave a partial result, and to take one in.
_LEAVING, _TAKING = tl.constexpr(6), tl.constexpr(3)


class Load(NamedTuple):
    """In key tiles."""

    steps: tl.tensor  # about how many all items walk over
    longest: tl.tensor  # of the short chunks' row tiles


@triton.jit
def _tile_length(request: Request, band: Band, TILING: tl.constexpr) -> tl.tensor:
    """The key tiles that its middle row tile walks over."""
    begin, end = key_range(request, band, request.tokens // 2, request.tokens // 2 + TILING.tokens // 2)
    return key_tiles(begin, end, TILING.keys)


@triton.jit
def _chunk_length(request: Request, band: Band, TILING: tl.constexpr) -> tl.tensor:
    """The same if the request is a short chunk of a long context, whose row tiles are all about as long; or else 1."""
    return tl.where(
        (request.tokens > 0) & (request.tokens <= request.keys // 2), _tile_length(request, band, TILING), 1
    )


@triton.jit
def _splits(request: Request, band: Band, cut: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    """By segments, a request with at least `cut` gets an item for each. A chunk's parts have up to `cut` key tiles."""
    TILING: tl.constexpr = SCHEDULE.tiling
    if TILING.segment:
        begin, end = key_range(request, band, request.tokens * 0, request.tokens)
        segments = key_tiles(begin, end, TILING.segment)
        splits = tl.where((request.tokens <= FEW_TOKENS) & (segments >= cut), segments + leading_parts(band), 1)
    elif SCHEDULE.chunk_slots:
        splits = tl.cdiv(_chunk_length(request, band, TILING), cut)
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
def measure_tiles(batch: Batch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> Load:
    TILING: tl.constexpr = SCHEDULE.tiling
    steps, longest = 0.0, 1
    for chunk in range(0, batch.size, CHUNK):
        requests = load_requests(batch, chunk + tl.arange(0, CHUNK), PACKED, SCHEDULE)
        steps += tl.sum(row_tiles(requests, band, TILING).to(tl.float32) * (_tile_length(requests, band, TILING) + GAP))
        longest = tl.maximum(longest, tl.max(_chunk_length(requests, band, TILING)))
    return Load(steps, longest)


@triton.jit
def choose_cut(
    batch: Batch, band: Band, load: Load, programs: tl.tensor, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> tl.tensor:
    """Try the longest chunk in 1 to 68 parts, and return the length of a part with which `programs` finish soonest.

    They take as long as their share of all steps, or as the rounds in which they get through the long items.
    """
    TILING: tl.constexpr = SCHEDULE.tiling
    best = load.longest
    if load.longest > 2 * (_LEAVING + _TAKING):
        trial = tl.arange(0, 16)
        max_splits = 1 + trial + trial * trial * trial // 64
        cut, slots, long_items = tl.cdiv(load.longest, max_splits), trial * 0.0, trial * 0.0
        for chunk in range(0, batch.size, CHUNK):
            requests = load_requests(batch, chunk + tl.arange(0, CHUNK), PACKED, SCHEDULE)
            length = _chunk_length(requests, band, TILING)[:, None]
            parts = tl.cdiv(length, cut[None, :])
            items = row_tiles(requests, band, TILING).to(tl.float32)[:, None] * parts
            slots += tl.sum(tl.where(parts > 1, items, 0.0), 0)
            long_items += tl.sum(tl.where(2 * length > cut[None, :], items, 0.0), 0)
        rounds = tl.ceil(long_items / programs) * tl.where(max_splits > 1, cut + _LEAVING, cut)
        time = tl.maximum((load.steps + slots * _LEAVING) / programs, rounds) + max_splits * _TAKING
        time = tl.where(slots <= SCHEDULE.chunk_slots, time, float("inf"))
        best = tl.max(tl.where(time == tl.min(time), cut, 0))
    return best


@triton.jit
def deal_tiles(
    batch: Batch, sub_batch: SubBatch, band: Band, cut: tl.tensor, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> tl.tensor:
    """Returns the number of items. Each has a program, except by segments, where a fixed grid takes them in turn."""
    TILING: tl.constexpr = SCHEDULE.tiling
    cut, total = _ration_slots(batch, band, PACKED, SCHEDULE) if TILING.segment else (cut, 0)
    items_dealt, slots_dealt = 0, 0
    for chunk in range(0, batch.size, CHUNK):
        others = load_requests(batch, chunk + tl.arange(0, CHUNK), PACKED, SCHEDULE)
        own = load_requests(batch, chunk + batch.place, PACKED, SCHEDULE)
        splits, own_splits = _splits(others, band, cut, SCHEDULE), _splits(own, band, cut, SCHEDULE)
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
            emit(sub_batch, first_item + ordinal, item, ordinal < count)
        items_dealt += tl.sum(items)
        slots_dealt += tl.sum(slots)
    return items_dealt
