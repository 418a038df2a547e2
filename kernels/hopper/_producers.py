"""The warps that feed the Hopper kernel: one schedules items and loads q, one loads K, and one loads V."""

from typing import NamedTuple

from weft_attn.kernels._band import Band
from weft_attn.kernels._work import TICKET, Lengths, Queue, dense_item, load_item
from weft_attn.kernels.hopper._descriptors import Runs, run_corner
from weft_attn.kernels.hopper._gluon import as_box, as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper._pipeline import (
    KEYS,
    SWIZZLE_COLUMNS,
    Desk,
    Ring,
    await_release,
    post,
    read_item,
    read_tile_count,
)


class Source(NamedTuple):
    """Where items come from: a planned queue, or the shape of a dense batch."""

    queue: Queue
    count: gl.tensor
    programs: gl.tensor  # that take them
    queries: gl.tensor
    keys: gl.tensor


@jit
def schedule(
    desk: Desk, q: tma.tensor_descriptor, source: Source, band: Band, DENSE: gl.constexpr, TILING: gl.constexpr
) -> None:
    """Program p starts with item p, and then draws tickets for the next ones."""
    index, turn = gl.program_id(0), 0
    live = turn == 0
    while live:
        mbarrier.wait(desk.taken, (turn & 1) ^ 1)
        if turn > 0:
            ticket = gl.atomic_add(source.queue.header + TICKET, 1, sem="relaxed")
            if ticket == source.count - 1:  # the launch's last: leave the counter ready for the next launch
                gl.store(source.queue.header + TICKET, 0)
            index = ticket + source.programs
        live = index < source.count
        if DENSE:
            item = dense_item(gl.where(live, index, 0), source.queries, source.keys, Lengths(), 1, band, TILING)
        else:
            item = load_item(source.queue, gl.where(live, index, 0))
        post(desk, turn, item, live)
        mbarrier.expect(desk.q_full, 2 * q.block_type.nbytes)
        for group in gl.static_range(2):
            corner = [
                item.request if DENSE else 0,
                item.first_row + item.token + group * q.block_shape[1],
                item.head,
                0,
            ]
            tma_load(q, corner, desk.q_full, as_box(desk.q.index(group), q))
        turn += 1


@jit
def load_keys(
    desk: Desk, ring: Ring, keys: tma.tensor_descriptor, runs: Runs,
    page_table: gl.tensor | None, table_stride: gl.tensor, PAGE_SIZE: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Copy each item's tiles of K or V, last first, in runs that never cross a page."""
    RUN: gl.constexpr = keys.block_shape[3]
    RUNS: gl.constexpr = KEYS // RUN
    BANDS: gl.constexpr = ring.tiles.shape[2] // SWIZZLE_COLUMNS
    targets = as_boxes(ring.tiles, 2 * BANDS * RUNS, keys)
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    turn, loaded, count = 0, 0, 1
    while count > 0:
        mbarrier.wait(desk.posted, turn & 1)
        item, count = read_item(desk, turn), read_tile_count(desk, turn)
        mbarrier.arrive(desk.taken)
        for done in range(count):
            start = (item.begin // KEYS + count - 1 - done) * KEYS
            if page_table is not None:  # looked up by one lane a run, while the slot is still in use
                key = start + lane % RUNS * RUN
                entries = page_table + item.request.to(gl.int64) * table_stride + key // PAGE_SIZE
                pages = gl.load(entries, key < item.end, 0).to(gl.int32)
            if loaded >= 2:
                await_release(ring, loaded)
            full = ring.full.index(loaded & 1)
            mbarrier.expect(full, BANDS * RUNS * keys.block_type.nbytes)
            for run in range(runs.per_tile):
                first = start + run * RUN
                rows = gl.where(first + RUN > item.begin, gl.minimum(gl.maximum(item.end - first, 0), RUN), 0)
                if page_table is None:
                    outer, token = item.request, item.first_key + first
                else:
                    outer, token = gl.max(gl.where(lane == run, pages, 0), 0), first % PAGE_SIZE
                for band in gl.static_range(BANDS):
                    corner = run_corner(runs, outer, token, rows, item.head // TILING.group, band * SWIZZLE_COLUMNS)
                    tma_load(keys, corner, full, targets.index(((loaded & 1) * BANDS + band) * RUNS + run))
            loaded += 1
        turn += 1
    for slot in range(gl.minimum(loaded, 2)):  # leave no arrival pending
        await_release(ring, slot)
