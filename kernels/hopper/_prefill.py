"""Prefill on Hopper: one persistent program a multiprocessor, of three producer warps and two warpgroups."""

import torch

from weft_attn.kernels._attend import Work
from weft_attn.kernels._band import Band
from weft_attn.kernels._config import Tiling
from weft_attn.kernels._cost import Rates, dense_cost, planned_cost
from weft_attn.kernels._launch import Launcher, begin_launch
from weft_attn.kernels._result import Result
from weft_attn.kernels._scores import Scoring
from weft_attn.kernels._timer import Timer, start_timer, stop_timer
from weft_attn.kernels._walk import Problem
from weft_attn.kernels._work import BUSY_PROGRAMS, HEADER_SIZE, PROCESSORS, Queue
from weft_attn.kernels.hopper._consumer import Outlet, attend
from weft_attn.kernels.hopper._descriptors import Runs, describe_keys, describe_rows
from weft_attn.kernels.hopper._gluon import fence_async_shared, gl, jit, tma
from weft_attn.kernels.hopper._pipeline import GROUP_ROWS, SWIZZLE, SWIZZLE_COLUMNS, make_desk, make_ring
from weft_attn.kernels.hopper._producers import Source, load_keys, schedule


@Launcher
@jit(do_not_specialize=["page_table", "table_stride", "dense_items", "queries", "keys"])
def _prefill(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor, out: tma.tensor_descriptor,
    k_runs: Runs, v_runs: Runs, result: Result, scoring: Scoring, band: Band, queue: Queue,
    timer: Timer | None, rates: Rates,
    page_table: gl.tensor | None, table_stride: gl.tensor, dense_items: gl.tensor, queries: gl.tensor, keys: gl.tensor,
    PAGE_SIZE: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    DENSE: gl.constexpr = queue.items is None
    WIDTH: gl.constexpr = q.block_shape[3]
    desk = make_desk(q.dtype, WIDTH)
    k_ring, v_ring = make_ring(q.dtype, WIDTH, 8), make_ring(q.dtype, WIDTH, 10)
    staging0 = gl.allocate_shared_memory(q.dtype, [GROUP_ROWS, WIDTH], SWIZZLE)
    staging1 = gl.allocate_shared_memory(q.dtype, [GROUP_ROWS, WIDTH], SWIZZLE)
    fence_async_shared()

    now = begin_launch(True)
    count = dense_items if DENSE else gl.load(queue.header + BUSY_PROGRAMS)
    programs = gl.num_programs(0) if DENSE else gl.minimum(gl.num_programs(0), gl.load(queue.header + PROCESSORS))
    busy = gl.program_id(0) < gl.minimum(count, programs)
    if timer is not None and gl.program_id(0) == 0:
        start_timer(timer, now, busy, dense_cost(queries, keys, band, rates) if DENSE else planned_cost(queue, rates))
    if not busy:
        return
    gl.warp_specialize(
        [
            (attend, (desk, k_ring, v_ring, Outlet(out, staging0, result), scoring, band, 0, DENSE, TILING)),
            (attend, (desk, k_ring, v_ring, Outlet(out, staging1, result), scoring, band, 1, DENSE, TILING)),
            (load_keys, (desk, k_ring, k, k_runs, page_table, table_stride, PAGE_SIZE, TILING)),
            (load_keys, (desk, v_ring, v, v_runs, page_table, table_stride, PAGE_SIZE, TILING)),
            (schedule, (desk, q, Source(queue, count, programs, queries, keys), band, DENSE, TILING)),
        ],
        [4, 1, 1, 1],  # warps and registers of all partitions but the first, which takes the rest
        [240, 24, 24, 24],
    )
    stop_timer(timer)


def prefill(problem: Problem, work: Work, tiling: Tiling, processors: int, timer: Timer | None) -> None:
    """Run unsplit items of 128 aligned rows."""
    q, k, v = problem.q.base, problem.cache.k.base, problem.cache.v.base
    page_size = None if work.page_table is None else k.shape[1]
    width = max(problem.q.padded.value, SWIZZLE_COLUMNS.value)
    (keys, k_runs), (values, v_runs) = describe_keys(k, page_size), describe_keys(v, page_size)
    _prefill(
        min(work.programs, processors),
        describe_rows(q, width, tiling), keys, values, describe_rows(problem.result.out.base, width, tiling),
        k_runs, v_runs, problem.result, problem.scoring, problem.masking.band,
        work.queue or Queue(q.new_zeros(HEADER_SIZE.value, dtype=torch.int32), None), timer, problem.rates,
        work.page_table, work.table_stride, work.programs, q.shape[-3], k.shape[-3],
        page_size, tiling, num_warps=4, dependent=True,
    )  # fmt: skip
