"""The backward pass on Hopper: one persistent program per SM holds a tile of keys, while rows are streamed past."""

from collections.abc import Callable

import torch

from weft_attn.kernels.backward import Backward
from weft_attn.kernels.hopper.backward.adder import add_in_turn
from weft_attn.kernels.hopper.backward.copies import Source, Sources
from weft_attn.kernels.hopper.backward.fused import consume, make_exchange
from weft_attn.kernels.hopper.backward.geometry import choose_geometry, choose_splits
from weft_attn.kernels.hopper.backward.loader import Schedule, load
from weft_attn.kernels.hopper.backward.pipeline import make_pipeline
from weft_attn.kernels.hopper.backward.plan import COHORT, KEY_TILE_SIZE, Plan, _backward_plan
from weft_attn.kernels.hopper.backward.queries import ROWS, _backward_wide_queries
from weft_attn.kernels.hopper.backward.slots import (
    LINES,
    STATISTICS,
    SUMS,
    Slots,
    _backward_round,
    _backward_statistics,
)
from weft_attn.kernels.hopper.backward.wide import make_handover, sum_keys, sum_values
from weft_attn.kernels.hopper.descriptors import Descriptor, Runs, describe_keys
from weft_attn.kernels.hopper.gluon import barriers, fence_async_shared, gl, jit, require_triton_3_8, swizzle, tma
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.views import View, view

_UNSWIZZLED, _SWIZZLED = gl.NVMMASharedLayout(0, 32), swizzle(32, 32)


@Launcher
@jit(do_not_specialize=["items"])
def _backward(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor, d_out: tma.tensor_descriptor,
    q_runs: Runs, k_runs: Runs, v_runs: Runs, d_out_runs: Runs, statistics: tma.tensor_descriptor,
    sums: tma.tensor_descriptor | None, turns: gl.tensor | None, problem: Problem, d_k: View, d_v: View, plan: Plan,
    timer: Timer | None, order: gl.tensor, items: gl.tensor, GEOMETRY: gl.constexpr,
) -> None:  # fmt: skip
    pipe, landed = make_pipeline(q.dtype, GEOMETRY), barriers(1, 1)
    between = make_exchange(q.dtype, GEOMETRY) if GEOMETRY.fused else make_handover()
    fence_async_shared()
    if timer is not None and gl.program_id(0) == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    sources = Sources(Source(q, q_runs), Source(k, k_runs), Source(v, v_runs), Source(d_out, d_out_runs))
    schedule = Schedule(order, items)
    if GEOMETRY.fused:
        gl.warp_specialize(
            [
                (consume, (pipe, between, problem, plan, d_k, d_v, 0, GEOMETRY)),
                (consume, (pipe, between, problem, plan, d_k, d_v, 1, GEOMETRY)),
                (load, (pipe, landed, sources, statistics, plan, schedule, GEOMETRY)),
                (add_in_turn, (pipe, between, sums, turns, plan, 0, GEOMETRY)),
                (add_in_turn, (pipe, between, sums, turns, plan, 1, GEOMETRY)),
            ],
            [4, 1, 1, 1],  # warps and registers of all partitions but the first, which takes the rest
            [240, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (sum_values, (pipe, between, problem, plan, d_v, GEOMETRY)),
                (sum_keys, (pipe, between, problem, plan, d_k, GEOMETRY)),
                (load, (pipe, landed, sources, statistics, plan, schedule, GEOMETRY)),
            ],
            [4, 1],
            [232, 40],
        )
    stop_timer(timer)


def _lines(buffer: torch.Tensor, box: list[int], layout: gl.NVMMASharedLayout) -> Descriptor:
    return Descriptor(buffer, [buffer.numel() // box[1], box[1]], [box[1], 1], box, layout)


def _sources(call: Backward) -> tuple[torch.Tensor, ...]:
    return call.problem.q.base, call.problem.cache.k.base, call.problem.cache.v.base, call.upstream.d_out.base


def _make_slots(like: torch.Tensor, count: int, tiling: Tiling, fused: bool) -> Slots:
    statistics = like.new_empty((count, STATISTICS.value, tiling.rows), dtype=torch.int32)
    if not fused:
        return Slots(statistics, None, None)
    return Slots(statistics, like.new_empty((count, SUMS.value), dtype=torch.float32), statistics.new_empty(count))


def _make_plan(like: torch.Tensor, count: int, tiling: Tiling) -> Plan:
    seen, ranks = like.new_empty((count, tiling.keys), dtype=torch.int8), like.new_empty(count, dtype=torch.int32)
    return Plan(ranks.new_empty((count, KEY_TILE_SIZE.value)), seen, ranks, ranks.new_empty(1))


def _make_partials(gradient: View, splits: int) -> View:
    *outer, heads, width = gradient.base.shape
    return view(gradient.base.new_zeros((*outer, heads * splits, width), dtype=torch.float32))


def _whole_cohorts(tiles: int) -> int:
    return -(-tiles // COHORT.value) * COHORT.value


def prepare(call: Backward, config: LaunchConfig, sms: int) -> Callable[[Backward], None]:
    """The function that it returns serves all calls that differ from this one only in their addresses."""
    require_triton_3_8()
    tiling, sizes = config.tiling, call.sizes
    geometry = choose_geometry(tiling, call.d_k.base.shape[-1], call.d_v.base.shape[-1])
    boxes = tiling.rows, tiling.keys, tiling.keys, tiling.rows
    described = (describe_keys(tensor, None, tokens) for tensor, tokens in zip(_sources(call), boxes, strict=True))
    describers, runs = zip(*described, strict=True)
    slot_count = call.tiles(call.d_q, tiling.rows) * tiling.head_blocks
    key_tiles, row_tiles = call.tiles(call.d_k, tiling.keys), call.tiles(call.d_q, ROWS.value)
    planned = _whole_cohorts(key_tiles)
    splits = choose_splits(tiling.group, key_tiles * tiling.kv_heads, sms)
    split, items = geometry.split(splits), planned * tiling.kv_heads * splits
    fill_slots, fill_plan, by_keys, by_queries, round_sums = (
        kernel.prepare(num_warps=4)
        for kernel in (_backward_statistics, _backward_plan, _backward, _backward_wide_queries, _backward_round)
    )

    def launch(call: Backward) -> None:
        problem, upstream, layout, _, d_q, d_k, d_v, timer = call
        slots, plan = _make_slots(d_q.base, slot_count, tiling, geometry.fused), _make_plan(d_q.base, planned, tiling)
        fill_slots(slot_count, problem, upstream, slots, layout, timer, *sizes, tiling)
        fill_plan(planned, problem.masking, upstream.huge, plan, layout, timer, *sizes, key_tiles, tiling)
        sources = [describe(tensor) for describe, tensor in zip(describers, _sources(call), strict=True)]
        statistics = _lines(slots.statistics, [STATISTICS.value, tiling.rows], _UNSWIZZLED)
        sums = _lines(slots.sums, [LINES.value, 32], _SWIZZLED) if geometry.fused else None
        parts = (d_k, d_v) if splits == 1 else (_make_partials(d_k, splits), _make_partials(d_v, splits))
        by_keys(
            min(items, sms), *sources, *runs, statistics, sums, slots.turns, problem, *parts, plan, timer,
            plan.ranks.argsort(stable=True), items, split,
        )  # fmt: skip
        if splits > 1:
            for gradient, partials in zip((d_k, d_v), parts, strict=True):
                gradient.base.copy_(partials.base.unflatten(-2, (-1, splits)).sum(-2))
        if geometry.fused:
            round_sums(slot_count, slots, d_q, problem.scoring.scale, layout, timer, *sizes, tiling)
        else:
            by_queries(
                _whole_cohorts(row_tiles) * tiling.head_blocks, *sources, *runs, problem, upstream, d_q, plan, layout,
                timer, *sizes, row_tiles, geometry,
            )  # fmt: skip

    return launch
