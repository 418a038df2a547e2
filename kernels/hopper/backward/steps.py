"""What the consumers share: from products to their gradients, and from sums to memory."""

from triton.language import PropagateNan

from weft_attn.kernels.hopper.backward.pipeline import Pipeline, load_statistic, read_item
from weft_attn.kernels.hopper.backward.plan import Plan
from weft_attn.kernels.hopper.backward.slots import BASE, DELTA, FIRST_SEEN, SEEN
from weft_attn.kernels.hopper.gluon import fast_tanh, gl, jit, pack, product_layout, warpgroup_mma, warpgroup_mma_wait
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.scores import Scoring
from weft_attn.kernels.steps.softmax import LOG2_E
from weft_attn.kernels.tiles.views import View, row_starts, store_rows

_KEEP_NAN = gl.constexpr(PropagateNan.ALL)


@jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS))


@jit
def zero_sums(tiles: gl.tuple) -> gl.tuple:
    """A gradient of 64 tokens, in the column tiles of these buffers."""
    return [zeros(tile.shape[2]) for tile in tiles]


@jit
def as_operand(tile: gl.tensor, sums: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The left operand of a product that adds to `sums`."""
    return gl.convert_layout(tile.to(DTYPE), gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)


@jit
def start_product(left: gl.tuple, right: gl.tuple) -> gl.tensor:
    """Each token of `left` times each of `right`. Both come in column tiles."""
    products = zeros(right[0].shape[0])
    for i in gl.static_range(len(left)):
        products = warpgroup_mma(left[i], right[i].permute((1, 0)), products, use_acc=i > 0, is_async=True)
    return products


@jit
def accumulate(sums: gl.tuple, factors: gl.tensor, tiles: gl.tuple) -> gl.tuple:
    """sums + factors @ tiles."""
    left = as_operand(factors, sums[0], tiles[0].dtype)
    first = warpgroup_mma(left, tiles[0], sums[0], is_async=True)
    if len(sums) == 1:
        return (warpgroup_mma_wait(0, deps=[first, left])[0],)
    else:
        rest = warpgroup_mma(as_operand(left, sums[1], left.dtype), tiles[1], sums[1], is_async=True)
        first, rest, _ = warpgroup_mma_wait(0, deps=[first, rest, left])
        return first, rest


@jit
def weigh(
    products: gl.tensor, base: gl.tensor, seen: gl.tensor | None, scoring: Scoring
) -> tuple[gl.tensor, gl.tensor]:
    """The weights, and their slopes: those times the softcap's derivative.

    Tiles with huge scores count as masked, which caps weights at 1: one that rounds the other way would overflow.
    """
    scores, unit = products, scoring.scale * LOG2_E
    if scoring.softcap is not None:
        scores, unit = fast_tanh(products * (scoring.scale / scoring.softcap)), scoring.softcap * LOG2_E
    exponents = gl.fma(scores, unit, -base)
    if seen is not None:
        exponents = gl.where(seen, gl.minimum(exponents, 0.0, _KEEP_NAN), -float("inf"))
    weights = gl.exp2(exponents)
    return weights, weights if scoring.softcap is None else weights * (1.0 - scores * scores)


@jit
def dproducts(slopes: gl.tensor, d_weights: gl.tensor, delta: gl.tensor, problem: Problem) -> gl.tensor:
    """The gradient of the products, but for their scale."""
    if problem.result.gain is not None:
        d_weights *= problem.result.gain
    return slopes * (d_weights - delta)


@jit
def _by_row(pipe: Pipeline, n: gl.tensor, WHICH: gl.constexpr, tile: gl.tensor) -> gl.tensor:
    bits = load_statistic(pipe, n, WHICH, gl.SliceLayout(0, tile.type.layout))[None, :]
    return bits.to(gl.float32 if WHICH == BASE or WHICH == DELTA else gl.uint32, bitcast=True)


@jit
def step_deltas(pipe: Pipeline, n: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return _by_row(pipe, n, DELTA, tile)


@jit
def weigh_step(
    products: gl.tensor, pipe: Pipeline, n: gl.tensor, start: gl.tensor, masked: gl.tensor, scoring: Scoring
) -> tuple[gl.tensor, gl.tensor]:
    """`weigh` for the keys from `start` on, by step n's rows. The weights come packed."""
    if masked:
        key = (start + gl.arange(0, 64, gl.SliceLayout(1, products.type.layout))).to(gl.uint32)[:, None]
        seen = key - _by_row(pipe, n, FIRST_SEEN, products) < _by_row(pipe, n, SEEN, products)
        weights, slopes = weigh(products, _by_row(pipe, n, BASE, products), seen, scoring)
        packed = pack(weights, pipe.q[0].dtype)
    else:
        weights, slopes = weigh(products, _by_row(pipe, n, BASE, products), None, scoring)
        packed = pack(weights, pipe.q[0].dtype)
    return packed, slopes


@jit
def store_sums(
    gradient: View, sums: gl.tuple, factor: gl.tensor | None, request: gl.tensor, first: gl.tensor, count: gl.tensor,
    head: gl.tensor,
) -> None:  # fmt: skip
    """Those of `count` tokens from `first` on. Threads first trade columns, so that their stores fill whole sectors."""
    for i in gl.static_range(len(sums)):
        rounded = (sums[i] if factor is None else sums[i] * factor).to(gradient.base.dtype.element_ty)
        if rounded.dtype != gl.float32:
            rounded = gl.convert_layout(rounded, gl.DotOperandLayout(0, sums[i].type.layout, 4))
        token = gl.arange(0, 64, gl.SliceLayout(1, rounded.type.layout))
        column = i * sums[0].shape[1] + gl.arange(0, rounded.shape[1], gl.SliceLayout(0, rounded.type.layout))
        store_rows(gradient, row_starts(gradient, request, first + token, head), column, rounded, token < count)


@jit
def store_item(
    gradient: View, sums: gl.tuple, factor: gl.tensor | None, plan: Plan, item: gl.tensor, FIRST: gl.constexpr,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    """The sums of 64 of an item's keys, from FIRST on. Reading it again is cheaper than holding registers."""
    tile, kv_head = read_item(plan, item, TILING)
    store_sums(gradient, sums, factor, tile.request, tile.first_key + tile.start + FIRST, tile.keys - FIRST, kv_head)
