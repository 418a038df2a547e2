"""The warp that copies key tiles into the pipeline."""

from weft_attn.kernels.hopper.descriptors import Runs, locate_runs, look_up, run_coords
from weft_attn.kernels.hopper.gluon import ONE_WARP, as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.mla.items import ItemIterator, for_each_item, tile_span
from weft_attn.kernels.hopper.mla.pipeline import HALF, KEYS, ROTARY, Pipeline, stage, wait_stage
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.tiles.items import Item


@jit
def _load_item(
    pipe: Pipeline, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor, table_stride: gl.tensor,
    PAGE_SIZE: gl.constexpr, item: Item, n: gl.tensor, sharing: Sharing | None, SHARED: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Copy each tile run by run, in boxes of as many columns as the swizzle takes."""
    RUN: gl.constexpr = keys.block_shape[3]
    RUNS: gl.constexpr = KEYS // RUN
    BOXES: gl.constexpr = HALF // ROTARY
    STAGES: gl.constexpr = pipe.rotary.shape[0]
    latent, rotary = as_boxes(pipe.latent, 2 * STAGES * BOXES * RUNS, keys), as_boxes(pipe.rotary, STAGES * RUNS, keys)
    lane = gl.arange(0, 32, ONE_WARP)
    first, last = tile_span(pipe, item)
    key = first + lane % RUNS * RUN
    pages = look_up(page_table, table_stride, item, key, PAGE_SIZE)
    for _ in range(first, last + 1, KEYS):
        located = locate_runs(runs, item, pages, key, RUN, PAGE_SIZE, True)
        key += KEYS
        pages = look_up(page_table, table_stride, item, key, PAGE_SIZE)  # a tile ahead
        for half in gl.static_range(2):
            full, row = pipe.full.index(stage(pipe, n, half)), run_coords(located, lane == 0, 0, True)
            wait_stage(pipe, pipe.empty, n + STAGES, half)  # a new barrier lets this pass for each stage's first tile
            mbarrier.expect(full, (BOXES + half) * RUNS * keys.block_type.nbytes)
            for run in range(runs.per_tile if RUNS > 1 else 1):
                for box in gl.static_range(BOXES + half):
                    coords = row + (half * HALF + box * ROTARY,)
                    if box < BOXES:
                        tma_load(keys, coords, full, latent.index((stage(pipe, n, half) * BOXES + box) * RUNS + run))
                    else:
                        tma_load(keys, coords, full, rotary.index(stage(pipe, n) * RUNS + run))
                row = run_coords(located, lane == run + 1, 0, True)
        n += 1
    return n


@jit
def load_keys(
    pipe: Pipeline, items: ItemIterator, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor,
    table_stride: gl.tensor, PAGE_SIZE: gl.constexpr, CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    for_each_item(_load_item, (pipe, keys, runs, page_table, table_stride, PAGE_SIZE), items, CONFIG)
