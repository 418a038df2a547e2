"""Chooses the lanes of a planned batch: which launch takes which requests, and how its work is dealt."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_mla, portable
from weft_attn._heuristics.constraints import Demands
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn.kernels.planner.schedule import Schedule
from weft_attn.kernels.tiles.config import LaunchConfig

_DECODE_QUERIES_IN_A_MIX = 8  # beside longer ones, the decode kernel takes requests of up to this many
_LEAST_SPARED_BYTES = 128 << 10  # for each processor: reading them takes as long as sharing does

# What one processor of an H100 does in a nanosecond, while the memory bus has room.
_DECODE_BYTES = 45
_PREFILL_FLOPS = 5000
_WAVES_BESIDE_A_PREFILL = 4

_WAVES_OF_CHUNK_PARTS, _CHUNK_SCRATCH = 4, 40 << 20
_MOST_ABREAST = 8  # heads that lie side by side in memory are read at one time


class LaneConfig(NamedTuple):
    schedule: Schedule
    launch: LaunchConfig
    decode: bool


def least_spared(shape: Shape, chip: Chip) -> int:
    """The keys that sharing has to spare, to be worth its latency."""
    width = shape.head_dim + (0 if hopper_mla.is_latent(shape) else shape.value_dim)
    return _LEAST_SPARED_BYTES * chip.processors // (shape.kv_heads * width * shape.kv_dtype.itemsize)


def _sharing(lane: LaneConfig, shape: Shape, chip: Chip, rows: int) -> LaneConfig:
    """Read shared prefixes in tiles of so many rows, if two requests' heads fit in one."""
    if rows < 2 * shape.group:
        return lane
    least, launch = least_spared(shape, chip), replace(lane.launch, shared_rows=rows)
    return LaneConfig(replace(lane.schedule, shared=launch.shared.tiling, least_spared=least), launch, True)


def _lane(
    launch: LaunchConfig, shape: Shape, chip: Chip, demands: Demands, fewest: int, most: int, decode: bool
) -> LaneConfig:
    schedule, wave = Schedule(launch.tiling, fewest, most, demands.num_splits or 1), portable.decode_wave(chip)
    if launch.tiling.segment:
        slots = portable.SEGMENT_SCRATCH // portable.slot_bytes(launch, shape)
        return LaneConfig(replace(schedule, segment_programs=4 * wave, segment_slots=slots), launch, decode)
    if not decode or demands.num_splits is not None:
        return LaneConfig(schedule, launch, decode)
    abreast = math.gcd(launch.tiling.head_blocks, _MOST_ABREAST, wave)
    lane = LaneConfig(replace(schedule, wave=wave, stream_programs=wave, abreast=abreast), launch, decode)
    return _sharing(lane, shape, chip, portable.shared_rows(launch, shape, chip)) if demands.shares else lane


def _latent_lane(shape: Shape, chip: Chip, demands: Demands, queries: int, most: int) -> LaneConfig:
    """A program fills its processor. Two that run abreast fetch their keys from DRAM once."""
    launch = hopper_mla.config(shape, queries)
    abreast = math.gcd(launch.tiling.head_blocks, 2)
    wave = chip.processors // abreast * abreast
    schedule = Schedule(launch.tiling, 1, most, wave=wave, stream_programs=wave, abreast=abreast, most_parts=wave)
    lane = LaneConfig(schedule, launch, True)
    return _sharing(lane, shape, chip, hopper_mla.ROWS) if demands.shares else lane


def _side_by_side(decode: LaneConfig, prefill: LaneConfig, shape: Shape) -> tuple[LaneConfig, LaneConfig]:
    """Say how long each lane's tiles take, so that the planner can divide the chip between them."""
    width, stream, tiles = shape.head_dim + shape.value_dim, decode.schedule, prefill.schedule
    reading = stream.tiling.keys * width * shape.kv_dtype.itemsize // _DECODE_BYTES + 1
    multiplying = tiles.tiling.keys * width * 2 * tiles.tiling.rows // _PREFILL_FLOPS + 1
    stream = replace(stream, tile_nanoseconds=reading, stream_programs=_WAVES_BESIDE_A_PREFILL * stream.wave)
    return decode._replace(schedule=stream), prefill._replace(schedule=replace(tiles, tile_nanoseconds=multiplying))


@functools.lru_cache(maxsize=256)
def lane_configs(shape: Shape, chip: Chip, demands: Demands, hopper: bool, latent: bool) -> tuple[LaneConfig, ...]:
    """The launches of a planned batch: one for all requests, or one for decodes and then one for prefills."""
    longest = min(demands.max_query_length or MAX_LENGTH, DECODE_QUERIES + 1)
    if latent and (demands.max_query_length or MAX_LENGTH) <= hopper_mla.MOST_QUERIES:
        return (_latent_lane(shape, chip, demands, longest, MAX_LENGTH),)
    launch = demands.forced or portable.choose_launch(shape, chip, longest, demands.batch_invariant, hopper)
    if longest <= DECODE_QUERIES or demands.batch_invariant or demands.forced:
        decodes = longest <= DECODE_QUERIES or not (launch.finds_edges or demands.batch_invariant)
        return (_lane(launch, shape, chip, demands, 1, MAX_LENGTH, decodes),)

    if latent:
        decode = _latent_lane(shape, chip, demands, longest, hopper_mla.MOST_QUERIES)
    else:
        single = portable.choose_launch(shape, chip, 1, False, False)
        if hopper:  # a part of the chip has to fill the memory bus
            single = portable.look_ahead(single, shape, chip)
        decode = _lane(single, shape, chip, demands, 1, max(single.tiling.tokens, _DECODE_QUERIES_IN_A_MIX), True)
    tiles = Schedule(launch.tiling, decode.schedule.most_tokens + 1, MAX_LENGTH, demands.num_splits or 1)
    if demands.num_splits is not None:
        return decode, LaneConfig(tiles, launch, False)
    slots = min(_WAVES_OF_CHUNK_PARTS * chip.processors, _CHUNK_SCRATCH // portable.slot_bytes(launch, shape))
    prefill = LaneConfig(replace(tiles, wave=chip.processors, chunk_slots=slots), launch, False)
    return _side_by_side(decode, prefill, shape) if hopper else (decode, prefill)
