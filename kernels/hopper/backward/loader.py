"""The warp that claims a program's items, and copies their keys and rows to shared memory."""

from typing import NamedTuple

from weft_attn.kernels.hopper.backward.copies import Sources, clear, clear_hidden_keys, copy
from weft_attn.kernels.hopper.backward.pipeline import (
    Pipeline,
    acquire,
    count_steps,
    is_masked,
    load_statistic,
    push_item,
    read_item,
    signal,
    step_rows,
)
from weft_attn.kernels.hopper.backward.plan import COHORT, KeyTile, Plan
from weft_attn.kernels.hopper.backward.slots import SEEN, STATISTICS
from weft_attn.kernels.hopper.gluon import ONE_WARP, Shared, gl, jit, mbarrier, tma, tma_load
from weft_attn.kernels.hopper.rings import stage_of, wait_for


class Schedule(NamedTuple):
    order: gl.tensor  # the key tiles by rank
    items: gl.tensor


@jit
def _claim(plan: Plan, schedule: Schedule, KV_HEADS: gl.constexpr) -> gl.tensor:
    """A cohort of key tiles runs for one head after another.

    An item waits only for items with earlier tickets, which running programs hold, so the launch cannot deadlock.
    """
    ticket = gl.atomic_add(plan.ticket, 1, sem="relaxed")
    batch, member = ticket // COHORT, ticket % COHORT
    index = gl.load(schedule.order + batch // KV_HEADS * COHORT + member, ticket < schedule.items, 0)
    return gl.where(ticket < schedule.items, index.to(gl.int32) * KV_HEADS + batch % KV_HEADS, -1)


@jit
def _copy_keys(
    pipe: Pipeline, sources: Sources, tile: KeyTile, kv_head: gl.tensor, ordinal: gl.tensor, barrier: Shared,
    GEOMETRY: gl.constexpr,
) -> None:  # fmt: skip
    token, head = tile.first_key + tile.start, kv_head // GEOMETRY.splits
    mbarrier.expect(barrier, GEOMETRY.tiling.keys * GEOMETRY.token_bytes)
    copy(sources.k, pipe.k, ordinal, barrier, tile.request, token, tile.keys, head)
    copy(sources.v, pipe.v, ordinal, barrier, tile.request, token, tile.keys, head)


@jit
def _copy_rows(
    pipe: Pipeline, sources: Sources, statistics: tma.tensor_descriptor, tile: KeyTile, kv_head: gl.tensor,
    step: gl.tensor, n: gl.tensor, barrier: Shared, GEOMETRY: gl.constexpr,
) -> None:  # fmt: skip
    TILING: gl.constexpr = GEOMETRY.tiling
    ROWS: gl.constexpr = TILING.rows
    row_tile, head, slot = step_rows(tile, kv_head, step, TILING)
    token, count = tile.first_row + row_tile * ROWS, gl.minimum(tile.queries - row_tile * ROWS, ROWS)
    acquire(pipe.rows, n)
    mbarrier.expect(barrier, ROWS * (GEOMETRY.token_bytes + 4 * STATISTICS))
    copy(sources.q, pipe.q, n, barrier, tile.request, token, count, head)
    copy(sources.d_out, pipe.d_out, n, barrier, tile.request, token, count, head)
    tma_load(statistics, [slot * STATISTICS, 0], barrier, stage_of(pipe.statistics, n))


@jit
def load(
    pipe: Pipeline, landed: Shared, sources: Sources, statistics: tma.tensor_descriptor, plan: Plan, schedule: Schedule,
    GEOMETRY: gl.constexpr,
) -> None:  # fmt: skip
    """Tokens past a request's end arrive as zeros. A tile with other unused ones reports to `landed`, to be cleared."""
    TILING: gl.constexpr = GEOMETRY.tiling
    ordinal, n, cleared = 0, 0, 0
    item = _claim(plan, schedule, TILING.kv_heads)
    push_item(pipe, ordinal, item)
    while item >= 0:
        tile, kv_head = read_item(plan, item, TILING)
        acquire(pipe.keys, ordinal)
        if tile.first == tile.stop:
            signal(pipe.keys.full, ordinal)
        elif tile.has_hidden_keys == 0:
            _copy_keys(pipe, sources, tile, kv_head, ordinal, stage_of(pipe.keys.full, ordinal), GEOMETRY)
        else:
            _copy_keys(pipe, sources, tile, kv_head, ordinal, stage_of(landed, cleared), GEOMETRY)
            wait_for(landed, cleared)
            clear_hidden_keys(pipe.k + pipe.v, ordinal, plan, item // TILING.kv_heads)
            signal(pipe.keys.full, ordinal)
            cleared += 1

        for step in range(count_steps(tile, TILING)):
            if (tile.has_blind_rows == 0) | ~is_masked(tile, step, TILING):
                _copy_rows(pipe, sources, statistics, tile, kv_head, step, n, stage_of(pipe.rows.full, n), GEOMETRY)
            else:
                _copy_rows(pipe, sources, statistics, tile, kv_head, step, n, stage_of(landed, cleared), GEOMETRY)
                wait_for(landed, cleared)
                clear(pipe.q + pipe.d_out, n, load_statistic(pipe, n, SEEN, ONE_WARP) == 0)
                signal(pipe.rows.full, n)
                cleared += 1
            n += 1
        ordinal, item = ordinal + 1, _claim(plan, schedule, TILING.kv_heads)
        push_item(pipe, ordinal, item)
