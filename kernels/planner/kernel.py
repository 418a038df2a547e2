"""The planner: turns lengths into work items on the device, so that any batch replays in one CUDA graph.

Every program scans all the lengths, and writes the items of a few requests in one sub-batch.
"""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from triton.language.extra import cuda

from weft_attn.kernels.planner.by_prefix import choose_depth, choose_grain, schedule_prefixes
from weft_attn.kernels.planner.by_tile import schedule_by_tile
from weft_attn.kernels.planner.estimates import (
    Cut,
    choose_cut,
    fair_share,
    front_sms,
    measure_tiles,
    rough_sms,
    whole_waves,
)
from weft_attn.kernels.planner.schedule import BLOCK, OVERHEAD, Batch, Capacity, Schedule, SubBatch, load_requests
from weft_attn.kernels.planner.scratch import count_scratch
from weft_attn.kernels.planner.stream_k import Iterations, count_iterations, schedule_stream_k
from weft_attn.kernels.runtime.buffers import Pointer
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.cost import Counts, count_work, store_counts
from weft_attn.kernels.steps.prefixes import tall_queue
from weft_attn.kernels.steps.scratch import Scratch
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import (
    BUSY_PROGRAMS,
    CLUSTERS,
    MAILBOXES,
    OWNED_BEGIN,
    OWNED_END,
    REFUSED,
    SAVED_KEYS,
    SHARED_ITEMS,
    SMS,
    SPLIT_ITEMS,
    TICKETS,
    Lengths,
)


@triton.jit
def _fits(
    row_offsets: tl.tensor, key_extents: tl.tensor, requests: tl.tensor, max_tokens: tl.tensor, max_keys: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether the batch is within the capacity that the queues were sized for. Requests without rows do not count."""
    tokens, outside = tl.full([BLOCK], 0, tl.int64), tl.full([BLOCK], False, tl.int1)
    for block in range(0, requests, BLOCK):
        number = block + tl.arange(0, BLOCK)
        exists = number < requests
        begin, end = tl.load(row_offsets + number, exists, 0), tl.load(row_offsets + number + 1, exists, 0)
        first_key, last_key = begin * 0, tl.load(key_extents + number, exists, 0)
        if PACKED:
            first_key, last_key = last_key, tl.load(key_extents + number + 1, exists, 0)
        outside |= (begin < end) & ((begin < 0) | (end > max_tokens) | (first_key < 0) | (last_key > max_keys))
        tokens += tl.where(begin < end, end - begin, 0)
    return tl.sum(tl.where(outside, max_tokens + 1, tokens)) <= max_tokens


@triton.jit
def _has_work(batch: Batch, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Few requests of a large batch are prefills, and the sub-batch's other programs would only slow theirs."""
    has_work = batch.offset == 0
    for number in range(batch.offset, batch.size, BLOCK):
        has_work |= load_requests(batch, number, PACKED, SCHEDULE).tokens > 0
    return has_work


@triton.jit
def _count_sub_batch(batch: Batch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> Counts:
    tokens, keys, pairs = 0.0, 0.0, 0.0
    for block in range(0, batch.size, BLOCK):
        requests = load_requests(batch, block + tl.arange(0, BLOCK), PACKED, SCHEDULE)
        each, own = count_work(requests, band), requests.tokens > 0
        tokens += tl.sum(tl.where(own, each.tokens, 0.0))
        keys += tl.sum(tl.where(own, each.keys, 0.0))
        pairs += tl.sum(tl.where(own, each.pairs, 0.0))
    return Counts(tokens, keys, pairs)


@triton.jit
def _write_launch(
    header: tl.tensor, programs: tl.tensor, sms: tl.tensor, split_items: tl.tensor, counts: Counts
) -> None:
    tl.store(header + BUSY_PROGRAMS, programs)
    tl.store(header + SMS, sms)
    tl.store(header + TICKETS + tl.arange(0, 2), 0)
    tl.store(header + MAILBOXES + tl.arange(0, CLUSTERS), 0)
    tl.store(header + SPLIT_ITEMS, split_items)
    store_counts(header, counts)


@triton.jit
def _write_scratch(scratch: Scratch, tiles: tl.tensor, items: tl.tensor, sms: tl.tensor, counts: Counts) -> None:
    """One of the two prefills gets the items."""
    tl.store(scratch.count, tiles)
    _write_launch(scratch.header, tl.where(tiles > 0, items, 0), items, 0, counts)
    _write_launch(scratch.direct_header, tl.where(tiles > 0, 0, items), sms, 0, counts)


@triton.jit
def _write_batch(header: tl.tensor, batch: Batch, shared_items: tl.tensor, saved_keys: tl.tensor) -> None:
    tl.store(header + OWNED_BEGIN, tl.load(batch.row_offsets, batch.size != REFUSED, REFUSED))
    tl.store(header + OWNED_END, tl.load(batch.row_offsets + batch.size, batch.size != REFUSED, REFUSED))
    tl.store(header + SHARED_ITEMS, shared_items)
    tl.store(header + SAVED_KEYS, tl.cast(saved_keys, tl.int32, bitcast=True))


@triton.jit
def _decode_time(iterations: Iterations, SCHEDULE: tl.constexpr) -> tl.tensor:
    """On one SM, in nanoseconds."""
    return iterations.length.to(tl.float32) * (SCHEDULE.head_swizzle * SCHEDULE.tile_nanoseconds)


@triton.jit
def _schedule_prefill(
    batch: Batch, sub_batch: SubBatch, band: Band, decode_time: tl.tensor | None, PACKED: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> None:  # fmt: skip
    """Beside a decode, the items get so many SMs that the two end at about one time.

    Some of the SMs can fill the memory bus, so the two take less time together than in turn. The count is then moved
    to one that takes the items in whole waves, unless their tail is split to fit it.
    """
    load, fair_sms = measure_tiles(batch, band, 0, PACKED, SCHEDULE), tl.full([], SCHEDULE.wave, tl.int32)
    scratch_tiles = 0
    if SCHEDULE.scratch_tiles:
        scratch_tiles = count_scratch(batch, _count_sub_batch(batch, band, PACKED, SCHEDULE), band, SCHEDULE)
    if decode_time is not None:
        if SCHEDULE.scratch_tiles:  # an empty launch then keeps the decode waiting
            decode_time = tl.where(scratch_tiles > 0, 0.0, decode_time)
        time = load.length * SCHEDULE.tile_nanoseconds
        fair_sms = fair_share(time, decode_time, SCHEDULE.wave)
    cut = choose_cut(batch, band, load, fair_sms, PACKED, SCHEDULE) if SCHEDULE.chunk_slots else Cut(0, 0)
    items, split_items = schedule_by_tile(batch, sub_batch, band, cut, scratch_tiles > 0, PACKED, SCHEDULE)
    if batch.offset == 0:  # servers put prefills last, so this program has little else to do
        sms = items
        if decode_time is not None:
            shortest = (load.shortest + OVERHEAD) * SCHEDULE.tile_nanoseconds
            sms = whole_waves(items, fair_sms, time, shortest, decode_time, SCHEDULE.wave)
            sms = tl.where(cut.tail > 0, fair_sms, sms)
        counts = _count_sub_batch(batch, band, PACKED, SCHEDULE)
        _write_launch(sub_batch.queue.header, items, sms, split_items, counts)
        if SCHEDULE.scratch_tiles:
            _write_scratch(sub_batch.scratch, scratch_tiles, items, sms, counts)
        _write_batch(sub_batch.queue.header, batch, 0, 0.0)


@triton.jit
def _schedule_decode(
    batch: Batch, sub_batch: SubBatch, band: Band, PACKED: tl.constexpr, SCHEDULE: tl.constexpr, PREFILL: tl.constexpr
) -> None:
    if SCHEDULE.stream_programs:
        iterations = count_iterations(batch, sub_batch, band, PACKED, SCHEDULE)
        free = tl.full([], SCHEDULE.wave, tl.int32)
        if SCHEDULE.tile_nanoseconds:
            load = measure_tiles(batch, band, 0, PACKED, PREFILL)
            free -= tl.cdiv(rough_sms(load, _decode_time(iterations, SCHEDULE), PREFILL) * free, PREFILL.wave)
        programs = schedule_stream_k(batch, sub_batch, iterations, free, band, PACKED, SCHEDULE)
        split_items = programs
    else:
        programs, split_items = schedule_by_tile(batch, sub_batch, band, Cut(0, 0), False, PACKED, SCHEDULE)
    if SCHEDULE.shared is not None:
        shared = schedule_prefixes(batch, sub_batch.findings, sub_batch.sharing, SCHEDULE)
    if batch.offset == 0:  # the first request has no node
        counts, shared_items, saved_keys = _count_sub_batch(batch, band, PACKED, SCHEDULE), 0, 0.0
        if SCHEDULE.shared is not None:
            shared_items, saved_keys, tall_items, tall = shared
            _write_launch(tall_queue(sub_batch.sharing).header, tall_items, tall_items, 0, tall)
            counts = Counts(counts.tokens, counts.keys - saved_keys - tall.keys, counts.pairs - tall.pairs)
            if SCHEDULE.tiling.segment:  # any item may then wait for the merge
                split_items = tl.where(shared_items > 0, programs, split_items)
        sms = front_sms(batch, band, PACKED, SCHEDULE) if SCHEDULE.two_ended else programs
        _write_launch(sub_batch.queue.header, programs, sms, split_items, counts)
        _write_batch(sub_batch.queue.header, batch, shared_items, saved_keys)


@Launcher
@triton.jit(do_not_specialize=["row_offsets", "key_extents", "requests", "max_tokens", "max_keys"])
def _plan(
    row_offsets: tl.tensor, key_extents: tl.tensor, requests: tl.tensor, max_tokens: tl.tensor, max_keys: tl.tensor,
    lengths: Lengths, band: Band, decode: SubBatch, prefill: SubBatch | None, timer: Timer | None,
    PACKED: tl.constexpr, DECODE: tl.constexpr, PREFILL: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """It never lets the next kernel start early, so later kernels may read the plan before they wait."""
    if DEPENDENT:
        cuda.gdc_wait()
    if timer is not None and DECODE.shared is None and tl.program_id(0) == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    SUB_BATCHES: tl.constexpr = 1 if PREFILL is None else 2
    size = tl.where(_fits(row_offsets, key_extents, requests, max_tokens, max_keys, PACKED), requests, REFUSED)
    batch = Batch(row_offsets, key_extents, size, tl.program_id(0) // SUB_BATCHES, lengths, 1)
    if DECODE.shared is not None and DECODE.tiling.segment:
        depth = choose_depth(batch, decode.findings, DECODE)
        batch = Batch(row_offsets, key_extents, size, batch.offset, lengths, DECODE.tiling.segment, depth)
    elif DECODE.shared is not None:
        grain = choose_grain(batch, decode.findings, DECODE)
        batch = Batch(row_offsets, key_extents, size, batch.offset, lengths, grain)
    if DECODE.chunk_slots:  # the prefill takes the decodes too
        _schedule_prefill(batch, decode, band, None, PACKED, DECODE)
    elif PREFILL is None or tl.program_id(0) % SUB_BATCHES == 0:
        _schedule_decode(batch, decode, band, PACKED, DECODE, PREFILL)
    elif _has_work(batch, PACKED, PREFILL):
        if DECODE.tile_nanoseconds:
            decode_time = _decode_time(count_iterations(batch, decode, band, PACKED, DECODE), DECODE)
            _schedule_prefill(batch, prefill, band, decode_time, PACKED, PREFILL)
        else:
            _schedule_prefill(batch, prefill, band, None, PACKED, PREFILL)
    stop_timer(timer)
    if DEPENDENT:
        tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)


Planner = Callable[[int, Pointer, Pointer, Lengths, Capacity, Sequence[SubBatch]], None]


def prepare(band: Band, schedules: Sequence[Schedule], packed: bool, timer: Timer | None, dependent: bool) -> Planner:
    """For one or two sub-batches. The key extents are the offsets of packed keys, or the lengths of paged ones.

    A batch past its capacity gets no items, and its calls give NaN: the host could learn of it only by waiting.
    """
    plan, fixed = _plan.prepare(dependent=dependent), (timer, packed, *(*schedules, None)[:2], dependent)

    def launch(
        requests: int, offsets: Pointer, extents: Pointer, lengths: Lengths, room: Capacity,
        sub_batches: Sequence[SubBatch],
    ) -> None:  # fmt: skip
        first, second = (*sub_batches, None)[:2]
        programs = (min(requests, BLOCK.value) or 1) * len(sub_batches)
        plan(programs, offsets, extents, requests, room.tokens, room.keys, lengths, band, first, second, *fixed)

    return launch
