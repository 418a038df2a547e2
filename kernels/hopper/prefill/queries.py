"""The two ways in which the scheduler brings an item's rows of q to shared memory."""

from weft_attn.kernels.hopper.gluon import (
    as_boxes,
    async_copy,
    async_load,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    swizzle,
    sync_warps,
    tma,
    tma_load,
)
from weft_attn.kernels.hopper.prefill.pipeline import WG_ROWS, ItemPipeline, q_stage
from weft_attn.kernels.steps.prefixes import Sharing, gather_members
from weft_attn.kernels.tiles.items import Item, at_rows, item_rows, used_rows
from weft_attn.kernels.tiles.views import Table, View

_ROWS = gl.constexpr(32)  # at once


@jit
def load_q(
    items: ItemPipeline, ordinal: gl.tensor, item: Item, q: tma.tensor_descriptor, rest: tma.tensor_descriptor | None,
    VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    TILES: gl.constexpr = VARIANT.geometry
    mbarrier.expect(items.q_full, VARIANT.tiling.rows * TILES.columns * TILES.q_bytes)
    for wg in gl.static_range(VARIANT.tiling.rows // WG_ROWS):
        request, row = item.request if VARIANT.dense else 0, item.first_row + item.token + wg * q.block_shape[1]
        for i in gl.static_range(len(items.q)):
            tile, source = items.q[i].index(q_stage(ordinal, wg, i)), q if i == 0 or rest is None else rest
            boxes = as_boxes(tile, tile.shape[1] // source.block_shape[3], source)
            for box in gl.static_range(gl.constexpr(boxes.shape[0])):
                coords = [request, row, item.head, i * TILES.held + box * source.block_shape[3]]
                tma_load(source, coords, items.q_full, boxes.index(box))


@jit
def _copy_rows(
    items: ItemPipeline, ordinal: gl.tensor, first_row: gl.tensor, starts: gl.tensor, live: gl.tensor,
    WIDTH: gl.constexpr, TILE: gl.constexpr,
) -> None:  # fmt: skip
    """A few rows' columns in `items.q[TILE]`, which holds them in boxes of up to 128 bytes a row."""
    tile = items.q[TILE].index(q_stage(ordinal, first_row // WG_ROWS, TILE))
    BITS: gl.constexpr = tile.dtype.primitive_bitwidth
    BOX: gl.constexpr = min(tile.shape[1], 1024 // BITS)
    FIRST: gl.constexpr = TILE * items.q[0].shape[2]
    parts = reinterpret(tile, tile.dtype, [WG_ROWS // _ROWS * tile.shape[1] // BOX, _ROWS, BOX], swizzle(BOX, BITS))
    for box in gl.static_range(gl.constexpr(tile.shape[1]) // BOX):
        column = gl.arange(0, BOX, gl.SliceLayout(0, starts.type.layout))[None, :] + (FIRST + box * BOX)
        part = parts.index((box * WG_ROWS + first_row % WG_ROWS) // _ROWS)
        async_load(part, starts + column, live & (column < WIDTH))


@jit
def gather_q(
    items: ItemPipeline, ordinal: gl.tensor, item: Item, q: View, sharing: Sharing | None, VARIANT: gl.constexpr
) -> None:
    """`sharing` is given for a shared item. Rows past the last token keep what they held, which harms no other."""
    TILING: gl.constexpr = VARIANT.tiling
    COPY: gl.constexpr = 16 // VARIANT.geometry.q_bytes
    COPIES: gl.constexpr = gl.BlockedLayout([1, COPY], [8, 4], [1, 1], [1, 0])
    # The strides stay as they are, but now the compiler knows that they are aligned.
    aligned = Table(q.base, [stride // COPY * COPY for stride in q.strides])  # type: ignore[arg-type]
    for first_row in range(0, used_rows(item, TILING), _ROWS):
        row = gl.arange(0, _ROWS, gl.SliceLayout(1, COPIES)) + first_row
        rows = gather_members(sharing, item, row, TILING)[1] if sharing is not None else item_rows(item, row, TILING)
        starts = at_rows(aligned, rows).to(gl.pointer_type(items.q[0].dtype))
        for i in gl.static_range(len(items.q)):
            _copy_rows(items, ordinal, first_row, starts[:, None], rows.live[:, None], q.width, i)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(items.q_full)
