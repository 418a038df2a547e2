"""Prefill with heads of 512. An SM's registers hold the sums of only 64 rows, so two SMs share each load of K and V."""

from typing import Any

from weft_attn.kernels.hopper.descriptors import Runs, describe_keys
from weft_attn.kernels.hopper.gluon import fence_async_shared, gl, jit, require_triton_3_8, tma
from weft_attn.kernels.hopper.head512.accumulator import accumulate
from weft_attn.kernels.hopper.head512.items import ItemIterator
from weft_attn.kernels.hopper.head512.loader import load_keys
from weft_attn.kernels.hopper.head512.pipeline import (
    K_COLUMNS,
    KEYS,
    V_COLUMNS,
    make_kv_pipeline,
    make_weight_pipeline,
    tile_layout,
)
from weft_attn.kernels.hopper.head512.scorer import score_keys
from weft_attn.kernels.problem import Launch, Operands, Problem, Work
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, start_timer, stop_timer
from weft_attn.kernels.steps.cost import dense_cost, planned_cost
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, Queue


@Launcher
@jit(do_not_specialize=["page_table", "table_stride", "dense_items", "queries", "keys"])
def _prefill_512(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, k_runs: Runs, v_runs: Runs, problem: Problem,
    queue: Queue | None, timer: Timer | None, page_table: gl.tensor | None, table_stride: gl.tensor,
    dense_items: gl.tensor, queries: gl.tensor, keys: gl.tensor, PAGE_SIZE: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    k_pipe = make_kv_pipeline(k.dtype, 4, K_COLUMNS, EMPTY=8)
    v_pipe = make_kv_pipeline(v.dtype, 3, V_COLUMNS, EMPTY=12)
    pipe = make_weight_pipeline(v.dtype, TILING.rows)
    stored = gl.allocate_shared_memory(k.dtype, [2, TILING.rows, K_COLUMNS], tile_layout(gl.num_ctas(), 1, 0))
    fence_async_shared()

    now, band = begin_launch(True), problem.masking.band
    count = dense_items if queue is None else gl.load(queue.header + BUSY_PROGRAMS)
    if timer is not None and gl.program_id(0) == 0:
        cost = dense_cost(queries, keys, band, problem.rates) if queue is None else planned_cost(queue, problem.rates)
        start_timer(timer, now, count > 0, cost)
    items = ItemIterator(queue, count, queries, keys, band, gl.to_tensor(k.block_shape[3]))
    gl.warp_specialize(
        [
            (score_keys, (k_pipe, pipe, stored, items, problem.q, problem.scoring.unit, TILING)),
            (accumulate, (v_pipe, pipe, items, problem.result, 0, TILING)),
            (accumulate, (v_pipe, pipe, items, problem.result, 1, TILING)),
            (load_keys, (k_pipe, items, k, k_runs, page_table, table_stride, PAGE_SIZE, TILING)),
            (load_keys, (v_pipe, items, v, v_runs, page_table, table_stride, PAGE_SIZE, TILING)),
        ],
        [4, 4, 1, 1],  # warps and registers of all partitions but the first, which takes the rest
        [160, 160, 24, 24],
    )
    if gl.program_id(0) < count:
        stop_timer(timer)


def prepare(problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    require_triton_3_8()
    k, v, tiling = problem.cache.k.base, problem.cache.v.base, config.tiling
    ctas, page_size = tiling.rows // 64, None if problem.cache.page_size is None else k.shape[1]
    (keys, k_runs), (values, v_runs) = (describe_keys(x, page_size, KEYS.value, ctas=ctas) for x in (k, v))
    prefill = _prefill_512.prepare(num_warps=4, num_ctas=ctas, dependent=True)

    def launch(problem: tuple[Any, ...], operands: Operands, work: Work) -> None:
        prefill(
            min(work.programs, sms // ctas), keys(operands[1]), values(operands[2]), k_runs, v_runs, problem,
            work.queue, timer, work.page_table, work.table_stride, work.programs, work.tokens, work.keys, page_size,
            tiling,
        )  # fmt: skip

    return launch
