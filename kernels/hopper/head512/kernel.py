"""Prefill with heads of 512. An SM's registers hold the sums of only 64 rows, so two SMs share each load of K and V.

Over an 8-bit cache, whose tiles are half the bytes, each SM works alone. So it does on decodes of up to 64 rows.
"""

import functools
from typing import Any

from weft_attn.kernels.hopper.descriptors import Runs, describe_keys
from weft_attn.kernels.hopper.gluon import fence_async_shared, gl, jit, require_triton_3_8, tma
from weft_attn.kernels.hopper.head512.accumulator import accumulate
from weft_attn.kernels.hopper.head512.dequantise import dequantise
from weft_attn.kernels.hopper.head512.items import ItemIterator
from weft_attn.kernels.hopper.head512.loader import load_keys
from weft_attn.kernels.hopper.head512.pipeline import (
    CTA_ROWS,
    K_COLUMNS,
    KEYS,
    V_COLUMNS,
    allocate_raw_tile,
    make_claim_pipeline,
    make_kv_pipeline,
    make_weight_pipeline,
    tile_layout,
)
from weft_attn.kernels.hopper.head512.scorer import score_keys
from weft_attn.kernels.hopper.tickets import dense_queue
from weft_attn.kernels.merge import prepare_merge
from weft_attn.kernels.problem import Launch, Merge, Operands, Problem, Work
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, count_saved, start_timer, stop_timer
from weft_attn.kernels.steps.cost import dense_cost, planned_cost, saved_bytes
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.formats import PLAIN
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, SHARED_ITEMS, Queue


@Launcher
@jit(do_not_specialize=["page_table", "table_stride", "dense_items", "queries", "keys", "splits"])
def _prefill_512(
    k: tma.tensor_descriptor | None, v: tma.tensor_descriptor | None, k_runs: Runs, v_runs: Runs, problem: Problem,
    queue: Queue, sharing: Sharing | None, partials: Partials | None, timer: Timer | None, page_table: gl.tensor | None,
    table_stride: gl.tensor, dense_items: gl.tensor, queries: gl.tensor, keys: gl.tensor, splits: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    """An 8-bit cache has no descriptors."""
    RAW: gl.constexpr = k is None
    ROWS: gl.constexpr = CTA_ROWS * gl.num_ctas()
    DENSE: gl.constexpr = queue.items is None
    PAGE_SIZE: gl.constexpr = problem.cache.page_size
    QK: gl.constexpr = problem.q.base.dtype.element_ty if problem.q.encoding == PLAIN else gl.float16
    PV: gl.constexpr = gl.float16 if RAW else QK
    k_pipe = make_kv_pipeline(QK, 2 if RAW else 4, K_COLUMNS, READERS=1, EMPTY=8, WARPS=8 if RAW else 5)
    v_pipe = make_kv_pipeline(PV, 2 if RAW else 3, V_COLUMNS, READERS=2, EMPTY=12, WARPS=8 if RAW else 5)
    pipe, claims = make_weight_pipeline(PV, ROWS), None if CONFIG.merge_tokens else make_claim_pipeline()
    stored = gl.allocate_shared_memory(QK, [2, ROWS, K_COLUMNS], tile_layout(gl.num_ctas(), 1, 0))
    k_raw = allocate_raw_tile(problem.cache.k.base.dtype.element_ty) if RAW else None
    v_raw = allocate_raw_tile(problem.cache.v.base.dtype.element_ty) if RAW else None
    fence_async_shared()

    now, band = begin_launch(True), problem.masking.band
    count = dense_items if DENSE else gl.load(queue.header + BUSY_PROGRAMS)
    programs = count if sharing is None else gl.maximum(count, gl.load(queue.header + SHARED_ITEMS))
    if timer is not None and gl.program_id(0) == 0:
        cost = dense_cost(queries, keys, band, problem.rates) if DENSE else planned_cost(queue, problem.rates)
        start_timer(timer, now, count > 0, cost)
        if sharing is not None:
            count_saved(timer, saved_bytes(queue, problem.rates))
    run = gl.to_tensor(1 if k is None else k.block_shape[3])
    items = ItemIterator(queue, sharing, claims, count, queries, keys, splits, band, run)
    WORKERS: gl.constexpr = 3 if RAW else 4
    gl.warp_specialize(
        [
            (score_keys, (k_pipe, pipe, stored, items, problem, CONFIG)),
            (accumulate, (v_pipe, pipe, items, problem, partials, timer, 0, CONFIG)),
            (accumulate, (v_pipe, pipe, items, problem, partials, timer, 1, CONFIG)),
            (dequantise, (k_raw, k_pipe, v_raw, v_pipe, items, problem.cache, page_table, table_stride, CONFIG))
            if RAW
            else (load_keys, (k_pipe, items, k, k_runs, page_table, table_stride, PAGE_SIZE, True, CONFIG)),
            (load_keys, (v_pipe, items, v, v_runs, page_table, table_stride, PAGE_SIZE, False, CONFIG)),
        ][: WORKERS + 1],
        [4, 4, 4] if RAW else [4, 4, 1, 1],  # warps and registers of all partitions but the first, which takes the rest
        [160, 160, 56] if RAW else [160, 160, 24, 24],
    )
    if gl.program_id(0) < programs:
        stop_timer(timer)


def prepare(problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    require_triton_3_8()
    k, v, tiling = problem.cache.k.base, problem.cache.v.base, config.tiling
    ctas, page_size = -(-tiling.rows // CTA_ROWS.value), None if problem.cache.page_size is None else k.shape[1]
    (keys, k_runs), (values, v_runs) = (describe_keys(x, page_size, KEYS.value, ctas=ctas) for x in (k, v))
    prefill = _prefill_512.prepare(num_warps=4, num_ctas=ctas, dependent=True)
    merge, last_merge = (prepare_merge(problem, tiling, sms, timer, clears_unowned=clears) for clears in (False, True))
    is_raw = k.itemsize == 1

    def launch(problem: tuple[Any, ...], operands: Operands, work: Work) -> Merge | None:
        k, v = (None, None) if is_raw else (keys(operands[1]), values(operands[2]))
        queue = work.queue or dense_queue(operands[0])
        prefill(
            min(work.programs, sms // ctas), k, v, k_runs, v_runs, problem, queue, work.sharing, work.partials, timer,
            work.page_table, work.table_stride, work.programs, work.tokens, work.keys, work.splits, config,
        )  # fmt: skip
        if work.clears_unowned:
            return last_merge(problem[2], work)
        return None if work.partials is None else functools.partial(merge, problem[2], work)

    return launch
