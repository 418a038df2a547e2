"""Stream-K: the mainloop iterations of all row tiles form one sequence, which is cut into equal shares.

A row tile that straddles a cut is split, so every program reads as many bytes, however uneven the requests are. Under
a head swizzle, each iteration stands for so many row tiles, of neighbouring heads, which read the same pages.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.planner.by_prefix import shared_keys
from weft_attn.kernels.planner.schedule import (
    BLOCK,
    ITEMS,
    MIN_LATE_SHARE,
    OVERHEAD,
    Batch,
    SubBatch,
    emit,
    load_requests,
    row_tiles,
)
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Item, Request, first_head, key_range, key_tiles, slice_keys


class Iterations(NamedTuple):
    """One for each key tile, and OVERHEAD more for each row tile."""

    length: tl.tensor
    longest: tl.tensor  # of any row tile
    tiles: tl.tensor  # of rows


class _Extent(NamedTuple):
    """A request's iterations."""

    request: Request
    begin: tl.tensor  # the keys that it reads for itself
    end: tl.tensor
    tiles: tl.tensor
    pitch: tl.tensor  # the iterations of each row tile


@triton.jit
def _extent(
    batch: Batch, sub_batch: SubBatch, number: tl.tensor, band: Band, min_pitch: tl.tensor, PACKED: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> _Extent:  # fmt: skip
    TILING: tl.constexpr = SCHEDULE.tiling
    request = load_requests(batch, number, PACKED, SCHEDULE)
    begin, end = key_range(request, band, request.tokens * 0, request.tokens)
    begin = tl.maximum(begin, shared_keys(batch, sub_batch.findings, request))
    tiles = row_tiles(request, band, TILING) // SCHEDULE.head_swizzle
    pitch = key_tiles(begin, end, TILING.keys).to(tl.int64) + OVERHEAD
    return _Extent(request, begin, end, tiles, tl.maximum(pitch, min_pitch))


@triton.jit
def _cut_request(
    sub_batch: SubBatch, own: _Extent, origin: tl.tensor, tiles_before: tl.tensor, total: tl.tensor,
    share_size: tl.tensor, SCHEDULE: tl.constexpr,
) -> None:  # fmt: skip
    """Write the items of a request that starts at iteration `origin`.

    An item starts wherever a row tile or a share does. Share s's first item has index s. Any later one opens a row
    tile, and has the index of that tile after those of the shares. The items of a head swizzle are interleaved.
    """
    TILING: tl.constexpr = SCHEDULE.tiling
    SWIZZLE: tl.constexpr = SCHEDULE.head_swizzle
    SHARES: tl.constexpr = SCHEDULE.stream_programs // SWIZZLE
    first_cut = (origin + share_size - 1) // share_size
    cuts = (origin + own.tiles * own.pitch + share_size - 1) // share_size - first_cut
    for start in range(0, (own.tiles + cuts.to(tl.int32)) * SWIZZLE, ITEMS):
        n, head = (start + tl.arange(0, ITEMS)) // SWIZZLE, (start + tl.arange(0, ITEMS)) % SWIZZLE
        opens = n < own.tiles
        position = tl.where(opens, origin + n * own.pitch, (first_cut + n - own.tiles) * share_size)
        tile = ((position - origin) // own.pitch).to(tl.int32)
        tile_start = origin + tile * own.pitch
        tile_end = tile_start + own.pitch - OVERHEAD
        live = opens | ((n < own.tiles + cuts) & (position > tile_start) & (position < tile_end))

        share = (position // share_size).to(tl.int32)
        share_end = (share + 1) * share_size
        first_share, last_share = (tile_start // share_size).to(tl.int32), ((tile_end - 1) // share_size).to(tl.int32)
        stop = tl.minimum(tile_end, share_end) - tile_start
        begin, end = slice_keys(own.begin, own.end, position - tile_start, stop, TILING.keys)
        own_index, row_tile = tiles_before + tile + SHARES, tile * SWIZZLE + head
        first_slot = 2 * (head * SHARES + first_share)  # a share holds the start of at most one split tile
        item = Item(
            *own.request,
            token=row_tile // TILING.head_blocks * TILING.tokens,
            head=first_head(row_tile % TILING.head_blocks, TILING),
            begin=begin.to(tl.int32),
            end=end.to(tl.int32),
            splits=last_share - first_share + 1,
            first_slot=first_slot,
            slot=first_slot + share - first_share,
            successor=tl.where(tile_end + OVERHEAD < tl.minimum(share_end, total), (own_index + 1) * SWIZZLE + head, 0),
        )
        index = tl.where(position - share * share_size <= OVERHEAD, share, own_index)
        emit(sub_batch, index * SWIZZLE + head, item, live)


@triton.jit
def count_iterations(
    batch: Batch, sub_batch: SubBatch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> Iterations:
    length = tl.full([], 0, tl.int64)
    longest, tiles = length, 0
    for block in range(0, batch.size, BLOCK):
        each = _extent(batch, sub_batch, block + tl.arange(0, BLOCK), band, 0, PACKED, SCHEDULE)
        tiles += tl.sum(each.tiles)
        length += tl.sum(each.tiles * each.pitch)
        longest = tl.maximum(longest, tl.max(tl.where(each.tiles > 0, each.pitch, 0)))
    return Iterations(length, longest, tiles)


@triton.jit
def schedule_stream_k(
    batch: Batch, sub_batch: SubBatch, iterations: Iterations, free: tl.tensor, band: Band,
    PACKED: tl.constexpr, SCHEDULE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the number of programs with a share.

    That is one wave of them, unless they run beside a prefill. Then shares are short, and start as SMs come free.
    But if a few would be left over by the `free` programs, which start at once, those take a little more each.
    """
    SWIZZLE: tl.constexpr = SCHEDULE.head_swizzle
    share_size = tl.cdiv(iterations.length, SCHEDULE.wave // SWIZZLE)
    if free < SCHEDULE.wave:
        short = tl.cdiv(iterations.length, SCHEDULE.stream_programs // SWIZZLE)
        share_size = tl.minimum(share_size, tl.maximum(short, MIN_LATE_SHARE))
        one_wave = tl.cdiv(iterations.length, tl.maximum(free // SWIZZLE, 1))
        share_size = tl.where(one_wave <= share_size + tl.cdiv(share_size, 4), one_wave, share_size)
    share_size = tl.maximum(tl.maximum(share_size, tl.cdiv(iterations.longest, SCHEDULE.max_splits)), OVERHEAD + 1)
    # If every row tile is given as many iterations as the longest, none is split. That may cost less than splits.
    whole = tl.cdiv(iterations.tiles, SCHEDULE.wave // SWIZZLE) * iterations.longest
    split_cost = tl.minimum(share_size // 2 + 2, SCHEDULE.split_cost)  # short shares leave few partial results
    stays_whole = (whole > 0) & (whole <= share_size + share_size // SCHEDULE.slack + split_cost)
    share_size, min_pitch = tl.where(stays_whole, whole, share_size), tl.where(stays_whole, iterations.longest, 0)
    length = tl.where(stays_whole, iterations.tiles * iterations.longest, iterations.length)

    origin, scheduled = share_size * 0, tl.full([], 0, tl.int32)
    for block in range(0, batch.size, BLOCK):
        each = _extent(batch, sub_batch, block + tl.arange(0, BLOCK), band, min_pitch, PACKED, SCHEDULE)
        own = _extent(batch, sub_batch, block + batch.offset, band, min_pitch, PACKED, SCHEDULE)
        earlier = tl.where(each.request.number < own.request.number, each.tiles, 0)
        start, before = origin + tl.sum(earlier * each.pitch), scheduled + tl.sum(earlier)
        _cut_request(sub_batch, own, start, before, length, share_size, SCHEDULE)
        origin += tl.sum(each.tiles * each.pitch)
        scheduled += tl.sum(each.tiles)
    return tl.cdiv(tl.maximum(length - OVERHEAD, 0), share_size).to(tl.int32) * SWIZZLE
