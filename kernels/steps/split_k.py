"""Split-K inside one launch: each part leaves a partial result, and the last to arrive combines them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.steps.epilogue import Result, finish
from weft_attn.kernels.steps.softmax import Part, Softmax, add_parts, as_part, empty_softmax, fold_part
from weft_attn.kernels.tiles.items import Item, Rows, item_rows

_MERGE_ROWS = tl.constexpr(4)
_MERGE_ELEMENTS = tl.constexpr(8192)  # loaded at once, since each round waits for memory
_FOLD_PARTS = tl.constexpr(8)  # likewise


class Partials(NamedTuple):
    outputs: Any  # [slots, rows, padded width], normalised
    lses: Any  # float32, base 2: [slots, rows], or with totals [slots, rows, 2]. There is room for either
    arrivals: Any  # int32 [slots], counted at a tile's first slot; zero between launches


@triton.jit
def store_parts(
    outputs: tl.tensor,
    lses: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    softmax: Softmax,
    KEEPS_ROW_SUMS: tl.constexpr,
) -> None:
    """Afterwards one thread may announce them, on behalf of all."""
    WIDTH: tl.constexpr = softmax.acc.shape[1]
    part = as_part(softmax, KEEPS_ROW_SUMS)
    tl.store(outputs + place.to(tl.int64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], part.out, live[:, None])
    if KEEPS_ROW_SUMS:
        tl.store(lses + 2 * place, part.lse, live)
        tl.store(lses + 2 * place + 1, part.total, live)
    else:
        tl.store(lses + place, part.lse, live)
    tl.debug_barrier()


@triton.jit
def _load_parts(
    outputs: tl.tensor, lses: tl.tensor, place: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr,
    KEEPS_ROW_SUMS: tl.constexpr,
) -> Part:  # fmt: skip
    """Loads go past L1, which another program cannot write."""
    pointers = outputs + place.expand_dims(-1) * WIDTH + tl.arange(0, WIDTH)
    out = tl.load(pointers, live.expand_dims(-1), 0.0, cache_modifier=".cg").to(tl.float32)
    entry = lses + 2 * place if KEEPS_ROW_SUMS else lses + place
    lse = tl.load(entry, live, -float("inf"), cache_modifier=".cg")
    return Part(out, lse, tl.load(entry + 1, live, 0.0, cache_modifier=".cg") if KEEPS_ROW_SUMS else 1.0)


@triton.jit
def merge_parts(
    softmax: Softmax, outputs: tl.tensor, lses: tl.tensor, place: tl.tensor, live: tl.tensor, parts: tl.tensor,
    PITCH: tl.constexpr, KEEPS_ROW_SUMS: tl.constexpr = False,
) -> Softmax:  # fmt: skip
    """The rows at `place` have a part every PITCH places."""
    WIDTH: tl.constexpr = softmax.acc.shape[1]
    SPLITS: tl.constexpr = max(_MERGE_ELEMENTS // (place.shape[0] * WIDTH), 1)
    for first_part in range(0, parts, SPLITS):
        part = first_part + tl.arange(0, SPLITS)
        places, wanted = place.to(tl.int64)[None, :] + part[:, None] * PITCH, live[None, :] & (part < parts)[:, None]
        softmax = add_parts(softmax, _load_parts(outputs, lses, places, wanted, WIDTH, KEEPS_ROW_SUMS))
    return softmax


@triton.jit
def _fold_parts(
    softmax: Softmax, partials: Partials, item: Item, place: tl.tensor, live: tl.tensor, TILING: tl.constexpr
) -> Softmax:
    """Like `merge_parts`, but one by one, as a sweep by segments does."""
    WIDTH: tl.constexpr = softmax.acc.shape[1]
    for first_part in range(0, item.parts, _FOLD_PARTS):
        found: tl.tuple = ()
        for part in tl.static_range(_FOLD_PARTS):
            places, wanted = place + (first_part + part) * TILING.rows, live & (item.parts > first_part + part)
            found += (_load_parts(partials.outputs, partials.lses, places, wanted, WIDTH, TILING.keeps_row_sums),)
        for part in tl.static_range(_FOLD_PARTS):
            softmax = fold_part(softmax, found[part])
    return softmax


@triton.jit
def _combine(partials: Partials, result: Result, item: Item, TILING: tl.constexpr) -> None:
    """Parts are taken in their own order, so the bits do not depend on which came last."""
    used_rows = tl.minimum(item.tokens - item.token, TILING.tokens) * TILING.heads
    for first_row in range(0, used_rows, _MERGE_ROWS):
        row = first_row + tl.arange(0, _MERGE_ROWS)
        rows, place = item_rows(item, row, TILING), item.first_slot.to(tl.int64) * TILING.rows + row
        softmax = empty_softmax(_MERGE_ROWS, result.out.padded)
        if TILING.segment:
            softmax = _fold_parts(softmax, partials, item, place, rows.live, TILING)
        else:
            softmax = merge_parts(
                softmax,
                partials.outputs,
                partials.lses,
                place,
                rows.live,
                item.parts,
                TILING.rows,
                TILING.keeps_row_sums,
            )
        finish(result, rows, softmax)


@triton.jit
def finish_part(
    partials: Partials, result: Result, item: Item, rows: Rows, softmax: Softmax, TILING: tl.constexpr
) -> None:
    place = item.slot.to(tl.int64) * TILING.rows + tl.arange(0, rows.head.shape[0])
    store_parts(partials.outputs, partials.lses, place, rows.live, softmax, TILING.keeps_row_sums)
    if tl.atomic_add(partials.arrivals + item.first_slot, 1, sem="acq_rel") == item.parts - 1:
        tl.store(partials.arrivals + item.first_slot, 0)
        _combine(partials, result, item, TILING)
