"""Decides whether a prefill's keys are dequantised to scratch, and gives each request its place there."""

import triton
import triton.language as tl

from weft_attn.kernels.planner.schedule import BLOCK, ITEMS, Batch, load_requests
from weft_attn.kernels.steps.cost import Counts
from weft_attn.kernels.steps.scratch import SCRATCH_KEYS, KeyTile, Scratch
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Request, key_range, key_tiles, store_records


@triton.jit
def _first_seen(request: Request, band: Band) -> tl.tensor:
    """All keys from here on are kept, since a tile's padding may load some that no query sees."""
    return key_range(request, band, request.tokens * 0, request.tokens)[0]


@triton.jit
def _tiles(request: Request, band: Band) -> tl.tensor:
    return tl.where(request.tokens > 0, key_tiles(_first_seen(request, band), request.keys, SCRATCH_KEYS), 0)


@triton.jit
def _tiles_before(batch: Batch, number: tl.tensor, band: Band, SCHEDULE: tl.constexpr) -> tl.tensor:
    tiles = tl.full([], 0, tl.int64)
    for block in range(0, tl.minimum(number, batch.size), BLOCK):
        requests = load_requests(batch, block + tl.arange(0, BLOCK), False, SCHEDULE)
        tiles += tl.sum(tl.where(requests.number < number, _tiles(requests, band), 0))
    return tiles


@triton.jit
def count_scratch(batch: Batch, counts: Counts, band: Band, SCHEDULE: tl.constexpr) -> tl.tensor:
    """The tiles to fill. None if they do not fit, or would not pay."""
    tiles = _tiles_before(batch, batch.size, band, SCHEDULE)
    pays = counts.pairs * SCHEDULE.tiling.group >= (counts.keys - counts.tokens) * SCHEDULE.scratch_readers
    return tl.where(pays & (tiles <= SCHEDULE.scratch_tiles), tiles, 0).to(tl.int32)


@triton.jit
def place_in_scratch(batch: Batch, scratch: Scratch, own: Request, band: Band, SCHEDULE: tl.constexpr) -> Request:
    """Write a request's tiles, and return it with its `first_key` there."""
    first, tiles = _tiles_before(batch, own.number, band, SCHEDULE).to(tl.int32), _tiles(own, band)
    begin = _first_seen(own, band)
    for start in range(0, tiles, ITEMS):
        index = start + tl.arange(0, ITEMS)
        tile = KeyTile(own.number, (begin // SCRATCH_KEYS + index) * SCRATCH_KEYS, begin, own.keys)
        store_records(scratch.tiles, first + index, tile, index < tiles)
    return Request(
        own.number, own.first_row, own.tokens, own.queries, (first - begin // SCRATCH_KEYS) * SCRATCH_KEYS, own.keys
    )
