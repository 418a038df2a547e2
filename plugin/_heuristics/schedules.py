"""Chooses the sub-batches of a planned batch: which launch takes which requests, and how its work is dealt."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_mla, portable
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn.kernels.planner.schedule import Schedule
from weft_attn.kernels.tiles.config import LaunchConfig

_DECODE_QUERIES_IN_A_MIX = 8  # beside longer ones, the decode kernel takes requests of up to this many
_MIN_SAVED_BYTES = 128 << 10  # for each processor: reading them takes as long as sharing does

# What one processor of an H100 does in a nanosecond, while the memory bus has room.
_DECODE_BYTES = 45
_PREFILL_FLOPS = 5000
_WAVES_BESIDE_A_PREFILL = 4

_WAVES_OF_CHUNK_PARTS, _CHUNK_SCRATCH = 4, 40 << 20
_MAX_HEAD_SWIZZLE = 8  # heads that lie side by side in memory are read at one time


class SubBatchConfig(NamedTuple):
    schedule: Schedule
    launch: LaunchConfig
    decode: bool


def min_saved_keys(shape: Shape, chip: Chip) -> int:
    """The keys that sharing has to spare, to be worth its latency."""
    width = shape.head_dim + (0 if hopper_mla.is_latent(shape) else shape.value_dim)
    return _MIN_SAVED_BYTES * chip.processors // (shape.kv_heads * width * shape.kv_dtype.itemsize)


def _sharing(sub_batch: SubBatchConfig, shape: Shape, chip: Chip, rows: int) -> SubBatchConfig:
    """Read shared prefixes in tiles of so many rows, if two requests' heads fit in one."""
    if rows < 2 * shape.group:
        return sub_batch
    least, launch = min_saved_keys(shape, chip), replace(sub_batch.launch, shared_rows=rows)
    return SubBatchConfig(replace(sub_batch.schedule, shared=launch.shared.tiling, min_saved_keys=least), launch, True)


def _sub_batch(
    launch: LaunchConfig, shape: Shape, chip: Chip, constraints: Constraints, fewest: int, most: int, decode: bool
) -> SubBatchConfig:
    schedule, wave = Schedule(launch.tiling, fewest, most, constraints.num_splits or 1), portable.decode_wave(chip)
    if launch.tiling.segment:
        slots = portable.SEGMENT_SCRATCH // portable.slot_bytes(launch, shape)
        return SubBatchConfig(replace(schedule, segment_programs=4 * wave, segment_slots=slots), launch, decode)
    if not decode or constraints.num_splits is not None:
        return SubBatchConfig(schedule, launch, decode)
    head_swizzle = math.gcd(launch.tiling.head_blocks, _MAX_HEAD_SWIZZLE, wave)
    sub_batch = SubBatchConfig(
        replace(schedule, wave=wave, stream_programs=wave, head_swizzle=head_swizzle), launch, decode
    )
    return (
        _sharing(sub_batch, shape, chip, portable.shared_rows(launch, shape, chip)) if constraints.shares else sub_batch
    )


def _latent_sub_batch(shape: Shape, chip: Chip, constraints: Constraints, queries: int, most: int) -> SubBatchConfig:
    """A program fills its processor. Two that run abreast fetch their keys from DRAM once."""
    launch = hopper_mla.config(shape, queries)
    head_swizzle = math.gcd(launch.tiling.head_blocks, 2)
    wave = chip.processors // head_swizzle * head_swizzle
    schedule = Schedule(
        launch.tiling, 1, most, wave=wave, stream_programs=wave, head_swizzle=head_swizzle, max_splits=wave
    )
    sub_batch = SubBatchConfig(schedule, launch, True)
    return _sharing(sub_batch, shape, chip, hopper_mla.ROWS) if constraints.shares else sub_batch


def _side_by_side(
    decode: SubBatchConfig, prefill: SubBatchConfig, shape: Shape
) -> tuple[SubBatchConfig, SubBatchConfig]:
    """Say how long each sub-batch's tiles take, so that the planner can divide the chip between them."""
    width, stream, tiles = shape.head_dim + shape.value_dim, decode.schedule, prefill.schedule
    reading = stream.tiling.keys * width * shape.kv_dtype.itemsize // _DECODE_BYTES + 1
    multiplying = tiles.tiling.keys * width * 2 * tiles.tiling.rows // _PREFILL_FLOPS + 1
    stream = replace(stream, tile_nanoseconds=reading, stream_programs=_WAVES_BESIDE_A_PREFILL * stream.wave)
    return decode._replace(schedule=stream), prefill._replace(schedule=replace(tiles, tile_nanoseconds=multiplying))


@functools.lru_cache(maxsize=256)
def sub_batch_configs(
    shape: Shape, chip: Chip, constraints: Constraints, hopper: bool, latent: bool
) -> tuple[SubBatchConfig, ...]:
    """The launches of a planned batch: one for all requests, or one for decodes and then one for prefills."""
    longest = min(constraints.max_query_length or MAX_LENGTH, DECODE_QUERIES + 1)
    if latent and (constraints.max_query_length or MAX_LENGTH) <= hopper_mla.MAX_QUERIES:
        return (_latent_sub_batch(shape, chip, constraints, longest, MAX_LENGTH),)
    launch = constraints.forced or portable.choose_launch(shape, chip, longest, constraints.batch_invariant, hopper)
    if longest <= DECODE_QUERIES or constraints.batch_invariant or constraints.forced:
        decodes = longest <= DECODE_QUERIES or not (launch.peels_masked_tiles or constraints.batch_invariant)
        return (_sub_batch(launch, shape, chip, constraints, 1, MAX_LENGTH, decodes),)

    if latent:
        decode = _latent_sub_batch(shape, chip, constraints, longest, hopper_mla.MAX_QUERIES)
    else:
        single = portable.choose_launch(shape, chip, 1, False, False)
        if hopper:  # a part of the chip has to fill the memory bus
            single = portable.look_ahead(single, shape, chip)
        decode = _sub_batch(
            single, shape, chip, constraints, 1, max(single.tiling.tokens, _DECODE_QUERIES_IN_A_MIX), True
        )
    tiles = Schedule(launch.tiling, decode.schedule.max_tokens + 1, MAX_LENGTH, constraints.num_splits or 1)
    if constraints.num_splits is not None:
        return decode, SubBatchConfig(tiles, launch, False)
    slots = min(_WAVES_OF_CHUNK_PARTS * chip.processors, _CHUNK_SCRATCH // portable.slot_bytes(launch, shape))
    prefill = SubBatchConfig(replace(tiles, wave=chip.processors, chunk_slots=slots), launch, False)
    return _side_by_side(decode, prefill, shape) if hopper else (decode, prefill)
