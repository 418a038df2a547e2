"""What the backward kernels share: from a tile's scores to their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels._cache import Place, at_place, load_operand, load_values, multiply_keys
from weft_attn.kernels._dropout import kept_pairs
from weft_attn.kernels._masks import leading_spans, read_tables, row_spans, within
from weft_attn.kernels._products import multiply
from weft_attn.kernels._scores import add_bias, score, score_unit, softcap_slope
from weft_attn.kernels._views import Table, View, column_tiles, load_columns, store_rows
from weft_attn.kernels._walk import Problem, Scored
from weft_attn.kernels._work import Item, Rows, at_rows


class Upstream(NamedTuple):
    """The output's gradient, and the float32 notes on each row that the query kernel leaves for the others."""

    d_out: View
    deltas: Table  # the mean of the weights' gradients, less the gradient of the log-sum-exp
    bases: Table  # a weight is 2 ** (score - base)
    norms: Table | None  # times this, under a bias: a huge one leaves a log-sum-exp no digits for the total


class Notes(NamedTuple):
    """A tile of rows of `Upstream`."""

    d_out: tl.tensor
    delta: tl.tensor
    base: tl.tensor
    norm: tl.tensor


class Keys(NamedTuple):
    """A tile of keys, which stays while rows pass by."""

    key: tl.tensor
    live: tl.tensor
    place: Place
    k: tl.tuple
    v: tl.tuple


@triton.jit
def load_rows(view: View, rows: Rows) -> tl.tensor:
    return load_columns(view, at_rows(view, rows), rows.live, 0, view.padded)


@triton.jit
def load_notes(upstream: Upstream, rows: Rows) -> Notes:
    """A row that is not live has a zero q, output gradient and delta, and so adds nothing."""
    delta = tl.load(at_rows(upstream.deltas, rows), rows.live, 0.0)
    base = tl.load(at_rows(upstream.bases, rows), rows.live, 0.0)
    norm = base if upstream.norms is None else tl.load(at_rows(upstream.norms, rows), rows.live, 0.0)
    return Notes(load_rows(upstream.d_out, rows), delta, base, norm)


@triton.jit
def load_keys(problem: Problem, item: Item, start: tl.tensor, TILING: tl.constexpr) -> Keys:
    """These keys stay through a loop, which has no registers for offsets that are kept apart."""
    key = start + tl.arange(0, TILING.keys)
    live, place = key < item.keys, Place(item.request, item.first_key + key, item.head // TILING.group, key * 0)
    k = load_operand(problem.cache.k, at_place(problem.cache.k, place), live, problem.q.base.dtype.element_ty)
    return Keys(key, live, place, k, load_values(problem.cache, k, place, live, TILING.rows))


@triton.jit
def rescore(
    problem: Problem, item: Item, rows: Rows, q: tl.tuple, keys: Keys, EDGE: tl.constexpr, SWAPPED: tl.constexpr
) -> Scored:
    """Score keys that are already loaded. Unless this is an EDGE, every live row's span holds them all."""
    products = multiply_keys(problem.cache, q, keys.k, keys.place, keys.live, SWAPPED)
    scores = score(products, problem.scoring, problem.masking.band, item, rows, keys.key)
    if problem.masking.has_tables:
        allowed, bias = read_tables(problem.masking, rows, keys.key, keys.live)
        scores = tl.where(allowed, add_bias(scores, bias), -float("inf"))
    if EDGE:
        seen = within(keys.key, *row_spans(problem.masking, item, rows))
        if problem.masking.band.leading is not None:
            seen |= within(keys.key, *leading_spans(problem.masking, item, rows))
        scores = tl.where(seen, scores, -float("inf"))
    kept = True if problem.dropout is None else kept_pairs(problem.dropout, rows, keys.key)  # 3.6 returns no None
    return Scored(keys.k, keys.v, products, scores, kept)


@triton.jit
def differentiate(problem: Problem, tile: Scored, notes: Notes, SWAPPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout kept, and the gradient of the scores."""
    if problem.masking.bias is None:
        weights = tl.exp2(tile.scores * score_unit(problem.scoring) - notes.base[:, None])
    else:  # beside a huge bias, a product that rounds the other way this time would overflow
        weights = tl.exp2(tl.minimum(tile.scores - notes.base[:, None], 0.0)) * notes.norm[:, None]
    survivors, d_weights = weights, multiply(notes.d_out, tl.trans(tile.v[0]), None, SWAPPED)
    if problem.result.gain is not None:
        d_weights *= problem.result.gain
    if problem.dropout is not None:
        survivors, d_weights = tl.where(tile.kept, weights, 0.0), tl.where(tile.kept, d_weights, 0.0)
    return survivors, weights * (d_weights - notes.delta[:, None])


@triton.jit
def through_softcap(problem: Problem, tile: Scored, d_scores: tl.tensor) -> tl.tensor:
    """The gradient of the products, but for their scale."""
    return d_scores if problem.scoring.softcap is None else d_scores * softcap_slope(tile.products, problem.scoring)


@triton.jit
def where_seen(tile: Scored, gradient: tl.tensor) -> tl.tensor:
    """A hidden key may hold NaN, which its weight of 0 does not cancel."""
    return tl.where(tile.scores == -float("inf"), 0.0, gradient)


@triton.jit
def zero_operand(view: View, ROWS: tl.constexpr) -> tl.tuple:
    """A gradient of q or k, in the column tiles of `load_operand`."""
    WIDTHS: tl.constexpr = column_tiles(view.width, view.padded)
    tiles: tl.tuple = (tl.full([ROWS, WIDTHS[0]], 0.0, tl.float32),)
    if WIDTHS[1] != 0:
        tiles += (tl.full([ROWS, WIDTHS[1]], 0.0, tl.float32),)
    return tiles


@triton.jit
def add_to_operand(gradient: tl.tuple, factors: tl.tensor, other: tl.tuple) -> tl.tuple:
    """gradient + factors @ other."""
    sums: tl.tuple = ()
    for i in tl.static_range(len(other)):
        sums += (multiply(factors.to(other[i].dtype), other[i], gradient[i], False),)
    return sums


@triton.jit
def store_operand(view: View, starts: tl.tensor, gradient: tl.tuple, scale: tl.tensor, live: tl.tensor) -> None:
    for i in tl.static_range(len(gradient)):
        column = tl.arange(0, gradient[i].shape[1]) + i * gradient[0].shape[1]
        store_rows(view, starts, column, gradient[i] * scale, live)
