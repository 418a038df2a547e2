"""The warps that copy the Hopper kernel's keys to shared memory: one loads K, and one loads V."""

from weft_attn.kernels.hopper.descriptors import Runs, clipped_corner
from weft_attn.kernels.hopper.gluon import as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.prefill.pipeline import Desk, Ring, await_slot, close_ring, read_item, read_route


@jit
def load_keys(
    desk: Desk, ring: Ring, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor | None,
    table_stride: gl.tensor, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """Copy each item's tiles, last first, run by run. Keys outside its range arrive as zeros."""
    RUN: gl.constexpr = VARIANT.run
    BAND: gl.constexpr = keys.block_shape[4]
    KEYS: gl.constexpr = VARIANT.geometry.keys
    FIRST: gl.constexpr = ring.parts[0].shape[2]
    WIDTH: gl.constexpr = FIRST + ring.parts[1].shape[2] if len(ring.parts) == 2 else FIRST
    RUNS: gl.constexpr = KEYS // RUN
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    turn, loaded, count = 0, 0, 1
    while count > 0:
        mbarrier.wait(desk.posted, turn & 1)
        item, route = read_item(desk, turn), read_route(desk, turn)
        count, head = route.tiles, item.head // VARIANT.tiling.group
        mbarrier.arrive(desk.taken)
        for done in range(count):
            start = route.origin + (count - 1 - done) * KEYS
            if page_table is not None:  # looked up by one lane a run, while the slot is still in use
                key = start + lane % RUNS * RUN
                entries = page_table + item.request.to(gl.int64) * table_stride + key // VARIANT.page_size
                pages = gl.load(entries, key < item.end, 0).to(gl.int32)
            await_slot(ring, loaded)
            full = ring.full.index(loaded & 1)
            mbarrier.expect(full, WIDTH // BAND * RUNS * keys.block_type.nbytes)
            for run in range(runs.per_tile):
                first = start + run * RUN
                skipped = gl.minimum(item.begin - first, RUN) if VARIANT.edges else 0
                rows = gl.minimum(gl.maximum(item.end - first, 0), RUN)
                if page_table is None:
                    outer, token = item.request, item.first_key + first
                else:
                    outer, token = gl.max(gl.where(lane == run, pages, 0), 0), first % VARIANT.page_size
                for part in gl.static_range(len(ring.parts)):
                    tile = ring.parts[part].index(loaded & 1)
                    boxes = as_boxes(tile, tile.shape[1] // BAND * RUNS, keys)
                    for band in gl.static_range(tile.shape[1] // BAND):
                        corner = clipped_corner(runs, outer, token, skipped, rows, head, part * FIRST + band * BAND)
                        tma_load(keys, corner, full, boxes.index(band * RUNS + run))
            loaded += 1
        turn += 1
    close_ring(ring, loaded)
