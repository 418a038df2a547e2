"""Batch invariance: the scheduler pushes an item once for each segment, and the consumers add the results.

A consumer has no registers for the sum so far, so that waits in a slot of the program's own, which stays in L2.
"""

from weft_attn.kernels.hopper.gluon import gl, jit
from weft_attn.kernels.hopper.prefill.pipeline import Segment
from weft_attn.kernels.steps.prefixes import Prefix, Sharing, own_offsets
from weft_attn.kernels.steps.segments import load_segment, store_segment
from weft_attn.kernels.steps.softmax import Softmax, add_softmax
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.items import Item, item_rows, key_tiles, slice_keys, with_keys


@jit
def next_segment(item: Item, left: gl.tensor, TILING: gl.constexpr) -> tuple[Item, Segment]:
    """The last of the segments that are `left` of an item. A new item has 0 left."""
    index = gl.where(left > 0, left, key_tiles(item.begin, item.end, TILING.segment)) - 1
    begin, end = slice_keys(item.begin, item.end, index, index + 1, TILING.segment)
    return with_keys(item, begin, end, item.slot), Segment(index, (left > 0).to(gl.int32))


@jit
def end_segment(
    partials: Partials, sharing: Sharing | None, item: Item, segment: Segment, prefix: Prefix, row: gl.tensor,
    column: gl.tensor, softmax: Softmax, WIDTH: gl.constexpr, TILING: gl.constexpr,
) -> tuple[Softmax, gl.tensor]:  # fmt: skip
    """The sum so far, and whether it is the rows' whole result. If not, it has been stored."""
    rows, own = item_rows(item, row, TILING), gl.program_id(0)
    if segment.continues != 0:
        softmax = add_softmax(load_segment(partials, own * TILING.rows + row, rows.live, column, WIDTH), softmax)
    is_whole = (segment.index == 0) & (item.splits == 1)
    if not is_whole:
        slot = gl.where(segment.index > 0, own, item.slot)
        store_segment(partials, slot * TILING.rows + row, rows.live, column, softmax, WIDTH)
    elif sharing is not None and prefix.splits > 0:
        store_segment(sharing, own_offsets(prefix, rows, TILING), rows.live, column, softmax, WIDTH)
    return softmax, is_whole & (prefix.splits == 0)
