"""The warps that copy key tiles to the shared memory of both CTAs: one loads K, and one loads V."""

from weft_attn.kernels.hopper.descriptors import Runs, locate_runs, look_up, run_coords
from weft_attn.kernels.hopper.gluon import as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.head512.items import ItemIterator, for_each_item
from weft_attn.kernels.hopper.head512.pipeline import (
    KEYS,
    WIDTH,
    KVPipeline,
    across,
    producer_acquire,
    producer_tail,
)
from weft_attn.kernels.hopper.rings import stage_of, wait_for
from weft_attn.kernels.tiles.items import Item


@jit
def _load_item(
    pipe: KVPipeline, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor | None, table_stride: gl.tensor,
    PAGE_SIZE: gl.constexpr, item: Item, first: gl.tensor, tiles: gl.tensor, n: gl.tensor, SHARED: gl.constexpr,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Copy each tile run by run. Keys outside the item's range arrive as zeros."""
    RUN: gl.constexpr = keys.block_shape[3]
    BOX: gl.constexpr = keys.block_shape[4]
    RUNS: gl.constexpr = KEYS // RUN
    COLUMNS: gl.constexpr = pipe.parts.shape[2]
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0], across(gl.num_ctas(), 0)))
    key = first + lane % RUNS * RUN
    pages = look_up(page_table, table_stride, item, key, PAGE_SIZE)
    for tile in range(tiles):
        located = locate_runs(runs, item, pages, key, RUN, PAGE_SIZE, True)
        key += KEYS
        pages = look_up(page_table, table_stride, item, key, PAGE_SIZE)  # a tile ahead
        for part in range(WIDTH // COLUMNS):
            number = (n + tile) * (WIDTH // COLUMNS) + part
            full = stage_of(pipe.full, number)
            producer_acquire(pipe, number)
            mbarrier.expect(full, 2 * KEYS * COLUMNS)
            if gl.num_ctas() > 1:
                mbarrier.arrive(stage_of(pipe.both_empty, number))
                wait_for(pipe.both_empty, number)
            boxes = as_boxes(stage_of(pipe.parts, number), COLUMNS // BOX * RUNS, keys)
            for run in range(runs.per_tile if RUNS > 1 else 1):
                row = run_coords(located, lane == run, item.head // TILING.group, True)
                for box in gl.static_range(COLUMNS // BOX):
                    coords = row + (part * COLUMNS + box * BOX,)
                    target = boxes.index(box * RUNS + run)
                    tma_load(keys, coords, full, target, multicast=gl.num_ctas() > 1)


@jit
def load_keys(
    pipe: KVPipeline, items: ItemIterator, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor | None,
    table_stride: gl.tensor, PAGE_SIZE: gl.constexpr, CLAIMS: gl.constexpr, CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    tiles = for_each_item(_load_item, (pipe, keys, runs, page_table, table_stride, PAGE_SIZE), items, CONFIG, CLAIMS)
    producer_tail(pipe, tiles)
