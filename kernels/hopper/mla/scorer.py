"""The warpgroup that multiplies q with each key tile, and turns the scores into weights."""

from weft_attn.kernels.hopper.gluon import (
    async_copy,
    async_load,
    constexpr_function,
    fence_async_shared,
    gl,
    jit,
    product_layout,
    sync_warps,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.masks import apply_band
from weft_attn.kernels.hopper.mla.fp8 import adapt_query, multiply_converted
from weft_attn.kernels.hopper.mla.items import ItemIterator, for_each_item, tile_span
from weft_attn.kernels.hopper.mla.pipeline import (
    HALF,
    KEYS,
    LATENT,
    ROTARY,
    ROWS,
    Pipeline,
    Query,
    arrive_stage,
    stage,
    wait_stage,
)
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.prefixes import Sharing, gather_members
from weft_attn.kernels.steps.scores import head_scales
from weft_attn.kernels.steps.softmax import exponentiate
from weft_attn.kernels.tiles.items import Item, Rows, at_rows, item_rows
from weft_attn.kernels.tiles.views import View


@constexpr_function
def _scores_layout(rows: int, bits: int, transposed: bool) -> gl.NVMMADistributedLayout | gl.BlockedLayout:
    if not transposed:
        return product_layout(KEYS.value, bits)
    return gl.BlockedLayout([1, 8], [4, 8] if rows == 16 else [8, 4], [4, 1], [1, 0])


@constexpr_function
def _copies(bits: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 128 // bits], [64 // bits, bits // 2], [4, 1], [1, 0])


@jit
def _load_query(query: Query, q: View, rows: Rows, COPIES: gl.constexpr) -> None:
    starts, live = at_rows(q, rows).to(gl.pointer_type(query.rotary.dtype))[:, None], rows.live[:, None]
    latent = gl.arange(0, HALF, gl.SliceLayout(0, COPIES))[None, :]
    rotary = gl.arange(LATENT, LATENT + ROTARY, gl.SliceLayout(0, COPIES))[None, :]
    for half in gl.static_range(2):
        async_load(query.latent.index(half), starts + half * HALF + latent, live)
    async_load(query.rotary, starts + rotary, live)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()


@jit
def _multiply(query: Query, pipe: Pipeline, n: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    products = gl.zeros([ROWS, KEYS], gl.float32, LAYOUT)
    zero = n >> 31  # or the compiler keeps all of q's descriptors in registers, and spills
    for half in gl.static_range(2):
        wait_stage(pipe, pipe.full, n, half)
        keys = pipe.latent.index(stage(pipe, n, half)).permute((1, 0))
        products = warpgroup_mma(query.latent.index(zero + half), keys, products, use_acc=half > 0, is_async=True)
    products = warpgroup_mma(query.rotary, pipe.rotary.index(stage(pipe, n)).permute((1, 0)), products, is_async=True)
    return warpgroup_mma_wait(0, deps=[products])


@jit
def _score_item(
    pipe: Pipeline, query: Query, problem: Problem, item: Item, n: gl.tensor,
    sharing: Sharing | None, SHARED: gl.constexpr, TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A shared item has whole key tiles, which all its rows see."""
    Q_BITS: gl.constexpr = query.rotary.dtype.primitive_bitwidth
    CONVERTS: gl.constexpr = query.rotary.dtype != pipe.rotary.dtype
    HEIGHT: gl.constexpr = TILING.rows if CONVERTS else ROWS
    SCORES: gl.constexpr = _scores_layout(HEIGHT, Q_BITS, CONVERTS)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, _copies(Q_BITS)))
    rows = gather_members(sharing, item, row, TILING)[1] if SHARED else item_rows(item, row, TILING)
    _load_query(query, problem.q, rows, _copies(Q_BITS))
    scored = item_rows(item, gl.arange(0, HEIGHT, gl.SliceLayout(1, SCORES)), TILING)
    unit = problem.scoring.unit * head_scales(
        problem.scoring, problem.cache.k_scale, scored.head, scored.live, TILING.group
    )
    if CONVERTS:
        unit = gl.maximum(unit * gl.convert_layout(adapt_query(query, HEIGHT), gl.SliceLayout(1, SCORES)), 2.0**-126)
        fence_async_shared()
        sync_warps()
    row_sum = gl.zeros([HEIGHT], gl.float32, gl.SliceLayout(1, SCORES))
    row_max = row_sum - float("inf")
    first, last = tile_span(pipe, item)
    for start in range(first, last + 1, KEYS):
        if CONVERTS:
            products = gl.convert_layout(multiply_converted(query, pipe, n, HEIGHT).permute(1, 0), SCORES)
        else:
            products = _multiply(query, pipe, n, SCORES)
        if not SHARED:
            products = apply_band(products, problem.masking.band, item, item.queries - 1, start, TILING)
        row_max, weights, rescale = exponentiate(row_max, products, unit)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        sync_warps()  # all have read the rotary columns
        pipe.weights.index(stage(pipe, n)).slice(0, HEIGHT).store(weights.to(pipe.weights.dtype))
        pipe.rescales.index(stage(pipe, n)).slice(0, HEIGHT).store(rescale)
        if start == last:
            pipe.row_maxes.index(stage(pipe, n)).slice(0, HEIGHT).store(row_max)
            pipe.row_sums.index(stage(pipe, n)).slice(0, HEIGHT).store(row_sum)
        fence_async_shared()
        arrive_stage(pipe, pipe.scored, n)
        n += 1
    return n


@jit
def score_keys(pipe: Pipeline, query: Query, items: ItemIterator, problem: Problem, CONFIG: gl.constexpr) -> None:
    for_each_item(_score_item, (pipe, query, problem), items, CONFIG)
