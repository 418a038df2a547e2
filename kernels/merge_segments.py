"""The launch that adds, in order, the segments that several programs took of one row tile."""

from collections.abc import Callable

import triton
import triton.language as tl
from triton.language.extra import cuda

from weft_attn.kernels.problem import Problem, Work
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Timer, stop_timer
from weft_attn.kernels.steps.epilogue import Result, epilogue
from weft_attn.kernels.steps.prefixes import Prefix, Sharing, load_prefix, prefix_offsets
from weft_attn.kernels.steps.segments import load_segment
from weft_attn.kernels.steps.softmax import Softmax, add_softmax, empty_softmax
from weft_attn.kernels.steps.split_k import MERGE_ELEMENTS, Partials
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.items import (
    SPLIT_ITEMS,
    Item,
    Lengths,
    Queue,
    dense_item,
    item_rows,
    load_item,
    used_rows,
)

_ROWS = tl.constexpr(4)
_PROGRAMS_AN_ITEM, _PROGRAMS_AN_SM = tl.constexpr(4), 8


@triton.jit
def _add_stored(
    softmax: Softmax, partials: Partials, offset: tl.tensor, live: tl.tensor, count: tl.tensor, PITCH: tl.constexpr
) -> Softmax:
    """The rows at `offset` have `count` segments, one every PITCH rows."""
    WIDTH: tl.constexpr = softmax.acc.shape[1]
    AT_ONCE: tl.constexpr = min(MERGE_ELEMENTS // softmax.acc.numel, 16)
    for done in range(0, count, AT_ONCE):
        loaded: tl.tuple = ()
        for n in tl.static_range(AT_ONCE):
            segment = count - 1 - done - n
            offsets, wanted = offset.to(tl.int64) + segment * PITCH, live & (segment >= 0)
            loaded += (load_segment(partials, offsets, wanted, tl.arange(0, WIDTH), WIDTH),)
        for n in tl.static_range(AT_ONCE):
            softmax = add_softmax(softmax, Softmax(*loaded[n]))  # Triton 3.6 has dropped its names
    return softmax


@triton.jit
def _merge_rows(
    result: Result, partials: Partials, sharing: Sharing | None, item: Item, prefix: Prefix, row: tl.tensor,
    TILING: tl.constexpr,
) -> None:  # fmt: skip
    """A tile that is not split has left its own keys' result after its prefix's segments."""
    HEADS: tl.constexpr = TILING.kv_heads * TILING.group
    rows, softmax = item_rows(item, row, TILING), empty_softmax(_ROWS, result.out.padded)
    offset, count = item.first_slot.to(tl.int64) * TILING.rows + row, tl.where(item.splits > 1, item.splits, 0)
    softmax = _add_stored(softmax, partials, offset, rows.live, count, TILING.rows)
    if sharing is not None:
        offset, count = prefix_offsets(prefix, rows, HEADS), prefix.splits + (item.splits == 1)
        softmax = _add_stored(softmax, sharing, offset, rows.live, count, HEADS)
    epilogue(result, rows, softmax)


@Launcher
@triton.jit(do_not_specialize=["dense_items", "tokens", "keys", "splits"])
def _merge_segments(
    result: Result, queue: Queue | None, partials: Partials, sharing: Sharing | None, lengths: Lengths,
    timer: Timer | None, band: Band, dense_items: tl.tensor, tokens: tl.tensor, keys: tl.tensor, splits: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """A few programs go to each item, and merge its tile's rows in turn if it is the tile's first."""
    TILING: tl.constexpr = CONFIG.tiling
    if CONFIG.dependent_launch:
        cuda.gdc_launch_dependents()  # no launch runs beside a merge, so the next one waits for it
        cuda.gdc_wait()
    programs = tl.num_programs(0) // _PROGRAMS_AN_ITEM
    count = dense_items if queue is None else tl.load(queue.header + SPLIT_ITEMS)
    for index in range(tl.program_id(0) % programs, count, programs):
        if queue is None:
            item = dense_item(index + count * 0, tokens, keys, lengths, splits, band, TILING)
        else:
            item = load_item(queue.items, index + count * 0)
        prefix = load_prefix(sharing, item, True) if sharing is not None else Prefix(0, 0)
        if (item.slot == item.first_slot) & ((item.splits > 1) | (prefix.splits > 0)):
            first = tl.program_id(0) // programs * _ROWS
            for first_row in range(first, used_rows(item, TILING), _PROGRAMS_AN_ITEM * _ROWS):
                _merge_rows(result, partials, sharing, item, prefix, first_row + tl.arange(0, _ROWS), TILING)
                stop_timer(timer)


def prepare_merge_segments(
    problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None
) -> Callable[[Result, Work], None]:
    merge = _merge_segments.prepare(num_warps=4, dependent=config.dependent_launch, enable_fp_fusion=False)
    band, each = problem.masking.band, _PROGRAMS_AN_ITEM.value
    return lambda result, work: merge(
        min(work.programs, _PROGRAMS_AN_SM * sms // each) * each, result, work.queue, work.partials, work.sharing,
        work.lengths, timer, band, work.programs, work.tokens, work.keys, work.splits, config,
    )  # fmt: skip
