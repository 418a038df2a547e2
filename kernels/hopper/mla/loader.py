"""The warp that copies key tiles into the stages."""

from weft_attn.kernels.hopper.descriptors import Runs, run_corner
from weft_attn.kernels.hopper.gluon import as_boxes, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.mla.items import Tour, take_items, tile_span
from weft_attn.kernels.hopper.mla.pipeline import HALF, KEYS, ROTARY, Stages, await_step, slot
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.tiles.items import Item


@jit
def _load_item(
    stages: Stages, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor, table_stride: gl.tensor,
    PAGE_SIZE: gl.constexpr, item: Item, n: gl.tensor, sharing: Sharing | None, SHARED: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Copy each tile in runs that never cross a page, and in bands of as many columns as the swizzle takes."""
    RUN: gl.constexpr = keys.block_shape[3]
    RUNS: gl.constexpr = KEYS // RUN
    BANDS: gl.constexpr = HALF // ROTARY
    latent, rotary = as_boxes(stages.latent, 4 * BANDS * RUNS, keys), as_boxes(stages.rotary, 2 * RUNS, keys)
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    pages = page_table + item.request.to(gl.int64) * table_stride
    first, last = tile_span(item)
    for start in range(first, last + 1, KEYS):
        key = start + lane % RUNS * RUN
        page = gl.load(pages + key // PAGE_SIZE, key < item.end, 0).to(gl.int32)
        for side in gl.static_range(2):
            loaded = stages.loaded.index(slot(n, side))
            await_step(stages.free, n + 2, side)  # a new barrier lets this pass for the first two tiles
            mbarrier.expect(loaded, (BANDS + side) * RUNS * keys.block_type.nbytes)
            for run in range(runs.per_tile if RUNS > 1 else 1):
                token = start + run * RUN
                rows = gl.where(token + RUN > item.begin, gl.minimum(gl.maximum(item.end - token, 0), RUN), 0)
                outer = gl.max(gl.where(lane == run, page, 0), 0)
                for band in gl.static_range(BANDS + side):
                    corner = run_corner(runs, outer, token % PAGE_SIZE, rows, 0, side * HALF + band * ROTARY)
                    if band < BANDS:
                        tma_load(keys, corner, loaded, latent.index((slot(n, side) * BANDS + band) * RUNS + run))
                    else:
                        tma_load(keys, corner, loaded, rotary.index((n & 1) * RUNS + run))
        n += 1
    return n


@jit
def load_keys(
    stages: Stages, tour: Tour, keys: tma.tensor_descriptor, runs: Runs, page_table: gl.tensor,
    table_stride: gl.tensor, PAGE_SIZE: gl.constexpr, CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    take_items(_load_item, (stages, keys, runs, page_table, table_stride, PAGE_SIZE), tour, CONFIG)
