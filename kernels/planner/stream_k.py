"""Dealing by stream-K: the key tiles of all row tiles form one line, which is cut into equal shares.

A row tile that straddles a cut is split, so every program reads as many bytes, however uneven the requests are. Where
programs go abreast, each place on the line stands for so many row tiles, of neighbouring heads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.planner.by_prefix import shared_keys
from weft_attn.kernels.planner.schedule import CHUNK, GAP, ITEMS, Batch, SubBatch, emit, load_requests, row_tiles
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Item, Request, first_head, key_range, key_tiles, slice_keys

_SHORTEST_LATE_SHARE = tl.constexpr(8)  # in key tiles: shorter ones are not worth a second wave
_SLACK = tl.constexpr(24)  # one program in so many may idle, since the others still fill the memory bus


class Line(NamedTuple):
    """In key tiles."""

    length: tl.tensor
    longest: tl.tensor  # of the row tiles on it


class _Stretch(NamedTuple):
    """A request's part of the line."""

    request: Request
    begin: tl.tensor  # the keys that it reads for itself
    end: tl.tensor
    tiles: tl.tensor
    pitch: tl.tensor  # the length that each row tile takes


@triton.jit
def _stretch(
    batch: Batch, sub_batch: SubBatch, number: tl.tensor, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> _Stretch:
    TILING: tl.constexpr = SCHEDULE.tiling
    request = load_requests(batch, number, PACKED, SCHEDULE)
    begin, end = key_range(request, band, request.tokens * 0, request.tokens)
    begin = tl.maximum(begin, shared_keys(batch, sub_batch, request))
    tiles = row_tiles(request, band, TILING) // SCHEDULE.head_swizzle
    return _Stretch(request, begin, end, tiles, key_tiles(begin, end, TILING.keys).to(tl.int64) + GAP)


@triton.jit
def _cut_request(
    sub_batch: SubBatch, own: _Stretch, origin: tl.tensor, tiles_before: tl.tensor, line: tl.tensor, share: tl.tensor,
    SCHEDULE: tl.constexpr,
) -> None:  # fmt: skip
    """Write the items of a request that starts at `origin` on the line.

    An item starts wherever a row tile or a share does. Share s's first item has index s. Any later one opens a row
    tile, and has the index of that tile after those of the shares. Items that go abreast are interleaved.
    """
    TILING: tl.constexpr = SCHEDULE.tiling
    ABREAST: tl.constexpr = SCHEDULE.head_swizzle
    SHARES: tl.constexpr = SCHEDULE.stream_programs // ABREAST
    first_cut = (origin + share - 1) // share
    cuts = (origin + own.tiles * own.pitch + share - 1) // share - first_cut
    for start in range(0, (own.tiles + cuts.to(tl.int32)) * ABREAST, ITEMS):
        n, side = (start + tl.arange(0, ITEMS)) // ABREAST, (start + tl.arange(0, ITEMS)) % ABREAST
        opens = n < own.tiles
        position = tl.where(opens, origin + n * own.pitch, (first_cut + n - own.tiles) * share)
        tile = ((position - origin) // own.pitch).to(tl.int32)
        tile_start = origin + tile * own.pitch
        tile_end = tile_start + own.pitch - GAP
        live = opens | ((n < own.tiles + cuts) & (position > tile_start) & (position < tile_end))

        holder = (position // share).to(tl.int32)
        share_end = (holder + 1) * share
        first_holder, last_holder = (tile_start // share).to(tl.int32), ((tile_end - 1) // share).to(tl.int32)
        stop = tl.minimum(tile_end, share_end) - tile_start
        begin, end = slice_keys(own.begin, own.end, position - tile_start, stop, TILING.keys)
        own_index, block = tiles_before + tile + SHARES, tile * ABREAST + side
        first_slot = 2 * (side * SHARES + first_holder)  # a share holds the start of at most one split tile
        item = Item(
            *own.request,
            token=block // TILING.head_blocks * TILING.tokens,
            head=first_head(block % TILING.head_blocks, TILING),
            begin=begin.to(tl.int32),
            end=end.to(tl.int32),
            parts=last_holder - first_holder + 1,
            first_slot=first_slot,
            slot=first_slot + holder - first_holder,
            successor=tl.where(tile_end + GAP < tl.minimum(share_end, line), (own_index + 1) * ABREAST + side, 0),
        )
        emit(sub_batch, tl.where(position - holder * share <= GAP, holder, own_index) * ABREAST + side, item, live)


@triton.jit
def measure_line(batch: Batch, sub_batch: SubBatch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> Line:
    length = tl.full([], 0, tl.int64)
    longest = length
    for chunk in range(0, batch.size, CHUNK):
        each = _stretch(batch, sub_batch, chunk + tl.arange(0, CHUNK), band, PACKED, SCHEDULE)
        length += tl.sum(each.tiles * each.pitch)
        longest = tl.maximum(longest, tl.max(tl.where(each.tiles > 0, each.pitch, 0)))
    return Line(length, longest)


@triton.jit
def deal_stream(
    batch: Batch,
    sub_batch: SubBatch,
    line: Line,
    crowded: tl.tensor,
    band: Band,
    PACKED: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> tl.tensor:
    """Returns the number of programs with a share.

    That is one wave of them, unless a prefill has `crowded` the chip. Then shares are short, and start as room appears.
    """
    ABREAST: tl.constexpr = SCHEDULE.head_swizzle
    share = tl.cdiv(line.length, SCHEDULE.wave // ABREAST)
    whole = tl.cdiv(share, tl.maximum(line.longest, 1)) * line.longest  # with it, requests of one length are not cut
    share = tl.where(whole <= share + share // _SLACK, whole, share)
    if crowded:
        short = tl.cdiv(line.length, SCHEDULE.stream_programs // ABREAST)
        share = tl.minimum(share, tl.maximum(short, _SHORTEST_LATE_SHARE))
    share = tl.maximum(tl.maximum(share, tl.cdiv(line.longest, SCHEDULE.max_splits)), GAP + 1)

    origin, dealt = share * 0, tl.full([], 0, tl.int32)
    for chunk in range(0, batch.size, CHUNK):
        each = _stretch(batch, sub_batch, chunk + tl.arange(0, CHUNK), band, PACKED, SCHEDULE)
        own = _stretch(batch, sub_batch, chunk + batch.place, band, PACKED, SCHEDULE)
        earlier = tl.where(each.request.number < own.request.number, each.tiles, 0)
        start, before = origin + tl.sum(earlier * each.pitch), dealt + tl.sum(earlier)
        _cut_request(sub_batch, own, start, before, line.length, share, SCHEDULE)
        origin += tl.sum(each.tiles * each.pitch)
        dealt += tl.sum(each.tiles)
    return tl.cdiv(tl.maximum(line.length - GAP, 0), share).to(tl.int32) * ABREAST
