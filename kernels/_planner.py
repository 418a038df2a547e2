"""The planner: turns lengths into work items on the device, so that any batch replays in one CUDA graph.

Every program scans all the lengths, and writes the items of a few requests.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from weft_attn.kernels._band import Band
from weft_attn.kernels._cost import Tally, store_tally, tally
from weft_attn.kernels._deal_stream import deal_stream
from weft_attn.kernels._deal_tiles import deal_tiles
from weft_attn.kernels._launch import Launcher
from weft_attn.kernels._schedule import CHUNK, Batch, Lane, Schedule, load_requests
from weft_attn.kernels._timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels._work import BUSY_PROGRAMS, OWNED_BEGIN, OWNED_END, PROCESSORS, TICKET, Lengths


@triton.jit
def _tally_lane(batch: Batch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> Tally:
    tokens, keys, pairs = 0.0, 0.0, 0.0
    for chunk in range(0, batch.size, CHUNK):
        requests = load_requests(batch, chunk + tl.arange(0, CHUNK), PACKED, SCHEDULE)
        each, own = tally(requests, band), requests.tokens > 0
        tokens += tl.sum(tl.where(own, each.tokens, 0.0))
        keys += tl.sum(tl.where(own, each.keys, 0.0))
        pairs += tl.sum(tl.where(own, each.pairs, 0.0))
    return Tally(tokens, keys, pairs)


@triton.jit
def _plan_lane(batch: Batch, lane: Lane, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> None:
    if SCHEDULE.stream_programs:
        busy_programs = deal_stream(batch, lane, band, PACKED, SCHEDULE)
    else:
        busy_programs = deal_tiles(batch, lane, band, PACKED, SCHEDULE)
    if tl.program_id(0) == 0:
        tl.store(lane.queue.header + BUSY_PROGRAMS, busy_programs)
        tl.store(lane.queue.header + PROCESSORS, busy_programs)
        tl.store(lane.queue.header + OWNED_BEGIN, tl.load(batch.row_offsets))
        tl.store(lane.queue.header + OWNED_END, tl.load(batch.row_offsets + batch.size))
        tl.store(lane.queue.header + TICKET, 0)
        store_tally(lane.queue, _tally_lane(batch, band, PACKED, SCHEDULE))


@Launcher
@triton.jit(do_not_specialize=["row_offsets", "key_extents", "requests"])
def _plan(
    row_offsets: tl.tensor, key_extents: tl.tensor, requests: tl.tensor, lengths: Lengths, band: Band,
    decode: Lane, prefill: Lane | None, timer: Timer | None,
    PACKED: tl.constexpr, DECODE: tl.constexpr, PREFILL: tl.constexpr,
) -> None:  # fmt: skip
    if timer is not None and tl.program_id(0) == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    batch = Batch(row_offsets, key_extents, requests, lengths)
    _plan_lane(batch, decode, band, PACKED, DECODE)
    if PREFILL is not None:
        _plan_lane(batch, prefill, band, PACKED, PREFILL)
    stop_timer(timer)


def plan(
    row_offsets: torch.Tensor,
    key_extents: torch.Tensor,
    lengths: Lengths,
    band: Band,
    lanes: Sequence[Lane],
    schedules: Sequence[Schedule],
    timer: Timer | None,
) -> None:
    """Fill one or two lanes. `key_extents` holds the lengths of paged keys, or the offsets of packed ones."""
    requests = row_offsets.shape[0] - 1
    packed = key_extents.shape[0] > requests
    programs = max(1, min(requests, CHUNK.value))
    _plan(
        programs, row_offsets, key_extents, requests, lengths, band, *(*lanes, None)[:2], timer,
        packed, *(*schedules, None)[:2],
    )  # fmt: skip
