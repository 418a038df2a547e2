"""The portable kernels' inner loop: one tile of rows walks over the tiles of keys that it sees, and scores them."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import (
    Place,
    at_place,
    load_operand,
    load_values,
    locate_keys,
    locate_run,
    multiply_keys,
)
from weft_attn.kernels.steps.dropout import kept_pairs
from weft_attn.kernels.steps.masks import apply_tables, leading_spans, read_tables, row_spans, within
from weft_attn.kernels.steps.scores import score
from weft_attn.kernels.steps.tma import Copier, copy_tile
from weft_attn.kernels.tiles.encodings import PLAIN
from weft_attn.kernels.tiles.items import Item, Rows, at_rows


class Scored(NamedTuple):
    """A tile of rows against a tile of keys."""

    k: tl.tuple
    v: tl.tuple
    products: tl.tensor  # of q and k
    scores: tl.tensor  # -inf where a row does not see a key
    kept: tl.tensor | None  # by dropout


class _Tile(NamedTuple):
    """The rows of an item."""

    item: Item
    rows: Rows
    q: tl.tuple


class _Sight(NamedTuple):
    """Each row may see the keys in its [lo, hi), and no row sees one outside [begin, end)."""

    lo: tl.tensor
    hi: tl.tensor
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def _next_run(rows: Rows, lo: tl.tensor, hi: tl.tensor, after: tl.tensor) -> _Sight:
    """The first keys from `after` on that the rows' spans cover without a gap. It is empty if none is left."""
    sees = rows.live & (tl.maximum(lo, after) < hi)
    goes_on = tl.max((within(hi, lo, hi) & sees[:, None]).to(tl.int32), 0) != 0
    end = tl.min(tl.where(sees & ~goes_on, hi, tl.max(tl.where(sees, hi, 0))))
    begin = tl.min(tl.where(sees, lo, end))
    return _Sight(tl.maximum(lo, begin), tl.minimum(hi, end), begin, end)


@triton.jit
def load_q(problem: Problem, rows: Rows) -> tl.tuple:
    """Products are taken in the dtype of q or k, whichever is not 8-bit, and in float16 if both are."""
    starts = at_rows(problem.q, rows)
    if problem.q.encoding == PLAIN:
        q = load_operand(problem.q, starts, rows.live, problem.q.base.dtype.element_ty)
    elif problem.cache.k.encoding == PLAIN:
        q = load_operand(problem.q, starts, rows.live, problem.cache.k.base.dtype.element_ty)
    else:
        q = load_operand(problem.q, starts, rows.live, tl.float16)
    return q


@triton.jit
def _visit(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, tile: _Tile, sight: _Sight,
    start: tl.tensor, EDGE: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Score the key tile at `start`. Unless it is an EDGE, it lies within every row's span.

    A key that no row sees is not loaded. That saves its bytes, and a weight of 0 would not cancel a NaN in it.
    """
    TILING: tl.constexpr = CONFIG.tiling
    key = start + tl.arange(0, TILING.keys)
    live = (key >= sight.begin) & (key < sight.end) if EDGE else tl.full([TILING.keys], True, tl.int1)
    place = locate_keys(problem.cache, pages, tile.item, start, live, TILING)
    if problem.masking.has_tables:
        allowed, bias = read_tables(problem.masking, tile.rows, key, live)
        if EDGE:
            allowed &= within(key, sight.lo, sight.hi)
        live = tl.max(allowed.to(tl.int32), 0) != 0

    k = load_operand(problem.cache.k, at_place(problem.cache.k, place), live, tile.q[0].dtype)
    products = multiply_keys(problem.cache, tile.q, k, place, live, False)
    scores = score(products, problem.scoring, problem.masking.band, tile.item, tile.rows, key)
    if problem.masking.has_tables:
        scores = apply_tables(problem.masking, scores, allowed, bias)
    elif EDGE:
        scores = tl.where(within(key, sight.lo, sight.hi), scores, -float("inf"))

    kept = None if problem.dropout is None else kept_pairs(problem.dropout, tile.rows, key)
    v = load_values(problem.cache, k, place, live, scores.shape[0])
    return STEP(state, problem, Scored(k, v, products, scores, kept), TILING)


@triton.jit
def _visit_copies(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, copier: Copier, tile: _Tile,
    first: tl.tensor, stop: tl.tensor, TILING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Score key tiles that every row sees whole. Each page is looked up a turn early, outside Triton's pipeline."""
    outer, token = locate_run(problem.cache, pages, tile.item, first * TILING.keys, first < stop)
    for index in range(first, stop):
        place = Place(outer, token, tile.item.head // TILING.group, tl.arange(0, TILING.keys))
        k, v, key = copy_tile(copier.k, place), copy_tile(copier.v, place), index * TILING.keys + place.offset
        outer, token = locate_run(problem.cache, pages, tile.item, (index + 1) * TILING.keys, index + 1 < stop)
        products = multiply_keys(problem.cache, tile.q, k, place, True, False)
        scores = score(products, problem.scoring, problem.masking.band, tile.item, tile.rows, key)
        kept = None if problem.dropout is None else kept_pairs(problem.dropout, tile.rows, key)
        state = STEP(state, problem, Scored(k, v, products, scores, kept), TILING)
    return state


@triton.jit
def _visit_all(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, copier: Copier | None, tile: _Tile,
    sight: _Sight, PEELS_MASKED_TILES: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    TILING: tl.constexpr = CONFIG.tiling
    KEYS: tl.constexpr = TILING.keys
    first = sight.begin // KEYS
    stop = tl.where(sight.begin < sight.end, (sight.end + KEYS - 1) // KEYS, first)
    inner_first, inner_count = first, 0
    if PEELS_MASKED_TILES:  # the inner tiles get a loop of their own: a branch around the mask is slower
        inner_first = (tl.max(tl.where(tile.rows.live, sight.lo, 0)) + KEYS - 1) // KEYS
        inner_count = tl.maximum(tl.min(tl.where(tile.rows.live, sight.hi, sight.end)) // KEYS - inner_first, 0)
        inner_stop = inner_first + inner_count
        if copier is not None:
            state = _visit_copies(STEP, state, problem, pages, copier, tile, inner_first, inner_stop, TILING)
        else:
            for index in range(inner_first, inner_stop):
                state = _visit(STEP, state, problem, pages, tile, sight, index * KEYS, False, CONFIG)
    for edge in range(first, stop - inner_count):
        index = tl.where(edge < inner_first, edge, edge + inner_count)
        state = _visit(STEP, state, problem, pages, tile, sight, index * KEYS, True, CONFIG)
    return state


@triton.jit
def _visit_runs(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, copier: Copier | None, tile: _Tile,
    lo: tl.tensor, hi: tl.tensor, PEELS_MASKED_TILES: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Spans may leave gaps between them, which no row sees."""
    done, last = tl.full([], 0, tl.int32), tl.max(tl.where(tile.rows.live & (lo < hi), hi, 0))
    while done < last:
        run = _next_run(tile.rows, lo, hi, done)
        state = _visit_all(STEP, state, problem, pages, copier, tile, run, PEELS_MASKED_TILES, CONFIG)
        done = run.end
    return state


@triton.jit
def walk(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, copier: Copier | None, item: Item,
    rows: Rows, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each tile of the item's keys, `state = STEP(state, problem, scored, tiling)`."""
    tile = _Tile(item, rows, load_q(problem, rows))
    if problem.masking.band.leading is not None:
        lo, hi = leading_spans(problem.masking, item, rows)
        state = _visit_runs(STEP, state, problem, pages, None, tile, lo, hi, False, CONFIG)
    lo, hi = row_spans(problem.masking, item, rows)
    if problem.masking.span_starts is None:
        sight = _Sight(lo, hi, item.begin, item.end)
        state = _visit_all(STEP, state, problem, pages, copier, tile, sight, CONFIG.peels_masked_tiles, CONFIG)
    else:
        state = _visit_runs(STEP, state, problem, pages, copier, tile, lo, hi, CONFIG.peels_masked_tiles, CONFIG)
    return state
