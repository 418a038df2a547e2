"""How long a prefill's row tiles take, and so how the planner cuts them and how many SMs it gives them."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.planner.schedule import BLOCK, OVERHEAD, SHORT_KEYS, Batch, load_requests, row_tiles
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Request, key_range, key_tiles

# In the time of a key tile: what it costs a program to store a partial result and to merge one, and the merge to start.
_STORE_COST, _MERGE_COST, _MERGE_LATENCY = tl.constexpr(3), tl.constexpr(2), tl.constexpr(2)
_HALF_COST = tl.constexpr(0.75)  # and a key tile for half of the rows, unless it is an item's first
_EVEN = tl.constexpr(0.75)  # tiles that are so long, against the longest, end in waves
_TOLERANCE = tl.constexpr(1.03)  # of estimates. Within it the prefill gets more SMs, since it cannot take them later


class Load(NamedTuple):
    """Row tiles, and their lengths in key tiles."""

    tiles: tl.tensor
    length: tl.tensor  # of all, roughly, with their OVERHEAD
    middle: tl.tensor  # the longest of the requests' middle ones,
    shortest: tl.tensor  # the shortest of their first ones,
    longest: tl.tensor  # and the longest of their last


class Cut(NamedTuple):
    """How row tiles become items."""

    limit: tl.tensor  # the key tiles of a split
    halves: tl.tensor  # 1 if each is cut into an upper and a lower half instead
    whole: tl.tensor = 0  # or else so many stay whole,
    tail: tl.tensor = 0  # and these last ones
    tail_splits: tl.tensor = 0  # have so many splits


@triton.jit
def _seen_tiles(request: Request, band: Band, first: tl.tensor, last: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    begin, end = key_range(request, band, first, last)
    return tl.where(request.tokens > 0, key_tiles(begin, end, TILING.keys), 1)


@triton.jit
def tile_length(request: Request, band: Band, TILING: tl.constexpr) -> tl.tensor:
    """The key tiles that its middle row tile visits."""
    return _seen_tiles(request, band, request.tokens // 2, request.tokens // 2 + TILING.tokens // 2, TILING)


@triton.jit
def measure_tiles(batch: Batch, band: Band, HALVES: tl.constexpr, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> Load:
    """A half counts as shorter by the time that it saves."""
    TILING: tl.constexpr = SCHEDULE.tiling
    load = Load(0, 0.0, 1, 2.0**30, 1.0)
    for block in range(0, batch.size, BLOCK):
        each = load_requests(batch, block + tl.arange(0, BLOCK), PACKED, SCHEDULE)
        tiles, middle = row_tiles(each, band, TILING, HALVES), tile_length(each, band, TILING)
        cost = tl.where(tiles > row_tiles(each, band, TILING), _HALF_COST, 1.0)
        first = _seen_tiles(each, band, each.tokens * 0, each.tokens * 0 + TILING.tokens - 1, TILING)
        last = _seen_tiles(each, band, each.queries - TILING.tokens, each.queries, TILING)
        load = Load(
            load.tiles + tl.sum(tiles),
            load.length + tl.sum(tiles * (1 + (middle - 1) * cost + OVERHEAD)),
            tl.maximum(load.middle, tl.max(middle)),
            tl.minimum(load.shortest, tl.min(tl.where(tiles > 0, 1 + (first - 1) * cost, load.shortest))),
            tl.maximum(load.longest, tl.max(1 + (last - 1) * cost)),
        )
    return load


@triton.jit
def _in_waves(items: tl.tensor, time: tl.tensor, shortest: tl.tensor, sms: tl.tensor) -> tl.tensor:
    """When items end that take `time` in all. Short ones come last and fill a wave's gaps, as a prompt's first do."""
    return tl.minimum(time * tl.cdiv(items, sms) / tl.maximum(items, 1), time / sms + shortest)


@triton.jit
def _unsplit_time(load: Load, programs: tl.tensor) -> tl.tensor:
    return tl.maximum(_in_waves(load.tiles, load.length, load.shortest + OVERHEAD, programs), load.longest + OVERHEAD)


@triton.jit
def _choose_split_size(
    batch: Batch, band: Band, load: Load, programs: tl.tensor, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> tl.tensor:
    """Try the longest row tile in 1 to 68 splits, and return the length of split with which `programs` end soonest.

    They take as long as their share of all iterations, or as the waves in which they get through the long items.
    """
    TILING: tl.constexpr = SCHEDULE.tiling
    best = load.middle
    if load.middle > SHORT_KEYS // TILING.keys:
        trial = tl.arange(0, 16)
        max_splits = 1 + trial + trial * trial * trial // 64
        limit, slots, long_items, long_length = tl.cdiv(load.middle, max_splits), trial * 0.0, trial * 0.0, trial * 0.0
        for block in range(0, batch.size, BLOCK):
            requests = load_requests(batch, block + tl.arange(0, BLOCK), PACKED, SCHEDULE)
            length, tiles = (
                tile_length(requests, band, TILING)[:, None],
                row_tiles(requests, band, TILING).to(tl.float32)[:, None],
            )
            splits, is_long = tl.cdiv(length, limit[None, :]), 2 * length > limit[None, :]
            stored = tl.where(splits > 1, splits, 0)
            slots += tl.sum(tiles * stored, 0)
            long_items += tl.sum(tl.where(is_long, tiles * splits, 0.0), 0)
            long_length += tl.sum(tl.where(is_long, tiles * (length + stored * _STORE_COST), 0.0), 0)
        waves = tl.maximum(
            tl.ceil(long_items / programs) * long_length / long_items,
            tl.where(max_splits > 1, limit + _STORE_COST, limit),
        )
        time = tl.maximum((load.length + slots * _STORE_COST) / programs, waves)
        time += tl.where(max_splits > 1, slots * _MERGE_COST / programs + _MERGE_LATENCY, 0.0)
        time = tl.where(slots <= SCHEDULE.chunk_slots, time, float("inf"))
        best = tl.max(tl.where(time == tl.min(time), limit, 0))
    return best


@triton.jit
def _tail_splits(load: Load, programs: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Row tiles of about one length end on a partial wave, whose splits can fill the chip. 0 if that gains little."""
    splits = 2 + tl.arange(0, 8)
    slots = load.tiles % programs * splits
    time = tl.cdiv(slots, programs) * (load.longest / splits + OVERHEAD + _STORE_COST)
    time = tl.where(slots <= SCHEDULE.chunk_slots, time + slots * _MERGE_COST / programs + _MERGE_LATENCY, float("inf"))
    ends_on_a_tail = (load.tiles > programs) & (load.tiles % programs > 0) & (load.shortest >= load.longest * _EVEN)
    pays = load.shortest - tl.min(time) > load.length / programs * (_TOLERANCE - 1)
    return tl.where(ends_on_a_tail & pays, tl.argmin(time, 0) + 2, 0)


@triton.jit
def choose_cut(
    batch: Batch, band: Band, load: Load, programs: tl.tensor, PACKED: tl.constexpr, SCHEDULE: tl.constexpr
) -> Cut:
    """Halves need no merge, so they suit tiles that leave much of the chip idle, but are too short to split."""
    limit, halves = _choose_split_size(batch, band, load, programs, PACKED, SCHEDULE), tl.full([], False, tl.int1)
    if SCHEDULE.halves and (limit == load.middle) & (programs == SCHEDULE.wave) & (load.tiles < programs):
        halved = measure_tiles(batch, band, 1, PACKED, SCHEDULE)
        fits = halved.tiles <= min(SCHEDULE.wave + SCHEDULE.wave // 8, SCHEDULE.chunk_slots)  # in about one wave
        halves = fits & (_unsplit_time(halved, programs) + OVERHEAD / 2 < _unsplit_time(load, programs))
    tail_splits = 0
    if (load.middle > SHORT_KEYS // SCHEDULE.tiling.keys) & (programs >= SCHEDULE.wave - SCHEDULE.wave // 8):
        tail_splits = _tail_splits(load, programs, SCHEDULE)
    tail = tl.where(tail_splits > 0, load.tiles % programs, 0)
    return Cut(tl.where(tail > 0, load.middle, limit), halves.to(tl.int32), load.tiles - tail, tail, tail_splits)


@triton.jit
def fair_share(time: tl.tensor, decode_time: tl.tensor, CHIP: tl.constexpr) -> tl.tensor:
    """The SMs with which a prefill ends when the decode beside it does."""
    sms = tl.minimum((time * CHIP / tl.maximum(time + decode_time, 1.0)).to(tl.int32) + 1, CHIP)
    return tl.maximum(sms, tl.minimum(2 * sms, CHIP // 3))  # a full bus slows it, and the decode has SMs to spare


@triton.jit
def rough_sms(load: Load, decode_time: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Of a prefill beside a decode, as the decode's planner sees it before the tiles are cut."""
    sms = fair_share(load.length * SCHEDULE.tile_nanoseconds, decode_time, SCHEDULE.wave)
    return tl.where(load.middle > SHORT_KEYS // SCHEDULE.tiling.keys, sms, tl.minimum(sms, load.tiles))


@triton.jit
def whole_waves(
    items: tl.tensor, fair_sms: tl.tensor, time: tl.tensor, shortest: tl.tensor, decode_time: tl.tensor,
    CHIP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the counts of SMs on either side of the fair one, that with which both launches end sooner.

    The decode moves in when the prefill ends, but not the other way. Half of the SMs fill the memory bus.
    """
    waves = tl.maximum(items // fair_sms + tl.arange(0, 2), 1)
    sms = tl.minimum(tl.cdiv(items, waves), CHIP)
    prefill = _in_waves(items, time, shortest, tl.maximum(sms, 1))
    both = prefill + tl.maximum(decode_time - prefill * tl.minimum(CHIP - sms, CHIP // 2), 0.0) / (CHIP // 2)
    return tl.max(tl.where(both <= tl.min(both) * _TOLERANCE, sms, 0))


@triton.jit
def front_sms(batch: Batch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Of a two-ended queue. A decode has the rows of half a tile at most."""
    PREFILLS: tl.constexpr = SCHEDULE.prefills
    DECODES: tl.constexpr = SCHEDULE.decodes
    load = measure_tiles(batch, band, 0, PACKED, PREFILLS)
    decode_time = measure_tiles(batch, band, 0, PACKED, DECODES).length * _HALF_COST
    fair_sms = fair_share(load.length, decode_time, SCHEDULE.wave)
    return whole_waves(load.tiles, fair_sms, load.length, load.shortest + OVERHEAD, decode_time, SCHEDULE.wave)
