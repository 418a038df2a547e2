"""The portable attention kernel. Prefill and decode are this one kernel, with different tiles and work items."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda

from weft_attn.kernels.merge import prepare_merge
from weft_attn.kernels.merge_segments import prepare_merge_segments
from weft_attn.kernels.portable.forward import forward
from weft_attn.kernels.problem import Launch, Operands, Problem, Work
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import (
    Cost,
    Timer,
    clock,
    count_launch,
    count_saved,
    count_split,
    read_timer,
    stop_timer,
)
from weft_attn.kernels.steps.cost import dense_cost, planned_cost, saved_bytes
from weft_attn.kernels.steps.epilogue import clear_unowned, epilogue
from weft_attn.kernels.steps.keys import request_pages
from weft_attn.kernels.steps.prefixes import (
    Sharing,
    add_prefix,
    claim_item,
    gather_members,
    load_prefix,
    own_offsets,
    shared_epilogue,
    tall_queue,
)
from weft_attn.kernels.steps.segments import store_segment
from weft_attn.kernels.steps.split_k import Partials, split_epilogue, store_partials
from weft_attn.kernels.steps.tma import Descriptors, describe_tiles
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.items import (
    BUSY_PROGRAMS,
    SHARED_ITEMS,
    Item,
    Lengths,
    Queue,
    dense_item,
    item_rows,
    load_item,
    owned_span,
    used_rows,
)


@triton.jit
def _attend_shared(
    problem: Problem, sharing: Sharing, count: tl.tensor, page_table: tl.tensor, table_stride: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Take shared items until none is left. Returns the goal for `add_prefix`."""
    TILING: tl.constexpr = CONFIG.tiling
    index, goal = claim_item(sharing, count)
    while index < count:
        shared = load_item(sharing.items, index)
        item, rows, place = gather_members(sharing, shared, tl.arange(0, TILING.rows), TILING)
        pages = request_pages(page_table, table_stride, shared.request)
        softmax = forward(problem, pages, None, item, rows, CONFIG)
        if TILING.segment:
            WIDTH: tl.constexpr = softmax.acc.shape[1]
            store_segment(sharing, place, rows.live, tl.arange(0, WIDTH), softmax, WIDTH)
        else:
            shared_epilogue(sharing, place, rows, softmax, TILING)
        index, goal = claim_item(sharing, count)
    return goal


@triton.jit
def _attend_segments(
    problem: Problem, partials: Partials | None, sharing: Sharing | None, timer: Timer | None, item: Item,
    pages: tl.tensor | None, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """An item under batch invariance. If it has only some of its rows' keys, it leaves them to the merge launch."""
    TILING: tl.constexpr = CONFIG.tiling
    WIDTH: tl.constexpr = problem.cache.v.padded
    for first_row in range(0, used_rows(item, TILING), CONFIG.rows):
        row, column = first_row + tl.arange(0, CONFIG.rows), tl.arange(0, WIDTH)
        rows = item_rows(item, row, TILING)
        softmax = forward(problem, pages, None, item, rows, CONFIG)
        if partials is not None and item.splits > 1:
            store_segment(partials, item.slot.to(tl.int64) * TILING.rows + row, rows.live, column, softmax, WIDTH)
        elif sharing is not None and load_prefix(sharing, item, True).splits > 0:
            offset = own_offsets(load_prefix(sharing, item, True), rows, TILING)
            store_segment(sharing, offset, rows.live, column, softmax, WIDTH)
        else:
            epilogue(problem.result, rows, softmax)
    if item.splits > 1:
        count_split(timer)


@triton.jit
def _attend_lower(
    problem: Problem, partials: Partials | None, sharing: Sharing | None, goal: tl.tensor | None, item: Item,
    first_row: tl.tensor, pages: tl.tensor | None, tma: Descriptors | None, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of a tall tile. Its top rows come last, and announce the partial results of all."""
    TILING: tl.constexpr = CONFIG.tiling
    row = first_row + tl.arange(0, CONFIG.rows)
    rows = item_rows(item, row, TILING)
    softmax = forward(problem, pages, tma, item, rows, CONFIG)
    if sharing is not None:
        prefix = load_prefix(sharing, item, item.slot == item.first_slot)
        softmax, _ = add_prefix(softmax, sharing, prefix, goal, rows, TILING)
    if partials is None or item.splits == 1:
        epilogue(problem.result, rows, softmax)
    else:
        store_partials(partials, item.slot.to(tl.int64) * TILING.rows + row, rows.live, softmax, TILING.keeps_row_sums)


@triton.jit
def _attend_own(
    problem: Problem, queue: Queue | None, partials: Partials | None, sharing: Sharing | None, goal: tl.tensor | None,
    timer: Timer | None, item: Item, busy: tl.tensor, page_table: tl.tensor | None, table_stride: tl.tensor,
    tma: Descriptors | None, tokens: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Take an item and its successors."""
    TILING: tl.constexpr = CONFIG.tiling
    while busy:
        if TILING.segment:
            pages = request_pages(page_table, table_stride, item.request)
            _attend_segments(problem, partials, sharing, timer, item, pages, CONFIG)
        else:
            if CONFIG.rows < TILING.rows:  # the plan is that of a kernel with taller tiles
                for first_row in range(CONFIG.rows, used_rows(item, TILING), CONFIG.rows):
                    pages = request_pages(page_table, table_stride, item.request)
                    _attend_lower(problem, partials, sharing, goal, item, first_row, pages, tma, CONFIG)
            rows = item_rows(item, tl.arange(0, CONFIG.rows), TILING)
            pages = request_pages(page_table, table_stride, item.request)
            if sharing is not None:  # a tile's first split takes the prefix
                prefix = load_prefix(sharing, item, item.slot == item.first_slot)
            softmax = forward(problem, pages, tma, item, rows, CONFIG)
            if sharing is not None:
                softmax, goal = add_prefix(softmax, sharing, prefix, goal, rows, TILING)
            if partials is None or item.splits == 1:
                epilogue(problem.result, rows, softmax)
            else:
                combines = tokens > CONFIG.merge_tokens if CONFIG.merge_tokens else True
                split_epilogue(partials, problem.result, item, rows, softmax, combines, TILING)
                count_split(timer)
        busy = item.successor != 0
        if not busy:
            stop_timer(timer)
        elif queue is not None:
            item = load_item(queue.items, item.successor)


@Launcher
@triton.jit(do_not_specialize=["page_table", "table_stride", "tokens", "keys", "splits", "beside"])
def _attend(
    problem: Problem, queue: Queue | None, partials: Partials | None, sharing: Sharing | None, lengths: Lengths,
    timer: Timer | None, page_table: tl.tensor | None, table_stride: tl.tensor, tokens: tl.tensor, keys: tl.tensor,
    splits: tl.tensor, beside: tl.tensor, k_desc: tl.tensor_descriptor | None, v_desc: tl.tensor_descriptor | None,
    CLEARS_UNOWNED: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Program p helps with the shared prefixes, then takes item p and its successors."""
    TILING: tl.constexpr = CONFIG.tiling
    SHARED: tl.constexpr = None if sharing is None else CONFIG.shared
    program = tl.program_id(0)
    if queue is not None:  # the planner lets no kernel start before it has ended, so this needs no wait
        item, busy = load_item(queue.items, program), program < tl.load(queue.header + BUSY_PROGRAMS)
        owned_begin, owned_end = owned_span(queue)
        shared_items, cost = tl.load(queue.header + SHARED_ITEMS), planned_cost(queue, problem.rates)
    prefixes_done = False if sharing is None else (beside != 0) & (tl.load(sharing.tall_header + BUSY_PROGRAMS) > 0)
    if CONFIG.dependent_launch:
        if (beside == 0) | prefixes_done:
            cuda.gdc_wait()
        cuda.gdc_launch_dependents()
    now = clock()
    if queue is None:
        item, busy = dense_item(program, tokens, keys, lengths, splits, problem.masking.band, TILING), program >= 0
        cost = dense_cost(tokens, keys, problem.masking.band, problem.rates)
    if timer is not None:
        reading = read_timer(timer, program == 0)

    tma = None if k_desc is None else Descriptors(k_desc, v_desc)
    alone = busy if sharing is None else busy & (shared_items == 0)  # its own copy: a prefix costs the loop registers
    _attend_own(problem, queue, partials, None, None, timer, item, alone, page_table, table_stride, tma, tokens, CONFIG)
    if sharing is not None and shared_items != 0:
        goal = tl.full([], 0, tl.int64)
        if not prefixes_done:
            goal = _attend_shared(problem, sharing, shared_items, page_table, table_stride, SHARED)
        if timer is not None and program == 0:
            count_saved(timer, saved_bytes(queue, problem.rates))
        _attend_own(
            problem, queue, partials, sharing, goal, timer, item, busy, page_table, table_stride, tma, tokens, CONFIG
        )

    if timer is not None and program == 0:
        if sharing is not None and not prefixes_done:
            tall = planned_cost(tall_queue(sharing), problem.rates)
            cost = Cost(cost.bytes + tall.bytes, cost.flops + tall.flops)
        count_launch(timer, reading, now, busy, cost)
    if CLEARS_UNOWNED:
        clear_unowned(problem.result, owned_begin, owned_end, tokens, TILING.kv_heads * TILING.group)
    if CONFIG.dependent_launch and program == tl.num_programs(0) - 1:
        cuda.gdc_wait()  # whoever waits for this launch has then waited for the one beside it


def prepare(problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    attend = _attend.prepare(
        num_warps=config.warps, num_stages=config.stages, dependent=config.dependent_launch,
        enable_fp_fusion=not config.tiling.segment,
    )  # fmt: skip
    merge, by_segments = prepare_merge(problem, config.tiling, sms, timer), config.tiling.segment > 0
    merge_segments = prepare_merge_segments(problem, config, sms, timer)
    if config.uses_tma:
        describe_k, describe_v = (describe_tiles(view, config.tiling.keys) for view in problem.cache[:2])

    def launch(problem: tuple[Any, ...], operands: Operands, work: Work) -> None:
        programs, tokens, keys, partials, splits, lengths, queue, pages, stride, sharing, clears, beside, _ = work
        k_tiles, v_tiles = (describe_k(operands[1]), describe_v(operands[2])) if config.uses_tma else (None, None)
        attend(
            programs, problem, queue, partials, sharing, lengths, timer, pages, stride, tokens, keys, splits, beside,
            k_tiles, v_tiles, clears, config,
        )  # fmt: skip
        if tokens <= config.merge_tokens:  # the shared prefixes are in the partial results already
            merge(problem[2], Work(programs, tokens, keys, partials, splits, lengths, queue))
        elif by_segments and (queue is not None or splits > 1):
            merge_segments(problem[2], work)

    return launch
