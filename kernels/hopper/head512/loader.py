"""The warps that copy key tiles to the shared memory of both CTAs: one loads K, and one loads V."""

from weft_attn.kernels.hopper.descriptors import Runs, run_coords
from weft_attn.kernels.hopper.gluon import as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.head512.items import ItemIterator, for_each_item
from weft_attn.kernels.hopper.head512.pipeline import KEYS, WIDTH, KVPipeline, across, locate, producer_acquire
from weft_attn.kernels.steps.keys import request_pages
from weft_attn.kernels.tiles.items import Item


@jit
def _load_item(
    pipe: KVPipeline, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor | None, table_stride: gl.tensor,
    PAGE_SIZE: gl.constexpr, item: Item, first: gl.tensor, tiles: gl.tensor, n: gl.tensor, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Copy each tile run by run. Keys outside the item's range arrive as zeros."""
    RUN: gl.constexpr = keys.block_shape[3]
    BOX: gl.constexpr = keys.block_shape[4]
    RUNS: gl.constexpr = KEYS // RUN
    COLUMNS: gl.constexpr = pipe.parts.shape[2]
    lane, head = (
        gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0], across(gl.num_ctas(), 0))),
        item.head // TILING.group,
    )
    for tile in range(tiles):
        start = first + tile * KEYS
        if page_table is not None:  # looked up by one lane a run, while the stage is still in use
            key = start + lane % RUNS * RUN
            entries = request_pages(page_table, table_stride, item.request) + key // PAGE_SIZE
            page = gl.load(entries, key < item.end, 0).to(gl.int32)
        for part in range(WIDTH // COLUMNS):
            number = (n + tile) * (WIDTH // COLUMNS) + part
            stage, phase = locate(pipe, number)
            producer_acquire(pipe, number)
            mbarrier.expect(pipe.full.index(stage), 2 * KEYS * COLUMNS)
            if gl.num_ctas() > 1:
                mbarrier.arrive(pipe.both_empty.index(stage))
                mbarrier.wait(pipe.both_empty.index(stage), phase)
            boxes = as_boxes(pipe.parts.index(stage), COLUMNS // BOX * RUNS, keys)
            for run in range(runs.per_tile if RUNS > 1 else 1):
                token = start + run * RUN
                skipped, rows = gl.minimum(item.begin - token, RUN), gl.minimum(gl.maximum(item.end - token, 0), RUN)
                if page_table is None:
                    outer, token = item.request, item.first_key + token
                else:
                    outer, token = gl.max(gl.where(lane == run, page, 0), 0), token % PAGE_SIZE
                for box in gl.static_range(COLUMNS // BOX):
                    coords = run_coords(runs, outer, token, skipped, rows, head, part * COLUMNS + box * BOX)
                    target = boxes.index(box * RUNS + run)
                    tma_load(keys, coords, pipe.full.index(stage), target, multicast=gl.num_ctas() > 1)


@jit
def load_keys(
    pipe: KVPipeline, items: ItemIterator, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor | None,
    table_stride: gl.tensor, PAGE_SIZE: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    tiles = for_each_item(_load_item, (pipe, keys, runs, page_table, table_stride, PAGE_SIZE), items, TILING)
    for stage in range(pipe.parts.shape[0]):  # leave no arrival pending
        producer_acquire(pipe, tiles * (WIDTH // pipe.parts.shape[2]) + stage)
