"""The launch that merges the partial results of split tiles, and of the Hopper decodes' shared prefixes.

Where tiles are tall or have many splits, the last to arrive would take longer to merge them alone than a launch takes.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from triton.language.extra import cuda

from weft_attn.kernels.problem import Problem, Work
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Timer, stop_timer
from weft_attn.kernels.steps.epilogue import Result, clear_unowned, epilogue, finalise, store_output
from weft_attn.kernels.steps.prefixes import Sharing, load_prefix, prefix_offsets
from weft_attn.kernels.steps.softmax import empty_softmax
from weft_attn.kernels.steps.split_k import Partials, discard_partials, merge_partials, needs_no_merge
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.items import (
    SHARED_ITEMS,
    SPLIT_ITEMS,
    Item,
    Lengths,
    Queue,
    dense_item,
    item_rows,
    load_item,
    owned_span,
    used_rows,
)

_BLOCK = tl.constexpr(2048)  # elements of a tile that a program merges, where it has up to four splits
_PROGRAMS_AN_SM = 8
_REGISTERS = 128  # four programs then run on an SM at once, and only shared prefixes spill


@triton.jit
def _merge_block(
    result: Result, partials: Partials, item: Item, block: tl.tensor, SIZE: tl.constexpr, TILING: tl.constexpr
) -> None:
    """Merge the tile's `block`-th SIZE elements. The blocks of one row find, and store, the same log-sum-exp."""
    WIDTH: tl.constexpr = result.out.padded
    ROWS: tl.constexpr = min(max(SIZE // WIDTH, 1), TILING.rows)
    COLUMNS: tl.constexpr = min(SIZE, WIDTH)
    first_row, first_column = block // (WIDTH // COLUMNS) * ROWS, block % (WIDTH // COLUMNS) * COLUMNS
    if first_row < used_rows(item, TILING):
        row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
        rows, softmax = item_rows(item, row, TILING), empty_softmax(ROWS, COLUMNS)
        offset = item.first_slot.to(tl.int64) * TILING.rows + row
        softmax = merge_partials(
            softmax, partials, offset, rows.live, item.splits, TILING.rows, KEPT=True, first_column=first_column,
            WIDTH=WIDTH,
        )  # fmt: skip
        store_output(result, rows, column, finalise(result, rows, softmax))
        discard_partials(partials, offset, rows.live, item.splits, TILING.rows, first_column, COLUMNS, WIDTH)


def spread(splits: tl.tensor) -> tl.tensor:
    """Four times the splits bring four times the programs, so each loads as much, and all of it at once."""
    return 1 + 3 * (splits > 4) + 12 * (splits > 16) + 48 * (splits > 64)


_spread = triton.jit(spread)  # the host sizes a grid by it too


@triton.jit
def merge_splits(result: Result, partials: Partials, item: Item, block: tl.tensor, TILING: tl.constexpr) -> None:
    if item.splits <= 4:
        _merge_block(result, partials, item, block, _BLOCK, TILING)
    elif item.splits <= 16:
        _merge_block(result, partials, item, block, _BLOCK // 4, TILING)
    elif result.out.padded <= 128 or item.splits <= 64:
        _merge_block(result, partials, item, block, _BLOCK // 16, TILING)
    else:
        _merge_block(result, partials, item, block, _BLOCK // 64, TILING)


@triton.jit
def _tile_block(item: Item, block: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """Which block of its tile a split's `block`-th program merges. Those of the first split get none."""
    return (item.slot - item.first_slot - 1) * BLOCKS + block


@triton.jit
def _has_rows(result: Result, item: Item, block: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    elements = used_rows(item, TILING) * result.out.padded
    return (block >= 0) & (block * _BLOCK < elements * _spread(item.splits))


@triton.jit
def _merge_members(
    result: Result, queue: Queue, partials: Partials, sharing: Sharing, item: Item, row: tl.tensor, TILING: tl.constexpr
) -> None:
    """Merge the tiles with a prefix that begin at an item or its successors.

    One that is not split has left its result after its prefix's splits.
    """
    HEADS: tl.constexpr = TILING.kv_heads * TILING.group
    busy = item.splits > 0
    while busy:
        prefix = load_prefix(sharing, item, item.slot == item.first_slot)
        if prefix.splits > 0:
            rows, softmax = item_rows(item, row, TILING), empty_softmax(row.shape[0], result.out.padded)
            offset, splits = prefix_offsets(prefix, rows, HEADS), prefix.splits + (item.splits == 1)
            softmax = merge_partials(softmax, sharing, offset, rows.live, splits, HEADS, KEPT=True)
            offset, splits = item.first_slot * TILING.rows + row, tl.where(item.splits > 1, item.splits, 0)
            epilogue(result, rows, merge_partials(softmax, partials, offset, rows.live, splits, TILING.rows, KEPT=True))
        busy = item.successor != 0
        item = load_item(queue.items, item.successor)


@Launcher
@triton.jit(do_not_specialize=["dense_items", "tokens", "keys", "splits"])
def _merge(
    result: Result, queue: Queue | None, partials: Partials, sharing: Sharing | None, timer: Timer | None, band: Band,
    dense_items: tl.tensor, tokens: tl.tensor, keys: tl.tensor, splits: tl.tensor, BLOCKS: tl.constexpr,
    HAS_SPANS: tl.constexpr, CLEARS_UNOWNED: tl.constexpr, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """Each split of a tile but the first is among the first items, and has BLOCKS programs."""
    cuda.gdc_launch_dependents()  # no launch runs beside a merge, so the next one waits for it
    programs = tl.num_programs(0) // BLOCKS
    index, block, count = tl.program_id(0) % programs, tl.program_id(0) // programs, dense_items
    if queue is None:
        item = dense_item(index, tokens, keys, Lengths(), splits, band, TILING)
    else:  # the plan is older than the launch before, which waited for it
        item, count = load_item(queue.items, index), tl.load(queue.header + SPLIT_ITEMS)
        owned_begin, owned_end = owned_span(queue)
        has_prefixes = tl.load(queue.header + SHARED_ITEMS) > 0
    # A program with nothing to do makes way for the next. One has to wait, or the launch could end before the last.
    is_needed = (index + programs < count) | (tl.program_id(0) == 0)
    is_needed |= (index < count) & _has_rows(result, item, _tile_block(item, block, BLOCKS), TILING)
    if sharing is not None:
        is_needed |= has_prefixes
    if CLEARS_UNOWNED:
        is_needed |= owned_end - owned_begin < tokens
    if not is_needed:
        return
    cuda.gdc_wait()
    if queue is not None and sharing is not None and has_prefixes:  # in one loop, the two would spill
        ROWS: tl.constexpr = TILING.rows // BLOCKS
        for each in range(index, count, programs):
            first = load_item(queue.items, each)
            _merge_members(result, queue, partials, sharing, first, block * ROWS + tl.arange(0, ROWS), TILING)
            stop_timer(timer)
    while index < count:
        merges = item.slot > item.first_slot
        if HAS_SPANS:
            merges &= tl.load(needs_no_merge(partials, item), merges, 0) == 0
        if sharing is not None:
            merges &= load_prefix(sharing, item, has_prefixes).splits == 0
        if merges:
            merge_splits(result, partials, item, _tile_block(item, block, BLOCKS), TILING)
            stop_timer(timer)
        index += programs
        if queue is None:
            item = dense_item(index, tokens, keys, Lengths(), splits, band, TILING)
        elif index < count:
            item = load_item(queue.items, index)
    if CLEARS_UNOWNED:
        clear_unowned(result, owned_begin, owned_end, tokens, TILING.kv_heads * TILING.group)


def merge_blocks(problem: Problem, tiling: Tiling) -> int:
    """The programs that each split of a tile but the first brings to a merge."""
    return max(tiling.rows * problem.result.out.padded.value // _BLOCK.value, 1)


def prepare_merge(
    problem: Problem,
    tiling: Tiling,
    sms: int,
    timer: Timer | None,
    has_spans: bool = False,
    clears_unowned: bool = False,
) -> Callable[[Result, Work], None]:
    """With `has_spans`, the launch before says of each tile whether it `needs_no_merge`."""
    merge, band = _merge.prepare(num_warps=4, maxnreg=_REGISTERS, dependent=True), problem.masking.band
    blocks = merge_blocks(problem, tiling)
    most = max(sms, _PROGRAMS_AN_SM * sms // blocks)
    return lambda result, work: merge(
        min(work.programs, most) * blocks, result, work.queue, work.partials, work.sharing, timer, band,
        work.programs, work.tokens, work.keys, work.splits, blocks, has_spans, clears_unowned, tiling,
    )  # fmt: skip
