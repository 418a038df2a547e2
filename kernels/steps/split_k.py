"""Split-K inside one launch: each split leaves a partial result, and the last to arrive combines them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.runtime.target import has_ptx
from weft_attn.kernels.steps.epilogue import Result, epilogue
from weft_attn.kernels.steps.softmax import Partial, Softmax, add_partials, as_partial, empty_softmax, normalise
from weft_attn.kernels.tiles.items import Item, Rows, item_rows, used_rows

_MERGE_ROWS, _FEW_SPLITS = tl.constexpr(4), tl.constexpr(4)
MERGE_ELEMENTS = tl.constexpr(8192)  # loaded at once, since each round waits for memory


class Partials(NamedTuple):
    """Partial results. `Sharing` has `outputs` and `lses` too, and may stand in where they are stored or merged."""

    outputs: Any  # [slots, rows, padded width], normalised unless keys go by segments
    lses: Any  # float32, base 2: [slots, rows], or with row sums [slots, rows, 2]. There is room for either
    arrivals: Any  # int32 [slots], counted at a tile's first slot; zero between launches


@triton.jit
def needs_no_merge(partials: Partials, item: Item) -> tl.tensor:
    """A pointer to a flag that the first split has taken all keys after all. The tile's second counter is free."""
    return partials.arrivals + item.first_slot + 1


@triton.jit
def at_outputs(partials: Partials, offset: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return partials.outputs + offset.to(tl.int64)[:, None] * WIDTH + column[None, :]


@triton.jit
def store_partials(
    partials: Partials, offset: tl.tensor, live: tl.tensor, softmax: Softmax, KEEPS_ROW_SUMS: tl.constexpr
) -> None:
    """Afterwards one thread may announce them, on behalf of all."""
    WIDTH: tl.constexpr = softmax.acc.shape[1]
    partial = as_partial(softmax, KEEPS_ROW_SUMS)
    tl.store(at_outputs(partials, offset, tl.arange(0, WIDTH), WIDTH), partial.out, live[:, None])
    if KEEPS_ROW_SUMS:
        tl.store(partials.lses + 2 * offset, partial.lse, live)
        tl.store(partials.lses + 2 * offset + 1, partial.row_sum, live)
    else:
        tl.store(partials.lses + offset, partial.lse, live)
    tl.debug_barrier()


@triton.jit
def store_for_merge(
    partials: Partials, offset: tl.tensor, live: tl.tensor, column: tl.tensor, softmax: Softmax, WIDTH: tl.constexpr,
    KEPT: tl.constexpr = True,
) -> None:  # fmt: skip
    """Some columns, for a later launch. If they are KEPT, L2 holds them while keys stream past, until it lets go."""
    out, lse = normalise(softmax)
    pointers = at_outputs(partials, offset, column, WIDTH)
    wanted = live[:, None] & (column < WIDTH)[None, :] if column.shape[0] > WIDTH else live[:, None]
    tl.store(pointers, out, wanted, eviction_policy="evict_last" if KEPT else "")
    tl.store(partials.lses + offset, lse, live)


@triton.jit
def _load_partials(
    partials: Partials, offset: tl.tensor, live: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr,
    KEEPS_ROW_SUMS: tl.constexpr, KEPT: tl.constexpr = False,
) -> Partial:  # fmt: skip
    """Loads go past L1, which another program cannot write. Those of an earlier launch may have been KEPT in L2."""
    pointers, wanted = partials.outputs + offset.expand_dims(-1) * WIDTH + column, live.expand_dims(-1)
    out = tl.load(
        pointers, wanted, 0.0, cache_modifier="" if KEPT else ".cg", eviction_policy="evict_first" if KEPT else ""
    )
    entry = partials.lses + (2 * offset if KEEPS_ROW_SUMS else offset)
    lse = tl.load(entry, live, -float("inf"), cache_modifier=".cg")
    row_sum = tl.load(entry + 1, live, 0.0, cache_modifier=".cg") if KEEPS_ROW_SUMS else 1.0
    return Partial(out.to(tl.float32), lse, row_sum)


@triton.jit
def merge_partials(
    softmax: Softmax, partials: Partials, offset: tl.tensor, live: tl.tensor, splits: tl.tensor, PITCH: tl.constexpr,
    KEEPS_ROW_SUMS: tl.constexpr = False, KEPT: tl.constexpr = False, first_column: tl.tensor = 0,
    WIDTH: tl.constexpr = None,
) -> Softmax:  # fmt: skip
    """The rows at `offset` have a partial result every PITCH rows. `softmax` may hold only some of WIDTH columns."""
    COLUMNS: tl.constexpr = softmax.acc.shape[1]
    SPLITS: tl.constexpr = max(MERGE_ELEMENTS // softmax.acc.numel, 1)
    for first_split in range(0, splits, SPLITS):
        split, column = first_split + tl.arange(0, SPLITS), first_column + tl.arange(0, COLUMNS)
        offsets = offset.to(tl.int64)[None, :] + split[:, None] * PITCH
        wanted = live[None, :] & (split < splits)[:, None]
        loaded = _load_partials(
            partials, offsets, wanted, column, COLUMNS if WIDTH is None else WIDTH, KEEPS_ROW_SUMS, KEPT
        )
        softmax = add_partials(softmax, loaded)
    return softmax


@triton.jit
def discard_partials(
    partials: Partials, offset: tl.tensor, live: tl.tensor, splits: tl.tensor, PITCH: tl.constexpr,
    first_column: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Drop outputs that have been merged from L2, which would otherwise write them to memory. It takes whole lines."""
    LINE: tl.constexpr = 1024 // partials.outputs.dtype.element_ty.primitive_bitwidth
    if has_ptx() and COLUMNS >= LINE:
        SPLITS: tl.constexpr = max(MERGE_ELEMENTS // (offset.numel * COLUMNS), 1)
        DISCARD: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p discard.global.L2 [$1], 128; }"
        tl.debug_barrier()
        for first_split in range(0, splits, SPLITS):
            split, column = first_split + tl.arange(0, SPLITS), first_column + tl.arange(0, COLUMNS // LINE) * LINE
            lines = (
                partials.outputs + (offset.to(tl.int64)[None, :] + split[:, None] * PITCH)[:, :, None] * WIDTH + column
            )
            wanted = (live[None, :] & (split < splits)[:, None]).to(tl.int32)[:, :, None]
            tl.inline_asm_elementwise(DISCARD, "=r,l,r", [lines, wanted], tl.int32, is_pure=False, pack=1)


@triton.jit
def _rounds(item: Item, ROWS: tl.constexpr, WIDTH: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return tl.cdiv(used_rows(item, TILING), ROWS) * tl.cdiv(item.splits, MERGE_ELEMENTS // (ROWS * WIDTH))


@triton.jit
def _combine(partials: Partials, result: Result, item: Item, ROWS: tl.constexpr, TILING: tl.constexpr) -> None:
    """Splits are taken in their own order, so the bits do not depend on which came last."""
    for first_row in range(0, used_rows(item, TILING), ROWS):
        row = first_row + tl.arange(0, ROWS)
        rows, offset = item_rows(item, row, TILING), item.first_slot.to(tl.int64) * TILING.rows + row
        softmax = empty_softmax(ROWS, result.out.padded)
        softmax = merge_partials(softmax, partials, offset, rows.live, item.splits, TILING.rows, TILING.keeps_row_sums)
        epilogue(result, rows, softmax)


@triton.jit
def split_epilogue(
    partials: Partials, result: Result, item: Item, rows: Rows, softmax: Softmax, combines: tl.tensor,
    TILING: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = result.out.padded
    TALL: tl.constexpr = min(MERGE_ELEMENTS // (_FEW_SPLITS * WIDTH), 16)  # rows at once, of a few splits
    offset = item.slot.to(tl.int64) * TILING.rows + tl.arange(0, rows.head.shape[0])
    store_partials(partials, offset, rows.live, softmax, TILING.keeps_row_sums)
    if combines:  # Triton evaluates both sides of an `and`
        if tl.atomic_add(partials.arrivals + item.first_slot, 1, sem="acq_rel") == item.splits - 1:
            tl.store(partials.arrivals + item.first_slot, 0)
            if TALL > _MERGE_ROWS and _rounds(item, TALL, WIDTH, TILING) < _rounds(item, _MERGE_ROWS, WIDTH, TILING):
                _combine(partials, result, item, TALL, TILING)
            else:
                _combine(partials, result, item, _MERGE_ROWS, TILING)
