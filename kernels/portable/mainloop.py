"""The portable kernels' mainloop: one tile of rows stays resident, and scores each tile of keys that it sees."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import load_keys, load_values, multiply_keys
from weft_attn.kernels.steps.dropout import kept_pairs
from weft_attn.kernels.steps.keys import Place, key_positions, locate_keys, locate_run
from weft_attn.kernels.steps.masks import apply_tables, leading_spans, read_tables, row_spans, within
from weft_attn.kernels.steps.planes import query_planes
from weft_attn.kernels.steps.products import load_operand
from weft_attn.kernels.steps.scores import score
from weft_attn.kernels.steps.tma import Descriptors, tma_load_tile
from weft_attn.kernels.tiles.formats import PLAIN, has_nibbles
from weft_attn.kernels.tiles.items import Item, Rows, at_rows
from weft_attn.kernels.tiles.views import load_columns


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


class _KeyRange(NamedTuple):
    """Each row may see the keys in its [lo, hi), and no row sees one outside [begin, end)."""

    lo: tl.tensor
    hi: tl.tensor
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def _next_range(rows: Rows, lo: tl.tensor, hi: tl.tensor, after: tl.tensor) -> _KeyRange:
    """The first keys from `after` on that the rows' spans cover without a gap. It is empty if none is left."""
    sees = rows.live & (tl.maximum(lo, after) < hi)
    goes_on = tl.max((within(hi, lo, hi) & sees[:, None]).to(tl.int32), 0) != 0
    end = tl.min(tl.where(sees & ~goes_on, hi, tl.max(tl.where(sees, hi, 0))))
    begin = tl.min(tl.where(sees, lo, end))
    return _KeyRange(tl.maximum(lo, begin), tl.minimum(hi, end), begin, end)


@triton.jit
def load_q(problem: Problem, rows: Rows) -> tl.tuple:
    """Products are taken in the dtype of q or k, whichever is not 8-bit, and in float16 if both are."""
    K_DTYPE: tl.constexpr = problem.cache.k.base.dtype.element_ty if problem.cache.k.encoding == PLAIN else tl.float16
    DTYPE: tl.constexpr = problem.q.base.dtype.element_ty if problem.q.encoding == PLAIN else K_DTYPE
    starts = at_rows(problem.q, rows)
    if has_nibbles(problem.cache.k.encoding):
        return query_planes(problem.cache.k, load_columns(problem.q, starts, rows.live, 0, problem.q.padded))
    else:
        return load_operand(problem.q, starts, rows.live, DTYPE)


@triton.jit
def _step_tile(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, tile: _Tile, keys: _KeyRange,
    start: tl.tensor, MASKED: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Score the key tile at `start`. Unless it is MASKED, it lies within every row's span.

    A key that no row sees is not loaded. That saves its bytes, and a weight of 0 would not cancel a NaN in it.
    """
    TILING: tl.constexpr = CONFIG.tiling
    key = key_positions(start, TILING)
    live = (key >= keys.begin) & (key < keys.end) if MASKED else tl.full([TILING.keys], True, tl.int1)
    place = locate_keys(pages, tile.item, start, live, problem.cache.page_size, TILING)
    if problem.masking.has_tables:
        allowed, bias = read_tables(problem.masking, tile.rows, key, live)
        if MASKED:
            allowed &= within(key, keys.lo, keys.hi)
        live = tl.max(allowed.to(tl.int32), 0) != 0

    k = load_keys(problem.cache, tile.q, place, live)
    products = multiply_keys(problem.cache, tile.q, k, place, live, False)
    scores = score(products, problem.scoring, problem.masking.band, tile.item, tile.rows, key)
    if problem.masking.has_tables:
        scores = apply_tables(problem.masking, scores, allowed, bias)
    elif MASKED:
        scores = tl.where(within(key, keys.lo, keys.hi), scores, -float("inf"))

    kept = None if problem.dropout is None else kept_pairs(problem.dropout, tile.rows, key)
    v = load_values(problem.cache, k, place, live, scores.shape[0])
    return STEP(state, problem, Scored(k, v, products, scores, kept), TILING)


@triton.jit
def _loop_tma(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, tma: Descriptors, tile: _Tile,
    first: tl.tensor, stop: tl.tensor, TILING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Score unmasked key tiles. Each page is looked up an iteration early, outside Triton's pipeline."""
    PAGE_SIZE: tl.constexpr = problem.cache.page_size
    outer, token = locate_run(pages, tile.item, first * TILING.keys, first < stop, PAGE_SIZE)
    for index in range(first, stop):
        place = Place(outer, token, tile.item.head // TILING.group, tl.arange(0, TILING.keys))
        k, v = tma_load_tile(tma.k, place), tma_load_tile(tma.v, place)
        key = key_positions(index * TILING.keys, TILING)
        outer, token = locate_run(pages, tile.item, (index + 1) * TILING.keys, index + 1 < stop, PAGE_SIZE)
        products = multiply_keys(problem.cache, tile.q, k, place, True, False)
        scores = score(products, problem.scoring, problem.masking.band, tile.item, tile.rows, key)
        kept = None if problem.dropout is None else kept_pairs(problem.dropout, tile.rows, key)
        state = STEP(state, problem, Scored(k, v, products, scores, kept), TILING)
    return state


@triton.jit
def _loop_range(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, tma: Descriptors | None,
    tile: _Tile, keys: _KeyRange, PEELS_MASKED_TILES: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    TILING: tl.constexpr = CONFIG.tiling
    KEYS: tl.constexpr = TILING.keys
    first = keys.begin // KEYS
    stop = tl.where(keys.begin < keys.end, (keys.end + KEYS - 1) // KEYS, first)
    unmasked_first, unmasked = first, 0
    if PEELS_MASKED_TILES:  # the unmasked tiles get a loop of their own: a branch around the mask is slower
        unmasked_first = (tl.max(tl.where(tile.rows.live, keys.lo, 0)) + KEYS - 1) // KEYS
        unmasked = tl.maximum(tl.min(tl.where(tile.rows.live, keys.hi, keys.end)) // KEYS - unmasked_first, 0)
        unmasked_stop = unmasked_first + unmasked
        if tma is not None:
            state = _loop_tma(STEP, state, problem, pages, tma, tile, unmasked_first, unmasked_stop, TILING)
        else:
            for index in range(unmasked_first, unmasked_stop):
                state = _step_tile(STEP, state, problem, pages, tile, keys, index * KEYS, False, CONFIG)
    for masked in range(first, stop - unmasked):
        index = tl.where(masked < unmasked_first, masked, masked + unmasked)
        if TILING.segment:  # last first, as the Hopper kernel goes. No tile is then peeled
            index = first + stop - 1 - masked
        state = _step_tile(STEP, state, problem, pages, tile, keys, index * KEYS, True, CONFIG)
    return state


@triton.jit
def _loop_spans(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, tma: Descriptors | None,
    tile: _Tile, lo: tl.tensor, hi: tl.tensor, PEELS_MASKED_TILES: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Spans may leave gaps between them, which no row sees."""
    done, last = tl.full([], 0, tl.int32), tl.max(tl.where(tile.rows.live & (lo < hi), hi, 0))
    while done < last:
        keys = _next_range(tile.rows, lo, hi, done)
        state = _loop_range(STEP, state, problem, pages, tma, tile, keys, PEELS_MASKED_TILES, CONFIG)
        done = keys.end
    return state


@triton.jit
def mainloop(
    STEP: tl.constexpr, state: tl.tuple, problem: Problem, pages: tl.tensor | None, tma: Descriptors | None, item: Item,
    rows: Rows, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each tile of the item's keys, `state = STEP(state, problem, scored, tiling)`."""
    tile = _Tile(item, rows, load_q(problem, rows))
    if problem.masking.band.leading is not None:
        lo, hi = leading_spans(problem.masking, item, rows)
        state = _loop_spans(STEP, state, problem, pages, None, tile, lo, hi, False, CONFIG)
    lo, hi = row_spans(problem.masking, item, rows)
    if problem.masking.span_starts is None:
        keys = _KeyRange(lo, hi, item.begin, item.end)
        state = _loop_range(STEP, state, problem, pages, tma, tile, keys, CONFIG.peels_masked_tiles, CONFIG)
    else:
        state = _loop_spans(STEP, state, problem, pages, tma, tile, lo, hi, CONFIG.peels_masked_tiles, CONFIG)
    return state
