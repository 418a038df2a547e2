"""A consumer's epilogue: it merges the tile's other splits, if any, and stores its rows."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import (
    Shared,
    as_box,
    constexpr_function,
    fence_async_shared,
    gl,
    jit,
    sync_warps,
    tma,
    tma_store,
)
from weft_attn.kernels.hopper.prefill.pipeline import WG_ROWS
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import scale_values
from weft_attn.kernels.steps.epilogue import Result, finalise, store_output
from weft_attn.kernels.steps.softmax import Partial, Softmax, add_partial, normalise
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.formats import PLAIN
from weft_attn.kernels.tiles.items import Item, item_rows


class EpilogueParams(NamedTuple):
    """Where there is room, whole tiles are staged for TMA. The others are stored row by row."""

    descriptor: tma.tensor_descriptor | None
    staging: Shared | None
    partials: Partials | None


@jit
def _columns(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))


@constexpr_function
def _side_by_side(width: int, count: int) -> gl.DistributedLinearLayout:
    """Like a product's layout, but a thread holds `count` neighbouring columns rather than two."""
    bits = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    lanes = slice(count.bit_length() - 1, count.bit_length() + 1)
    registers = [*bits[: lanes.start], [8, 0], *bits[lanes.stop :]]
    return gl.DistributedLinearLayout(
        registers, [*bits[lanes], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [WG_ROWS.value, width]
    )


@jit
def _store_rows(result: Result, item: Item, out: gl.tensor, WG: gl.constexpr, TILING: gl.constexpr) -> None:
    """Threads first trade columns, so that their stores fill whole sectors."""
    if result.out.encoding == PLAIN:
        out = gl.convert_layout(out.to(result.out.base.dtype.element_ty), _side_by_side(out.shape[1], 4))
    row = gl.arange(0, WG_ROWS, gl.SliceLayout(1, out.type.layout)) + WG * WG_ROWS
    store_output(result, item_rows(item, row, TILING), _columns(out), out)


@jit
def _combine(partials: Partials, result: Result, item: Item, WG: gl.constexpr, TILING: gl.constexpr) -> None:
    """Splits are taken in their own order, so the bits do not depend on which came last."""
    WIDTH: gl.constexpr = result.out.padded
    ROWS: gl.constexpr = 32 if WIDTH <= 128 else 8  # the next item has begun, and holds most registers
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    for first_row in range(WG * WG_ROWS, (WG + 1) * WG_ROWS, ROWS):
        row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)) + first_row
        rows = item_rows(item, row, TILING)
        acc, row_sum = gl.zeros([ROWS, WIDTH], gl.float32, LAYOUT), gl.zeros_like(row, dtype=gl.float32)
        softmax = Softmax(row_sum - float("inf"), row_sum, acc)
        for slot in range(item.first_slot, item.first_slot + item.splits):
            offset = gl.cast(slot, gl.int64) * TILING.rows + row
            outputs = partials.outputs + offset[:, None] * WIDTH + _columns(acc)[None, :]
            lse = gl.load(partials.lses + offset, rows.live, -float("inf"), cache_modifier=".cg")
            out = gl.load(outputs, rows.live[:, None], 0.0, cache_modifier=".cg")
            softmax = add_partial(softmax, Partial(out, lse, 1.0))
        store_output(result, rows, _columns(acc), finalise(result, rows, softmax))


@jit
def _split_epilogue(
    partials: Partials, result: Result, item: Item, row: gl.tensor, softmax: Softmax,
    WG: gl.constexpr, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """Each warpgroup counts the arrivals of its own rows, at one of the tile's first two slots."""
    TILING: gl.constexpr = VARIANT.tiling
    WIDTH: gl.constexpr = result.out.padded
    out, lse = normalise(softmax)
    offset, column = item.slot.to(gl.int64) * TILING.rows + row, _columns(out)[None, :]
    live = item_rows(item, row, TILING).live
    gl.store(partials.outputs + offset[:, None] * WIDTH + column, out, live[:, None] & (column < WIDTH))
    gl.store(partials.lses + offset, lse, live)
    if not VARIANT.stream_k:
        sync_warps()  # one thread announces the arrival, after every thread's stores
        arrivals = partials.arrivals + item.first_slot + WG
        if gl.atomic_add(arrivals, 1, sem="acq_rel") == item.splits - 1:
            gl.store(arrivals, 0)
            _combine(partials, result, item, WG, TILING)


@jit
def _unsplit_epilogue(
    params: EpilogueParams, result: Result, item: Item, row: gl.tensor, softmax: Softmax,
    WG: gl.constexpr, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    TILING: gl.constexpr = VARIANT.tiling
    TOKENS: gl.constexpr = TILING.tokens // 2
    rows, token = item_rows(item, row, TILING), item.token + WG * TOKENS
    out = finalise(result, rows, softmax)
    if params.staging is not None and (token >= 0) & (token + TOKENS <= item.tokens):
        tma.store_wait(0)
        params.staging.store(out.to(params.staging.dtype))
        fence_async_shared()
        coords = [item.request if VARIANT.dense else 0, item.first_row + token, item.head, 0]
        tma_store(params.descriptor, coords, as_box(params.staging, params.descriptor))
    else:
        _store_rows(result, item, out, WG, TILING)


@jit
def item_epilogue(
    params: EpilogueParams, problem: Problem, item: Item, softmax: Softmax, WG: gl.constexpr, VARIANT: gl.constexpr
) -> None:
    TILING: gl.constexpr = VARIANT.tiling
    row = gl.arange(0, WG_ROWS, softmax.row_max.type.layout) + WG * WG_ROWS
    acc = scale_values(problem.cache, softmax.acc, item.head // TILING.group)
    softmax = Softmax(softmax.row_max, softmax.row_sum, acc)
    if params.partials is None or item.splits == 1:
        _unsplit_epilogue(params, problem.result, item, row, softmax, WG, VARIANT)
    else:
        _split_epilogue(params.partials, problem.result, item, row, softmax, WG, VARIANT)
