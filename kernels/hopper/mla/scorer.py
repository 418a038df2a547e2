"""The warpgroup that multiplies q with each key tile, and turns the scores into weights."""

from weft_attn.kernels.hopper.gluon import (
    Shared,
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
from weft_attn.kernels.tiles.items import Item, at_rows, item_rows


@constexpr_function
def scores_layout(rows: int, bits: int, transposed: bool) -> gl.NVMMADistributedLayout | gl.BlockedLayout:
    if not transposed:
        return product_layout(KEYS.value, bits)
    return gl.BlockedLayout([1, 8], [4, 8] if rows == 16 else [8, 4], [4, 1], [1, 0])


@constexpr_function
def copy_layout(bits: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 128 // bits], [64 // bits, bits // 2], [4, 1], [1, 0])


@jit
def load_query(
    query: Query, starts: gl.tensor, rotary_starts: gl.tensor, live: gl.tensor, COPIES: gl.constexpr
) -> None:
    POINTER: gl.constexpr = gl.pointer_type(query.latent.dtype)
    for half in gl.static_range(2):
        column = gl.arange(half * HALF, (half + 1) * HALF, gl.SliceLayout(0, COPIES))
        async_load(query.latent.index(half), starts.to(POINTER)[:, None] + column[None, :], live[:, None])
    if query.rotary is not None:
        column = gl.arange(0, ROTARY, gl.SliceLayout(0, COPIES))
        async_load(query.rotary, rotary_starts.to(POINTER)[:, None] + column[None, :], live[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()


@jit
def row_units(
    problem: Problem, item: Item, SCORES: gl.constexpr, HEIGHT: gl.constexpr, TILING: gl.constexpr
) -> gl.tensor:
    """What puts each row's products in base 2."""
    rows = item_rows(item, gl.arange(0, HEIGHT, gl.SliceLayout(1, SCORES)), TILING)
    return problem.scoring.unit * head_scales(
        problem.scoring, problem.cache.k_scale, rows.head, rows.live, TILING.group
    )


@jit
def _add_products(q: Shared, keys: Shared, products: gl.tensor, ADDS: gl.constexpr) -> gl.tensor:
    if q.shape[0] < ROWS:
        return warpgroup_mma(keys, q.permute((1, 0)), products, use_acc=ADDS, is_async=True)
    else:
        return warpgroup_mma(q, keys.permute((1, 0)), products, use_acc=ADDS, is_async=True)


@jit
def multiply(query: Query, pipe: Pipeline, n: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    """The [rows, KEYS] products. Those of a low query are taken transposed, since an instruction has 64 rows."""
    HEIGHT: gl.constexpr = query.latent.shape[1]
    products = gl.zeros([ROWS, HEIGHT], gl.float32, product_layout(HEIGHT) if HEIGHT < ROWS else SCORES)
    zero = n >> 31  # or the compiler keeps all of q's descriptors in registers, and spills
    for half in gl.static_range(2):
        wait_stage(pipe, pipe.full, n, half)
        keys = pipe.latent.index(stage(pipe, n, half))
        products = _add_products(query.latent.index(zero + half), keys, products, half > 0)
    if query.rotary is not None:
        products = _add_products(query.rotary, pipe.rotary.index(stage(pipe, n)), products, True)
    products = warpgroup_mma_wait(0, deps=[products])
    return gl.convert_layout(products.permute(1, 0), SCORES) if HEIGHT < ROWS else products


@jit
def hand_over(
    pipe: Pipeline, n: gl.tensor, weights: gl.tensor, rescale: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor,
    is_last: gl.tensor,
) -> None:  # fmt: skip
    """Give a tile's weights to the accumulator."""
    HEIGHT: gl.constexpr = weights.shape[0]
    sync_warps()  # all have read the rotary columns
    pipe.weights.index(stage(pipe, n)).slice(0, HEIGHT).store(weights.to(pipe.weights.dtype))
    pipe.rescales.index(stage(pipe, n)).slice(0, HEIGHT).store(rescale)
    if is_last:
        pipe.row_maxes.index(stage(pipe, n)).slice(0, HEIGHT).store(row_max)
        pipe.row_sums.index(stage(pipe, n)).slice(0, HEIGHT).store(row_sum)
    fence_async_shared()
    arrive_stage(pipe, pipe.scored, n)


@jit
def _score_item(
    pipe: Pipeline, query: Query, problem: Problem, item: Item, n: gl.tensor,
    sharing: Sharing | None, SHARED: gl.constexpr, TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A shared item has whole key tiles, which all its rows see."""
    Q_BITS: gl.constexpr = query.latent.dtype.primitive_bitwidth
    CONVERTS: gl.constexpr = query.latent.dtype != pipe.latent.dtype
    HEIGHT: gl.constexpr = TILING.rows if CONVERTS else ROWS
    SCORES: gl.constexpr = scores_layout(HEIGHT, Q_BITS, CONVERTS)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, copy_layout(Q_BITS)))
    rows = gather_members(sharing, item, row, TILING)[1] if SHARED else item_rows(item, row, TILING)
    starts = at_rows(problem.q, rows)
    load_query(query, starts, starts + LATENT, rows.live, copy_layout(Q_BITS))
    unit = row_units(problem, item, SCORES, HEIGHT, TILING)
    if CONVERTS:
        unit = adapt_query(query, unit)
    row_sum = gl.zeros([HEIGHT], gl.float32, gl.SliceLayout(1, SCORES))
    row_max = row_sum - float("inf")
    first, last = tile_span(pipe, item)
    for start in range(first, last + 1, KEYS):
        if CONVERTS:
            products = gl.convert_layout(multiply_converted(query, pipe, n, HEIGHT).permute(1, 0), SCORES)
        else:
            products = multiply(query, pipe, n, SCORES)
        if not SHARED:
            products = apply_band(products, problem.masking.band, item, item.queries - 1, start, TILING)
        row_max, weights, rescale = exponentiate(row_max, products, unit)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        hand_over(pipe, n, weights, rescale, row_max, row_sum, start == last)
        n += 1
    return n


@jit
def score_keys(pipe: Pipeline, query: Query, items: ItemIterator, problem: Problem, CONFIG: gl.constexpr) -> None:
    for_each_item(_score_item, (pipe, query, problem), items, CONFIG)
