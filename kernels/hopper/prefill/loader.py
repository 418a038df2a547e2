"""The warps that copy key tiles to shared memory: one loads K, and one loads V."""

from weft_attn.kernels.hopper.descriptors import Runs, locate_runs, look_up, run_coords
from weft_attn.kernels.hopper.gluon import (
    ONE_WARP,
    as_boxes,
    async_copy,
    async_load,
    gdc_wait,
    gl,
    jit,
    mbarrier,
    tma,
    tma_load,
)
from weft_attn.kernels.hopper.prefill.pipeline import (
    SCALE_ROWS,
    ItemPipeline,
    KVPipeline,
    producer_acquire,
    producer_tail,
    read_item,
    read_key_range,
)
from weft_attn.kernels.hopper.rings import stage_index, stage_of
from weft_attn.kernels.tiles.formats import NVFP4
from weft_attn.kernels.tiles.items import Item
from weft_attn.kernels.tiles.nibbles import head_block, row_scales, scale_count
from weft_attn.kernels.tiles.views import View

# The scheduler claims the next item when so many tiles are left to load. Any sooner, and a program with a long item
# would take one that another could start first.
_NOTICE = gl.constexpr(4)


@jit
def _copy_scales(
    pipe: KVPipeline, n: gl.tensor, view: View, item: Item, start: gl.tensor, pages: gl.tensor, VARIANT: gl.constexpr
) -> None:
    """Of the tile at `start`, whose runs' pages the lanes hold. They are too narrow for TMA."""
    GROUPS: gl.constexpr = VARIANT.geometry.keys // SCALE_ROWS
    ROWS: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 1], [1, 0])
    for group in range(GROUPS):
        row = gl.arange(0, SCALE_ROWS, ONE_WARP) + group * SCALE_ROWS
        key, page = start + row, gl.gather(pages, row // VARIANT.run, 0)
        block = head_block(view, page, item.head // VARIANT.tiling.group)
        starts = row_scales(view, block, key % VARIANT.page_size, VARIANT.page_size)
        starts = gl.convert_layout(starts, gl.SliceLayout(1, ROWS))[:, None]
        live = gl.convert_layout((key >= item.begin) & (key < item.end), gl.SliceLayout(1, ROWS))[:, None]
        for i in gl.static_range(len(pipe.scales)):
            target = pipe.scales[i].index(stage_index(pipe.full, n) * GROUPS + group)
            index = gl.arange(0, target.shape[1], gl.SliceLayout(0, ROWS))[None, :]
            if view.encoding == NVFP4:
                index += i * pipe.scales[0].shape[2]
            async_load(target, starts + index, live & (index < scale_count(view.encoding, view.width)))
    async_copy.mbarrier_arrive(stage_of(pipe.full, n), increment_count=False)


@jit
def load_keys(
    items: ItemPipeline, pipe: KVPipeline, keys: tma.tensor_descriptor, rest: tma.tensor_descriptor | None, runs: Runs,
    view: View, page_table: gl.tensor | None, table_stride: gl.tensor, VARIANT: gl.constexpr,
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
        gdc_wait()
        pages = look_up(page_table, table_stride, item, first, VARIANT.page_size)
        for tile_index in range(count):
            mbarrier.arrive(items.empty, pred=tile_index == gl.maximum(count - _NOTICE, 0))
            located = locate_runs(runs, item, pages, first, RUN, VARIANT.page_size, VARIANT.starts_late)
            first, its_pages = first - KEYS, pages
            pages = look_up(page_table, table_stride, item, first, VARIANT.page_size)  # a tile ahead
            producer_acquire(pipe, loaded)
            full = stage_of(pipe.full, loaded)
            mbarrier.expect(full, KEYS * WIDTH * pipe.tiles[0].dtype.primitive_bitwidth // 8)
            for run in range(runs.per_tile):
                coords = run_coords(located, lane == run, head, VARIANT.starts_late)
                for i in gl.static_range(len(pipe.tiles)):
                    tile, source = stage_of(pipe.tiles[i], loaded), keys if i == 0 or rest is None else rest
                    boxes = as_boxes(tile, tile.shape[1] // source.block_shape[4] * RUNS, source)
                    for box in gl.static_range(gl.constexpr(boxes.shape[0]) // RUNS):
                        tma_load(
                            source, coords + (i * FIRST + box * boxes.shape[-1],), full, boxes.index(box * RUNS + run)
                        )
            if len(pipe.scales):
                start = key_range.origin + (count - 1 - tile_index) * KEYS
                _copy_scales(pipe, loaded, view, item, start, its_pages, VARIANT)
            loaded += 1
        ordinal += 1
    producer_tail(pipe, loaded)
