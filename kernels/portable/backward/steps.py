"""What the backward kernels share: from a tile's scores to their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.portable.mainloop import Scored
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import load_values, multiply_keys
from weft_attn.kernels.steps.dropout import kept_pairs
from weft_attn.kernels.steps.keys import Place, at_place, key_positions, locate_run
from weft_attn.kernels.steps.masks import Masking, apply_tables, leading_spans, read_tables, row_spans, within
from weft_attn.kernels.steps.products import load_operand, multiply
from weft_attn.kernels.steps.scores import score, softcap_slope
from weft_attn.kernels.steps.statistics import RowStats
from weft_attn.kernels.tiles.items import Item, Rows

_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


class Keys(NamedTuple):
    """The resident tile of keys."""

    start: tl.tensor
    key: tl.tensor
    live: tl.tensor
    place: Place
    k: tl.tuple
    v: tl.tuple


@triton.jit
def load_keys(problem: Problem, item: Item, start: tl.tensor, TILING: tl.constexpr) -> Keys:
    """These keys are resident in a loop, which has no registers for offsets that are kept apart."""
    key = key_positions(start, TILING)
    live = key < item.keys
    outer, token = locate_run(None, item, key, None, problem.cache.page_size)
    place = Place(outer, token, item.head // TILING.group, key * 0)
    k = load_operand(problem.cache.k, at_place(problem.cache.k, place), live, problem.q.base.dtype.element_ty)
    return Keys(start, key, live, place, k, load_values(problem.cache, k, place, live, TILING.rows))


@triton.jit
def _in_spans(masking: Masking, item: Item, rows: Rows, key: tl.tensor) -> tl.tensor:
    seen = within(key, *row_spans(masking, item, rows))
    if masking.band.leading is not None:
        seen |= within(key, *leading_spans(masking, item, rows))
    return seen


@triton.jit
def spans_meet(masking: Masking, item: Item, rows: Rows, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each row, whether its spans hold any of the keys [begin, end)."""
    lo, hi = row_spans(masking, item, rows)
    meets = tl.maximum(lo, begin) < tl.minimum(hi, end)
    if masking.band.leading is not None:
        lo, hi = leading_spans(masking, item, rows)
        meets |= tl.maximum(lo, begin) < tl.minimum(hi, end)
    return meets


@triton.jit
def rows_that_see(masking: Masking, item: Item, rows: Rows, keys: Keys, MASKED: tl.constexpr) -> Rows:
    """Of rows whose band meets the keys. Another's q may hold NaN, which a gradient of 0 does not cancel."""
    live = rows.live
    if masking.has_tables:
        allowed, _ = read_tables(masking, rows, keys.key, keys.live)
        if MASKED:
            allowed &= _in_spans(masking, item, rows, keys.key)
        live = tl.max(allowed.to(tl.int32), 1) != 0
    elif masking.span_starts is not None:
        live &= spans_meet(masking, item, rows, keys.start, keys.start + keys.key.shape[0])
    return Rows(rows.request, rows.first_row, rows.token, rows.head, live)


@triton.jit
def rescore(
    problem: Problem, item: Item, rows: Rows, q: tl.tuple, keys: Keys, MASKED: tl.constexpr, SWAPPED: tl.constexpr
) -> Scored:
    """Score keys that are already loaded. Unless the tile is MASKED, every live row's span holds them all."""
    products = multiply_keys(problem.cache, q, keys.k, keys.place, keys.live, SWAPPED)
    scores = score(products, problem.scoring, problem.masking.band, item, rows, keys.key)
    if problem.masking.has_tables:
        allowed, bias = read_tables(problem.masking, rows, keys.key, keys.live)
        scores = apply_tables(problem.masking, scores, allowed, bias)
    if MASKED:
        scores = tl.where(_in_spans(problem.masking, item, rows, keys.key), scores, -float("inf"))
    kept = True if problem.dropout is None else kept_pairs(problem.dropout, rows, keys.key)  # 3.6 returns no None
    return Scored(keys.k, keys.v, products, scores, kept)


@triton.jit
def dsoftmax(
    problem: Problem, tile: Scored, stats: RowStats, CAPPED: tl.constexpr, SWAPPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout kept, and the gradient of the scores.

    Huge scores need their weights CAPPED at 1: one that rounds the other way this time would overflow.
    """
    exponents = tile.scores * problem.scoring.unit - stats.base[:, None]
    weights = tl.exp2(tl.minimum(exponents, 0.0, _KEEP_NAN) if CAPPED else exponents)
    if problem.masking.bias is not None:
        weights *= stats.norm[:, None]
    survivors, d_weights = weights, multiply(stats.d_out, tl.trans(tile.v[0]), None, SWAPPED)
    if problem.result.gain is not None:
        d_weights *= problem.result.gain
    if problem.dropout is not None:
        survivors, d_weights = tl.where(tile.kept, weights, 0.0), tl.where(tile.kept, d_weights, 0.0)
    return survivors, weights * (d_weights - stats.delta[:, None])


@triton.jit
def where_seen(tile: Scored, gradient: tl.tensor) -> tl.tensor:
    """A hidden key may hold NaN, which its weight of 0 does not cancel."""
    return tl.where(tile.scores == -float("inf"), 0.0, gradient)


@triton.jit
def dproducts(problem: Problem, tile: Scored, d_scores: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """The gradient of the products, but for their scale."""
    if problem.scoring.softcap is not None:
        d_scores *= softcap_slope(tile.products, problem.scoring)
    return where_seen(tile, d_scores) if MASKED or problem.masking.has_tables else d_scores
