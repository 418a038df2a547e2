"""The warps that copy key tiles to shared memory: one loads K, and one loads V."""

from weft_attn.kernels.hopper.descriptors import Runs, locate_runs, look_up, run_coords
from weft_attn.kernels.hopper.gluon import ONE_WARP, as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.prefill.pipeline import (
    ItemPipeline,
    KVPipeline,
    producer_acquire,
    producer_tail,
    read_item,
    read_key_range,
)

# The scheduler claims the next item when so many tiles are left to load. Any sooner, and a program with a long item
# would take one that another could start first.
_NOTICE = gl.constexpr(4)


@jit
def load_keys(
    items: ItemPipeline, pipe: KVPipeline, keys: tma.tensor_descriptor, rest: tma.tensor_descriptor | None, runs: Runs,
    page_table: gl.tensor | None, table_stride: gl.tensor, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """Copy each item's tiles, last first, run by run. Keys outside its range arrive as zeros."""
    RUN: gl.constexpr = VARIANT.run
    KEYS: gl.constexpr = VARIANT.geometry.keys
    FIRST: gl.constexpr = pipe.tiles[0].shape[2]
    WIDTH: gl.constexpr = FIRST + pipe.tiles[1].shape[2] if len(pipe.tiles) == 2 else FIRST
    RUNS: gl.constexpr = KEYS // RUN
    lane = gl.arange(0, 32, ONE_WARP)
    ordinal, loaded, count = 0, 0, 1
    while count > 0:
        mbarrier.wait(items.full, ordinal & 1)
        item, key_range = read_item(items, ordinal), read_key_range(items, ordinal)
        count, head = key_range.tiles, item.head // VARIANT.tiling.group
        first = key_range.origin + (count - 1) * KEYS + lane % RUNS * RUN
        pages = look_up(page_table, table_stride, item, first, VARIANT.page_size)
        for tile_index in range(count):
            mbarrier.arrive(items.empty, pred=tile_index == gl.maximum(count - _NOTICE, 0))
            located = locate_runs(runs, item, pages, first, RUN, VARIANT.page_size, VARIANT.starts_late)
            first -= KEYS
            pages = look_up(page_table, table_stride, item, first, VARIANT.page_size)  # a tile ahead
            producer_acquire(pipe, loaded)
            full = pipe.full.index(loaded & 1)
            mbarrier.expect(full, KEYS * WIDTH * VARIANT.geometry.cache_bytes)
            for run in range(runs.per_tile):
                coords = run_coords(located, lane == run, head, VARIANT.starts_late)
                for i in gl.static_range(len(pipe.tiles)):
                    tile, source = pipe.tiles[i].index(loaded & 1), keys if i == 0 or rest is None else rest
                    boxes = as_boxes(tile, tile.shape[1] // source.block_shape[4] * RUNS, source)
                    for box in gl.static_range(gl.constexpr(boxes.shape[0]) // RUNS):
                        tma_load(
                            source, coords + (i * FIRST + box * boxes.shape[-1],), full, boxes.index(box * RUNS + run)
                        )
            loaded += 1
        ordinal += 1
    producer_tail(pipe, loaded)
