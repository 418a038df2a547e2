"""The launch that may follow a stream-K decode, and merges the partial results of split tiles and shared prefixes.

Where tiles are tall or have many splits, the last to arrive would take longer to merge them alone than a launch takes.
"""

from collections.abc import Callable

import triton
import triton.language as tl

from weft_attn.kernels.problem import Work
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, stop_timer
from weft_attn.kernels.steps.epilogue import Result, clear_unowned, epilogue, finalise, store_output
from weft_attn.kernels.steps.prefixes import Sharing, load_prefix, prefix_offsets
from weft_attn.kernels.steps.softmax import empty_softmax
from weft_attn.kernels.steps.split_k import Partials, merge_columns, merge_partials
from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, SHARED_ITEMS, Item, Queue, item_rows, load_item, owned_span

_ROWS, _COLUMNS = tl.constexpr(4), tl.constexpr(32)


@triton.jit
def _merge_rows(
    result: Result, partials: Partials, sharing: Sharing | None, item: Item, row: tl.tensor, TILING: tl.constexpr
) -> None:
    """With `sharing`, a tile that is not split has left its result after its prefix's splits."""
    rows, softmax = item_rows(item, row, TILING), empty_softmax(row.shape[0], result.out.padded)
    if sharing is not None:
        prefix = load_prefix(sharing, item, True)
        offset, splits = prefix_offsets(prefix, rows, TILING.group), prefix.splits + (item.splits == 1)
        softmax = merge_partials(softmax, sharing, offset, rows.live, splits, TILING.group)
    offset, splits = item.first_slot * TILING.rows + row, tl.where(item.splits > 1, item.splits, 0)
    epilogue(result, rows, merge_partials(softmax, partials, offset, rows.live, splits, TILING.rows))


@triton.jit
def _merge_block(
    result: Result, partials: Partials, item: Item, row: tl.tensor, column: tl.tensor, TILING: tl.constexpr
) -> None:
    """Each block of a row's columns finds, and stores, the same log-sum-exp."""
    rows, offset, softmax = (
        item_rows(item, row, TILING),
        item.first_slot * TILING.rows + row,
        empty_softmax(1, _COLUMNS),
    )
    softmax = merge_columns(
        softmax, partials, offset, rows.live, item.splits, column, result.out.padded, TILING.rows, False
    )
    store_output(result, rows, column, finalise(result, rows, softmax))


@triton.jit
def _merge_members(
    result: Result, queue: Queue, partials: Partials, sharing: Sharing, item: Item, row: tl.tensor, TILING: tl.constexpr
) -> None:
    """Merge the tiles with a prefix that begin at an item or its successors."""
    busy = item.splits > 0
    while busy:
        if load_prefix(sharing, item, item.slot == item.first_slot).splits > 0:
            _merge_rows(result, partials, sharing, item, row, TILING)
        busy = item.successor != 0
        item = load_item(queue.items, item.successor)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _merge(
    result: Result, queue: Queue, partials: Partials, sharing: Sharing | None, timer: Timer | None, tokens: tl.tensor,
    SHARES: tl.constexpr, CLEARS_UNOWNED: tl.constexpr, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a few rows of one share's first item. Every split of a tile but the first is such an item."""
    share, first_row = tl.program_id(0) % SHARES, tl.program_id(0) // SHARES * _ROWS
    # The plan is older than the decode, which waited for it.
    item, busy = load_item(queue.items, share), share < tl.load(queue.header + BUSY_PROGRAMS)
    owned_begin, owned_end = owned_span(queue)
    split, has_prefixes = item.slot - item.first_slot, busy & (tl.load(queue.header + SHARED_ITEMS) > 0)
    BLOCKS: tl.constexpr = result.out.padded // _COLUMNS if result.out.padded > 128 else 1
    helpers = tl.where(item.splits > _ROWS * BLOCKS, _ROWS * BLOCKS, _ROWS)
    merges = busy & (split >= 1) & (split <= helpers) & (first_row < (item.tokens - item.token) * TILING.heads)
    if sharing is not None:
        merges &= load_prefix(sharing, item, has_prefixes).splits == 0
    begin_launch(True)
    if merges & (helpers > _ROWS):  # so many that each takes only a block of a row's columns
        row, column = (split - 1) % _ROWS + tl.arange(0, 1), (split - 1) // _ROWS * _COLUMNS + tl.arange(0, _COLUMNS)
        _merge_block(result, partials, item, first_row + row, column, TILING)
    elif merges & (item.splits > _ROWS):  # enough programs for a row each
        _merge_rows(result, partials, None, item, first_row + split - 1 + tl.arange(0, 1), TILING)
    elif merges & (split == 1):
        _merge_rows(result, partials, None, item, first_row + tl.arange(0, _ROWS), TILING)
    if sharing is not None and has_prefixes:
        _merge_members(result, queue, partials, sharing, item, first_row + tl.arange(0, _ROWS), TILING)
    if merges | has_prefixes:
        stop_timer(timer)
    if CLEARS_UNOWNED:
        clear_unowned(result, owned_begin, owned_end, tokens, TILING.kv_heads * TILING.group)


def prepare_merge(tiling: Tiling, timer: Timer | None) -> Callable[[Result, Work], None]:
    merge = _merge.prepare(num_warps=4, dependent=True)
    return lambda result, work: merge(
        work.programs * tiling.rows // _ROWS.value, result, work.queue, work.partials, work.sharing, timer,
        work.tokens, work.programs, work.clears_unowned, tiling,
    )  # fmt: skip
