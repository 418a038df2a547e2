"""A consumer's epilogue: it stores its rows of the output, or of a partial result."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import (
    Shared,
    as_box,
    constexpr_function,
    fence_async_shared,
    gl,
    jit,
    tma,
    tma_store,
)
from weft_attn.kernels.hopper.prefill.handover import Handover
from weft_attn.kernels.hopper.prefill.pipeline import WG_ROWS, ItemPipeline, read_item, read_prefix, read_segment
from weft_attn.kernels.hopper.prefill.segments import end_segment
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import scale_values
from weft_attn.kernels.steps.epilogue import Result, finalise, store_output
from weft_attn.kernels.steps.prefixes import Prefix, Sharing, gather_members, is_shared, own_offsets
from weft_attn.kernels.steps.segments import store_segment
from weft_attn.kernels.steps.softmax import Softmax
from weft_attn.kernels.steps.split_k import Partials, store_for_merge
from weft_attn.kernels.tiles.formats import PLAIN
from weft_attn.kernels.tiles.items import Item, item_rows, packs_heads


class EpilogueParams(NamedTuple):
    """Where there is room, whole tiles are staged for TMA. The others are stored row by row."""

    descriptor: tma.tensor_descriptor | None
    staging: Shared | None
    partials: Partials | None
    sharing: Sharing | None
    handover: Handover | None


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
def _unsplit_epilogue(
    params: EpilogueParams, result: Result, item: Item, row: gl.tensor, softmax: Softmax,
    WG: gl.constexpr, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    TILING: gl.constexpr = VARIANT.tiling
    TOKENS: gl.constexpr = TILING.tokens // 2
    rows, token = item_rows(item, row, TILING), item.token + WG * TOKENS
    out = finalise(result, rows, softmax)
    is_box = (token >= 0) & (token + TOKENS <= item.tokens) & (not packs_heads(item, TILING))
    if params.staging is not None and is_box:
        tma.store_wait(0)
        params.staging.store(out.to(params.staging.dtype))
        fence_async_shared()
        coords = [item.request if VARIANT.dense else 0, item.first_row + token, item.head, 0]
        tma_store(params.descriptor, coords, as_box(params.staging, params.descriptor))
    else:
        _store_rows(result, item, out, WG, TILING)


@jit
def item_epilogue(
    params: EpilogueParams, problem: Problem, items: ItemPipeline, ordinal: gl.tensor, softmax: Softmax,
    WG: gl.constexpr, VARIANT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Returns the sums, with those of any segments before."""
    TILING: gl.constexpr = VARIANT.tiling
    item = read_item(items, ordinal)
    row = gl.arange(0, WG_ROWS, softmax.row_max.type.layout) + WG * WG_ROWS
    acc = scale_values(problem.cache, softmax.acc, item.head // TILING.group)
    softmax = Softmax(softmax.row_max, softmax.row_sum, acc)
    prefix = Prefix(0, 0) if params.sharing is None or VARIANT.shared else read_prefix(items, ordinal)
    WIDTH: gl.constexpr = problem.result.out.padded
    if VARIANT.shared or (VARIANT.some_shared and is_shared(item)):
        _, rows, offset = gather_members(params.sharing, item, row, TILING)
        if TILING.segment:
            store_segment(params.sharing, offset, rows.live, _columns(acc), softmax, WIDTH)
        else:
            store_for_merge(params.sharing, offset, rows.live, _columns(acc), softmax, WIDTH, KEPT=False)
    elif TILING.segment and params.partials is not None:
        segment = read_segment(items, ordinal)
        softmax, is_whole = end_segment(
            params.partials, params.sharing, item, segment, prefix, row, _columns(acc), softmax, WIDTH, TILING
        )
        if is_whole:
            _unsplit_epilogue(params, problem.result, item, row, softmax, WG, VARIANT)
    elif VARIANT.some_shared and (item.splits == 1) & (prefix.splits > 0):
        rows = item_rows(item, row, TILING)
        store_for_merge(params.sharing, own_offsets(prefix, rows, TILING), rows.live, _columns(acc), softmax, WIDTH)
    elif params.partials is None or item.splits == 1:
        _unsplit_epilogue(params, problem.result, item, row, softmax, WG, VARIANT)
    else:
        offset = item.slot.to(gl.int64) * TILING.rows + row
        store_for_merge(params.partials, offset, item_rows(item, row, TILING).live, _columns(acc), softmax, WIDTH)
    return softmax.acc
