"""The two warps that add each step's gradient of q to its slot's sums, in a fixed order."""

from weft_attn.kernels.hopper.backward.fused import Exchange
from weft_attn.kernels.hopper.backward.pipeline import (
    Pipeline,
    count_steps,
    pop_item,
    read_item,
    signal,
    step_rows,
)
from weft_attn.kernels.hopper.backward.plan import Plan
from weft_attn.kernels.hopper.backward.slots import LINES
from weft_attn.kernels.hopper.gluon import await_value, gl, jit, release_value, tma, tma_store
from weft_attn.kernels.hopper.rings import stage_of, wait_for


@jit
def add_in_turn(
    pipe: Pipeline, exchange: Exchange, sums: tma.tensor_descriptor, turns: gl.tensor, plan: Plan,
    PARITY: gl.constexpr, GEOMETRY: gl.constexpr,
) -> None:  # fmt: skip
    """Key tiles add to a slot first to last, so its bits repeat. The first stores, so the sums need no zeros.

    An addition makes three trips to L2, one after another, so each warp takes every other step.
    """
    TILING: gl.constexpr = GEOMETRY.tiling
    ordinal, opened = 0, 0
    item = pop_item(pipe, ordinal)
    while item >= 0:
        tile, kv_head = read_item(plan, item, TILING)
        steps, turn = count_steps(tile, TILING), tile.start // TILING.keys
        for step in range((opened ^ PARITY) & 1, steps, 2):
            row_tile, _, slot = step_rows(tile, kv_head, step, TILING)
            n, follows = opened + step, row_tile < tile.earlier_stop
            if follows:
                await_value(turns + slot, turn)
            wait_for(exchange.staged.full, n)
            for wg in gl.static_range(2):
                line, square = (2 * slot + wg) * LINES, stage_of(exchange.d_q, 2 * n + wg)
                if follows:
                    tma.async_atomic_add(sums, [line, 0], square)
                else:
                    tma_store(sums, [line, 0], square)
            tma.store_wait(0)
            signal(exchange.staged.empty, n)
            release_value(turns + slot, turn + 1)
        ordinal, opened = ordinal + 1, opened + steps
        item = pop_item(pipe, ordinal)
