"""How a launch's work is scheduled over its programs. `chooser.select` then says which requests it takes."""

import math
from dataclasses import replace

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill, invariant, portable
from weft_attn._heuristics.constraints import Constraints
from weft_attn.kernels.hopper.prefill.geometry import MAX_KEYS
from weft_attn.kernels.planner.schedule import SHORT_KEYS, Capacity, Schedule
from weft_attn.kernels.steps.scratch import SCRATCH_DTYPE, SCRATCH_KEYS
from weft_attn.kernels.tiles.config import LaunchConfig

Scheduled = tuple[LaunchConfig, Schedule]

_MIN_SAVED_BYTES = 128 << 10  # for each SM: reading them takes as long as sharing does
# Shared prefixes get a launch of their own only where a KV head may have so many rows, and all so many pairs of a row
# and a key. The portable kernel scores fewer in about the time that a launch adds.
_TALL_ROWS, _TALL_PAIRS = 256, 8 << 20
_UNPLANNED_TALL_PAIRS = 64 << 20  # a call that plans for itself is often bound by the host, where that launch is slow
_MANY_SPLITS = 4
_MANY_COLUMNS = 8192  # of all of a row's splits: one round over so many takes longer than a launch
_SPLIT_BYTES = 96 << 10  # a program reads so many in the time that storing and merging splits takes
_WHOLE_KEYS_A_TILE = 8  # each row tile, up to three for four SMs, lets a decode have so many more keys and stay whole
_BUS_BOUND_BYTES = 32 << 10  # of a key tile: with low row tiles, fewer SMs than all then fill the memory bus
_TINY_BYTES = 256 << 10  # of one head's keys and values
_VERY_SHORT_BYTES = 64 << 10  # of those too
_SMALL_BATCH_BYTES = 512 << 20  # of all keys and values
_FEW_KEYS, _FEW_KEYS_OF_ONE_TILE = (
    896,
    2560,
)  # an SM, for tiles of 64 rows. A request's only tile waits for memory anyway
_MAX_HEAD_SWIZZLE = 8  # heads that lie side by side in memory are read at one time
_WAVES_OF_CHUNK_SPLITS, _CHUNK_SCRATCH = 8, 40 << 20
_KEY_SCRATCH, _WINDOW_SCRATCH = 512 << 20, 128 << 20  # 128k keys of 8 heads of 128, and 32k
_SCRATCH_READERS, _WIDE_SCRATCH_READERS = 1024, 384  # fewer rows dequantise a key sooner than scratch is filled

# What one SM of an H100 does in a nanosecond, while the memory bus has room.
_DECODE_BYTES, _DECODE_BYTES_IN_SMALL_PAGES = 45, 35
_PREFILL_FLOPS = 5300
_NIBBLE_DECODE_BYTES, _NIBBLE_PREFILL_FLOPS = 17, 4000
_WAVES_BESIDE_A_PREFILL = 4


def by_tile(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    schedule = Schedule(config.tiling, 1, MAX_LENGTH, constraints.num_splits or 1)
    if config.tiling.segment:
        slots = portable.SEGMENT_SCRATCH // portable.slot_bytes(config, shape)
        schedule = replace(schedule, segment_programs=4 * portable.decode_wave(config, chip), segment_slots=slots)
    return config, schedule


def sharing_segments(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    """A shared tile has a prefill's rows, which are known to give a decode's bits."""
    config, schedule = by_tile(config, shape, chip, constraints)
    rows = invariant.tall(shape, chip).rows * (constraints.shares and not constraints.forced)
    return sharing(config, replace(schedule, wave=portable.decode_wave(config, chip)), shape, chip, rows)


def persistent_segments(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    if (constraints.max_query_length or MAX_LENGTH) <= portable.DECODE_QUERIES:
        config, schedule = sharing_segments(config, shape, chip, constraints)
    else:
        config, schedule = by_tile(config, shape, chip, constraints)
        schedule = replace(schedule, wave=chip.processors, two_ended=True)
    return config, replace(schedule, own_slots=chip.processors)


def _stays_whole(shape: Shape, chip: Chip, constraints: Constraints) -> bool:
    """Short requests in 8 bits may have so few bytes that a split, or the start of a further item, takes as long."""
    is_decode = (constraints.max_query_length or MAX_LENGTH) <= portable.DECODE_QUERIES
    is_narrow = max(shape.head_dim, shape.value_dim) <= 64
    is_little = constraints.very_short or (constraints.short and is_narrow)
    return is_decode and is_little and shape.bits == 8 and chip.capability == 90


def stream_k(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    """Unless the splits are given, or fixed by batch invariance, or the requests stay whole."""
    if config.tiling.segment:
        return sharing_segments(config, shape, chip, constraints)
    if constraints.num_splits is not None or _stays_whole(shape, chip, constraints):
        return by_tile(config, shape, chip, constraints)
    wave = portable.decode_wave(config, chip)
    swizzle = math.gcd(config.tiling.head_blocks, _MAX_HEAD_SWIZZLE, wave)
    cost = portable.clamp(_SPLIT_BYTES // (config.tiling.keys * shape.key_bytes()), 1, 3)
    schedule = Schedule(
        config.tiling, 1, MAX_LENGTH, wave=wave, stream_programs=wave, head_swizzle=swizzle, split_cost=cost
    )
    config = replace(config, merge_tokens=_merge_tokens(config, shape, wave, constraints))
    return sharing(config, schedule, shape, chip, portable.shared_rows(config, shape, chip) * constraints.shares)


def persistent_stream_k(config: LaunchConfig, wave: int, split_cost: int, slack: int = Schedule.slack) -> Schedule:
    """The blocks of a group's heads take one share if they can, so that its keys come from DRAM once."""
    tiling = config.tiling
    swizzle = math.gcd(tiling.head_blocks, math.lcm(_MAX_HEAD_SWIZZLE, tiling.blocks_per_group), wave)
    return Schedule(
        tiling, 1, MAX_LENGTH, wave=wave, stream_programs=wave, head_swizzle=swizzle, split_cost=split_cost, slack=slack
    )


def persistent_drafts(config: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints) -> Scheduled:
    """Short requests stay whole, which needs no merge. Prefixes are shared if a tile holds two requests' rows."""
    if constraints.short:
        return by_tile(config, shape, chip, constraints)
    tiling = config.tiling if constraints.windowed else hopper_prefill.for_long_requests(config.tiling, shape)
    config = replace(config, tiling=tiling, merge_tokens=MAX_LENGTH)
    if tiling.keys > MAX_KEYS:
        schedule = persistent_stream_k(config, chip.processors, split_cost=1)
    elif tiling.rows <= 64 and tiling.keys * shape.key_bytes() >= _BUS_BOUND_BYTES:
        schedule = persistent_stream_k(config, chip.processors, split_cost=3, slack=6)
    else:
        schedule = persistent_stream_k(config, chip.processors, split_cost=2)
    shares = constraints.shares and 2 * (constraints.max_query_length or MAX_LENGTH) <= tiling.tokens
    return sharing(config, schedule, shape, chip, tiling.rows * shares)


def _merge_tokens(config: LaunchConfig, shape: Shape, wave: int, constraints: Constraints) -> int:
    """The last split combines four rows at a time, and a launch of its own costs about as much as two such rounds."""
    tiling, queries = config.tiling, constraints.max_query_length or MAX_LENGTH
    one_round = queries * tiling.heads <= 4
    if constraints.tiny or not config.dependent_launch:
        return 0
    if queries > portable.DECODE_QUERIES:  # the tokens say nothing of the decodes, which may be few and long
        return MAX_LENGTH * (tiling.heads > 4 and not constraints.short)
    if one_round and config.warps >= 4:
        tokens = queries * wave * shape.value_columns // (_MANY_COLUMNS * tiling.head_blocks)
        return 1 << tokens.bit_length() >> 1
    if tiling.rows > 16:
        return MAX_LENGTH
    splits = _MANY_SPLITS * (4 if one_round else 1)  # two warps are slow only with very many
    return 1 << (queries * wave // (splits * tiling.head_blocks) or 1).bit_length() - 1


def sharing(config: LaunchConfig, schedule: Schedule, shape: Shape, chip: Chip, rows: int) -> Scheduled:
    """Read shared prefixes in tiles of so many rows, if two requests' heads fit in one."""
    if rows < 2 * shape.group:
        return config, schedule
    config = replace(config, shared_rows=rows)
    return config, replace(schedule, shared=config.shared.tiling, min_saved_keys=min_saved_keys(shape, chip))


def _has_many_rows(shape: Shape, capacity: Capacity, unplanned: bool) -> bool:
    pairs = _UNPLANNED_TALL_PAIRS if unplanned else _TALL_PAIRS
    return capacity.tokens * shape.group >= _TALL_ROWS and capacity.tokens * shape.heads * capacity.keys >= pairs


def _is_short(shape: Shape, chip: Chip, capacity: Capacity) -> bool:
    """Whether splits would gain a decode nothing. With many tiles the memory bus sets its time, not the longest."""
    tiles = min(capacity.requests * shape.kv_heads, chip.processors * 3 // 4)
    return capacity.keys <= SHORT_KEYS.value + _WHOLE_KEYS_A_TILE * tiles


def _is_tiny(shape: Shape, chip: Chip, capacity: Capacity) -> bool:
    """Whether the lowest row tiles can all run at once, over so few keys that it does not matter how many read them."""
    rows = portable.decode_rows(shape, chip, 1)
    tiles = capacity.tokens * shape.heads // rows + capacity.requests * shape.kv_heads
    return tiles <= 2 * chip.processors and capacity.keys * shape.key_bytes() <= _TINY_BYTES


def _has_few_decodes(shape: Shape, chip: Chip, capacity: Capacity) -> bool:
    """Whether a batch's decodes, if it has any, would gain less by a launch of their own than that launch takes."""
    keys = capacity.keys * (capacity.requests if shape.page_size else 1)
    is_small = keys * shape.kv_heads * shape.key_bytes() <= _SMALL_BATCH_BYTES and shape.bits > 4
    is_mostly_prefill = capacity.tokens > portable.DECODE_QUERIES * capacity.requests
    return is_small and is_mostly_prefill and capacity.requests * shape.kv_heads <= 2 * chip.processors


def _has_few_pairs(shape: Shape, chip: Chip, capacity: Capacity) -> bool:
    tiles = -(-capacity.tokens * shape.heads // (64 * max(capacity.requests, 1)))
    keys = _FEW_KEYS if tiles > 1 else _FEW_KEYS_OF_ONE_TILE
    return shape.is_latent and capacity.requests * tiles * capacity.keys <= keys * chip.processors


def for_capacity(
    constraints: Constraints, shape: Shape, chip: Chip, capacity: Capacity, unplanned: bool
) -> Constraints:
    return constraints._replace(
        many_rows=_has_many_rows(shape, capacity, unplanned),
        few_decodes=_has_few_decodes(shape, chip, capacity),
        short=_is_short(shape, chip, capacity),
        very_short=capacity.keys * shape.key_bytes() <= _VERY_SHORT_BYTES,
        few_pairs=_has_few_pairs(shape, chip, capacity),
        tiny=_is_tiny(shape, chip, capacity),
    )


def with_tall(schedule: Schedule, config: LaunchConfig, chip: Chip) -> Schedule:
    tokens = 0 if config.tiling.segment else -(-_TALL_ROWS // config.tiling.group)
    return replace(schedule, tall=config.tiling, tall_wave=chip.processors, tall_tokens=tokens)


def min_saved_keys(shape: Shape, chip: Chip) -> int:
    """The reads that sharing has to save, to be worth its latency."""
    return _MIN_SAVED_BYTES * chip.processors // (shape.kv_heads * shape.key_bytes(shape.is_latent))


def splitting_chunks(tiles: Schedule, config: LaunchConfig, shape: Shape, chip: Chip, halves: bool) -> Schedule:
    """Let the planner split the keys of long row tiles, and with `halves` the rows of short ones."""
    slots = min(_WAVES_OF_CHUNK_SPLITS * chip.processors, _CHUNK_SCRATCH // portable.slot_bytes(config, shape))
    return replace(tiles, wave=tiles.wave or chip.processors, chunk_slots=slots, halves=halves)


def with_scratch(tiles: Schedule, shape: Shape, constraints: Constraints) -> Schedule:
    """Let the planner have a prefill's keys dequantised first."""
    tile_bytes = SCRATCH_KEYS.value * shape.kv_heads * (shape.head_dim + shape.value_dim) * SCRATCH_DTYPE.itemsize
    room = _WINDOW_SCRATCH if constraints.windowed else _KEY_SCRATCH
    readers = _SCRATCH_READERS if shape.value_dim <= 128 else _WIDE_SCRATCH_READERS
    return replace(tiles, scratch_tiles=room // tile_bytes, scratch_readers=readers)


def side_by_side(stream: Schedule, tiles: Schedule, shape: Shape) -> tuple[Schedule, Schedule]:
    """Say how long a key tile takes the decode and the prefill, so that the planner can divide the SMs between them."""
    rate = _DECODE_BYTES_IN_SMALL_PAGES if (shape.page_size or 0) % stream.tiling.keys else _DECODE_BYTES
    rate, flops = (_NIBBLE_DECODE_BYTES, _NIBBLE_PREFILL_FLOPS) if shape.bits == 4 else (rate, _PREFILL_FLOPS)
    reading = stream.tiling.keys * shape.key_bytes() // rate + 1
    multiplying = tiles.tiling.keys * (shape.head_dim + shape.value_dim) * 2 * tiles.tiling.rows // flops + 1
    stream = replace(stream, tile_nanoseconds=reading, stream_programs=_WAVES_BESIDE_A_PREFILL * stream.wave)
    return stream, replace(tiles, tile_nanoseconds=multiplying)
