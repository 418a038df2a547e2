"""The two passes over the rows: one before the main kernel, for their statistics, and one after, for q's gradient.

Each tile of one head's rows has a slot in the buffers that lie between the kernels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.masks import row_spans
from weft_attn.kernels.steps.statistics import Upstream, base_from_lse, store_stats
from weft_attn.kernels.tiles.batch import Layout, find_tile, load_request
from weft_attn.kernels.tiles.items import Item, at_rows, item_rows, whole_item
from weft_attn.kernels.tiles.views import View, store_rows

# A row's statistics: the bits of two floats, and the span of keys that it sees.
BASE, DELTA, FIRST_SEEN, SEEN, STATISTICS = map(tl.constexpr, range(5))
SUMS = tl.constexpr(2 * 64 * 64)  # of a tile of q's gradient, which is a square for each warpgroup
LINES = tl.constexpr(64 * 64 // 32)  # TMA moves a square as so many lines of 128 bytes


class Slots(NamedTuple):
    statistics: Any  # int32 [slots, STATISTICS, rows]
    sums: Any  # float32 [slots, SUMS], each square in the order of a warpgroup's registers
    turns: Any  # int32 [slots]: 0, or one more than the last key tile that has added to the sums


@triton.jit
def _slot_item(
    layout: Layout, requests: tl.tensor, tokens: tl.tensor, keys: tl.tensor, TILING: tl.constexpr
) -> tuple[Item, tl.tensor]:
    """The tile whose slot is this program's number, and whether there is one."""
    ROWS: tl.constexpr = TILING.rows
    slot = tl.program_id(0)
    number, tile = find_tile(layout.row_offsets, requests, tokens, slot // TILING.head_blocks, ROWS)
    item = whole_item(load_request(layout, tokens, keys, number), tile * ROWS, slot % TILING.head_blocks)
    return item, (tile >= 0) & (item.token < item.queries)


@Launcher
@triton.jit(do_not_specialize=["requests", "tokens", "keys"])
def _backward_statistics(
    problem: Problem, upstream: Upstream, slots: Slots, layout: Layout, timer: Timer | None,
    requests: tl.tensor, tokens: tl.tensor, keys: tl.tensor, TILING: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = TILING.rows
    slot = tl.program_id(0).to(tl.int64)
    if timer is not None and slot == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    item, exists = _slot_item(layout, requests, tokens, keys, TILING)
    if exists:
        rows = item_rows(item, tl.arange(0, ROWS), TILING)
        base = base_from_lse(problem.result, rows)
        stats = store_stats(upstream, problem.result, rows, base, base)
        if slots.turns is not None:
            tl.store(slots.turns + slot, 0)
        lo, hi = row_spans(problem.masking, item, rows)
        own = slots.statistics + slot * STATISTICS * ROWS + tl.arange(0, ROWS)
        tl.store(own + BASE * ROWS, stats.base.to(tl.int32, bitcast=True))
        tl.store(own + DELTA * ROWS, tl.where(lo < hi, stats.delta, 0.0).to(tl.int32, bitcast=True))
        tl.store(own + FIRST_SEEN * ROWS, lo)
        tl.store(own + SEEN * ROWS, tl.where(lo < hi, hi - lo, 0))
    stop_timer(timer)


@triton.jit
def _from_registers(sums: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Undo `_in_register_order`. The squares lie side by side in a tile of 64 rows, and else one above the other."""
    sums = sums.reshape(2, 8, 4, 8, 4, 2, 2)
    if ROWS == 64:
        return sums.permute(2, 5, 3, 0, 1, 4, 6).reshape(64, 128)
    else:
        return sums.permute(0, 2, 5, 3, 1, 4, 6).reshape(128, 64)


@Launcher
@triton.jit(do_not_specialize=["requests", "tokens", "keys"])
def _backward_round(
    slots: Slots, d_q: View, scale: tl.tensor, layout: Layout, timer: Timer | None,
    requests: tl.tensor, tokens: tl.tensor, keys: tl.tensor, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """From the sums to the gradient of q. A slot that no key tile has added to was never written."""
    ROWS: tl.constexpr = TILING.rows
    slot = tl.program_id(0).to(tl.int64)
    if timer is not None and slot == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    item, exists = _slot_item(layout, requests, tokens, keys, TILING)
    if exists:
        sums = tl.load(slots.sums + slot * SUMS + tl.arange(0, SUMS), tl.load(slots.turns + slot) != 0, 0.0)
        rows = item_rows(item, tl.arange(0, ROWS), TILING)
        store_rows(d_q, at_rows(d_q, rows), tl.arange(0, SUMS // ROWS), _from_registers(sums * scale, ROWS), rows.live)
    stop_timer(timer)
