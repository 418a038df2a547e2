"""Prefill on Hopper: one persistent program per SM, made of two consumer warpgroups and the warps that feed them."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from weft_attn.kernels.dequantise import dequantise_to_scratch
from weft_attn.kernels.hopper.descriptors import Runs, as_base, describe_keys, describe_rows
from weft_attn.kernels.hopper.gluon import fence_async_shared, gdc_wait, gl, jit, require_triton_3_8, tma
from weft_attn.kernels.hopper.prefill.consumer import consume
from weft_attn.kernels.hopper.prefill.dequantise import dequantise
from weft_attn.kernels.hopper.prefill.epilogue import EpilogueParams
from weft_attn.kernels.hopper.prefill.geometry import Variant, choose_geometry
from weft_attn.kernels.hopper.prefill.handover import make_handover
from weft_attn.kernels.hopper.prefill.loader import load_keys
from weft_attn.kernels.hopper.prefill.pipeline import (
    WG_ROWS,
    ItemPipeline,
    KVPipeline,
    allocate_tiles,
    make_item_pipeline,
    make_pipelines,
)
from weft_attn.kernels.hopper.prefill.rotation import make_matrices
from weft_attn.kernels.hopper.prefill.scheduler import SchedulerParams, schedule
from weft_attn.kernels.hopper.tickets import dense_queue
from weft_attn.kernels.merge import prepare_merge
from weft_attn.kernels.merge_segments import prepare_merge_segments
from weft_attn.kernels.problem import Launch, Merge, Operands, Problem, Work
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, count_saved, start_timer, stop_timer
from weft_attn.kernels.steps.cost import dense_cost, planned_cost, saved_bytes
from weft_attn.kernels.steps.epilogue import Result, clear_unowned
from weft_attn.kernels.steps.prefixes import Sharing, tall_queue
from weft_attn.kernels.steps.scratch import SCRATCH_DTYPE
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.formats import FORMATS, CacheFormat
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, SHARED_ITEMS, SMS, Queue, owned_span
from weft_attn.kernels.tiles.nibbles import codes_of
from weft_attn.kernels.tiles.views import format_of

_FILLERS_AN_SM = 4
_BOX_BITS = 1024  # of a row of one copy, as the widest swizzle allows


@jit
def _consumer(
    items: ItemPipeline, k_pipe: KVPipeline, v_pipe: KVPipeline, problem: Problem, params: EpilogueParams,
    matrices: gl.tuple, work: SchedulerParams, timer: Timer | None, WG: gl.constexpr, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """The first has time to start the timer, while its first tiles are on their way."""
    now = begin_launch(True)
    if WG == 0 and timer is not None and not VARIANT.from_scratch and gl.program_id(0) == 0:
        if VARIANT.dense:
            start_timer(timer, now, True, dense_cost(work.queries, work.keys, problem.masking.band, problem.rates))
        else:
            start_timer(timer, now, True, planned_cost(work.queue, problem.rates))
        if work.sharing is not None and not VARIANT.shared:
            count_saved(timer, saved_bytes(work.queue, problem.rates))
    consume(items, k_pipe, v_pipe, problem, params, matrices, WG, VARIANT)


@jit
def _clear_unowned(result: Result, queue: Queue, tokens: gl.tensor, HEADS: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    begin, end = owned_span(queue)
    if end - begin < tokens:
        lane = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
        column = gl.arange(0, result.out.padded, gl.SliceLayout(0, LAYOUT))
        gdc_wait()
        clear_unowned(result, begin, end, tokens, HEADS, lane, column)


@Launcher
@jit(do_not_specialize=["page_table", "table_stride", "dense_items", "queries", "keys", "splits"])
def _prefill(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, q: tma.tensor_descriptor | None,
    out: tma.tensor_descriptor | None, q_rest: tma.tensor_descriptor | None, k_rest: tma.tensor_descriptor | None,
    v_rest: tma.tensor_descriptor | None, k_runs: Runs, v_runs: Runs, problem: Problem, queue: Queue,
    partials: Partials | None, sharing: Sharing | None, timer: Timer | None, page_table: gl.tensor | None,
    table_stride: gl.tensor, dense_items: gl.tensor, queries: gl.tensor, keys: gl.tensor, splits: gl.tensor,
    CLEARS_UNOWNED: gl.constexpr, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """The rest of a row has a descriptor of its own where it is narrower than the first one's box.

    A plan is older than the launch before, so each warp waits for that launch only when it needs more than the plan.
    """
    TILES: gl.constexpr = VARIANT.geometry
    WORKERS: gl.constexpr = 5 if TILES.dequantises_v else 4
    Q: gl.constexpr = gl.float8e4nv if TILES.q_bytes == 1 else problem.q.base.dtype.element_ty
    QK: gl.constexpr = gl.float16 if TILES.k_bits == 4 or VARIANT.from_scratch else Q
    items = make_item_pipeline(Q, TILES.held, TILES.rest, READERS=WORKERS)
    k_pipe, v_pipe, k_raw, v_raw = make_pipelines(QK, k, v, problem.cache, TILES)
    staging0 = None if out is None else allocate_tiles(out.dtype, 1, WG_ROWS, TILES.out_columns).index(0)
    staging1 = None if out is None else allocate_tiles(out.dtype, 1, WG_ROWS, TILES.out_columns).index(0)
    handover = make_handover(TILES.out_columns) if VARIANT.splits_keys else None
    fence_async_shared()

    if VARIANT.shared:
        queue = tall_queue(sharing)
    count, sms = dense_items, gl.num_programs(0)
    if not VARIANT.dense:
        count = gl.load(queue.header + BUSY_PROGRAMS)
        sms = gl.minimum(sms, gl.load(queue.header + SMS))
    if CLEARS_UNOWNED:
        _clear_unowned(problem.result, queue, queries, VARIANT.tiling.kv_heads * VARIANT.tiling.group)
    # The other SMs take the decodes: by segments from the back of this queue, or else in a launch of their own.
    programs, at_front = (gl.num_programs(0), sms) if VARIANT.tiling.segment else (sms, None)
    shared_count = 0 if sharing is None or VARIANT.shared else gl.load(queue.header + SHARED_ITEMS)
    if gl.program_id(0) >= gl.maximum(gl.minimum(count, programs), shared_count * VARIANT.some_shared):
        if gl.program_id(0) == 0:  # or the launch could end before the one that it follows
            gdc_wait()
        return
    matrices = make_matrices(problem.cache.k, TILES.columns) if TILES.rotates else ()
    params = SchedulerParams(queue, partials, sharing, shared_count, count, programs, at_front, queries, keys, splits)
    first = EpilogueParams(out, staging0, partials, sharing, handover)
    second = EpilogueParams(out, staging1, partials, sharing, handover)
    gl.warp_specialize(
        [
            (_consumer, (items, k_pipe, v_pipe, problem, first, matrices, params, timer, 0, VARIANT)),
            (_consumer, (items, k_pipe, v_pipe, problem, second, matrices, params, timer, 1, VARIANT)),
            (load_keys, (items, k_raw, k, k_rest, k_runs, problem.cache.k, page_table, table_stride, VARIANT)),
            (load_keys, (items, v_raw, v, v_rest, v_runs, problem.cache.v, page_table, table_stride, VARIANT)),
            (schedule, (items, q, q_rest, params, problem, timer, VARIANT)),
            (dequantise, (items, k_raw, k_pipe, v_raw, v_pipe, problem.cache.k, problem.cache.v, VARIANT)),
        ][: WORKERS + 1],
        [4, 1, 1, 1, 4][:WORKERS],  # warps and registers of all partitions but the first, which takes the rest
        [224 if TILES.dequantises_v else 240, 24, 24, 24, 40][:WORKERS],
    )
    stop_timer(timer)


def _prepare(
    problem: Problem, k: torch.Tensor, v: torch.Tensor, formats: Iterable[CacheFormat], config: LaunchConfig, sms: int,
    timer: Timer | None,
) -> Launch:  # fmt: skip
    """For keys that lie as `k` and `v` do: the cache's, or else those in scratch."""
    q, out, tiling = problem.q.base, problem.result.out.base, config.tiling
    geometry = choose_geometry(q.shape[-1], out.shape[-1], q.itemsize, *formats).for_tiling(tiling)
    from_scratch = k.ndim < problem.cache.k.base.ndim
    page_size = None if problem.cache.page_size is None or from_scratch else k.shape[1]
    starts_late = problem.masking.span_starts is not None or problem.masking.band.left is not None
    dense, stream_k, shared = q.ndim == 4, config.merge_tokens > 0, config.only_prefixes
    some_shared = stream_k and config.shared_rows > 0
    variant = Variant(tiling, geometry, page_size, dense, starts_late, stream_k, shared, some_shared, from_scratch)
    q_box, k_box = min(geometry.held, _BOX_BITS // 8 // q.itemsize), min(geometry.held, _BOX_BITS // geometry.k_bits)
    v_box = min(geometry.values, _BOX_BITS // geometry.v_bits)
    rows = describe_rows(q, q_box, tiling) if variant.boxes_rows else None
    keys, k_runs = describe_keys(k, page_size, geometry.keys, k_box * geometry.k_bits // 8 // k.itemsize)
    values, v_runs = describe_keys(v, page_size, geometry.keys, v_box * geometry.v_bits // 8 // v.itemsize)
    staged = geometry.staged and not variant.splits_keys and out.itemsize == 2 and tiling.group % tiling.heads == 0
    outputs = describe_rows(out, geometry.out_columns, tiling) if rows and staged else None
    key_rests = describe_keys(k, page_size, geometry.keys, geometry.rest)[0] if 0 < geometry.rest < k_box else None
    row_rests = describe_rows(q, geometry.rest, tiling) if rows and 0 < geometry.rest < q_box else None
    value_rests = describe_keys(v, page_size, geometry.keys, geometry.value_rest)[0] if geometry.value_rest else None
    prefill = _prefill.prepare(num_warps=4, dependent=True, enable_fp_fusion=not tiling.segment)

    def launch(problem: tuple[Any, ...], operands: Operands, work: Work) -> None:
        q, k, v, out, _ = operands
        queue = work.queue or dense_queue(q)
        partials = None if shared else work.partials
        prefill(
            min(work.programs, sms), keys(k), values(v), rows and rows(q), outputs and outputs(out),
            row_rests and row_rests(q), key_rests and key_rests(k), value_rests and value_rests(v), k_runs, v_runs,
            problem, queue, partials, work.sharing, timer, work.page_table, work.table_stride, work.programs,
            work.tokens, work.keys, work.splits, work.clears_unowned, variant,
        )  # fmt: skip

    return launch


def _prepare_nibbles(problem: Problem, direct: Launch, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    """Where the plan has scratch, its planner chooses between the `direct` launch and two before it."""
    require_triton_3_8()
    dtype, heads, fill = SCRATCH_DTYPE, config.tiling.kv_heads, dequantise_to_scratch.prepare(dependent=True)
    k, v = (torch.empty(1, heads, view.width.value, dtype=dtype, device="meta") for view in problem.cache[:2])
    from_scratch = _prepare(problem, k, v, [FORMATS[dtype]] * 2, config, sms, timer)

    def launch(problem: tuple[Any, ...], operands: Operands, work: Work) -> None:
        if work.queue and work.scratch:
            (q, _, _, out, lse), (_, items), (k, v, _, _, header, direct_header) = operands, work.queue, work.scratch
            fill(_FILLERS_AN_SM * sms, problem, work.scratch, timer, work.page_table, work.table_stride, heads, True)
            packed = work._replace(queue=Queue(header, items), page_table=None)
            from_scratch(problem, (q, as_base(k), as_base(v), out, lse), packed)
            work = work._replace(queue=Queue(direct_header, items))
        direct(problem, operands, work)

    return launch


def prepare(problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    """Its items have 128 rows, or 64."""
    k, v = problem.cache[:2]
    attend = _prepare(problem, codes_of(k), codes_of(v), map(format_of, (k, v)), config, sms, timer)
    if format_of(v).bits == 4:
        attend = _prepare_nibbles(problem, attend, config, sms, timer)
    if config.tiling.segment:
        merge = prepare_merge_segments(problem, config, sms, timer)
    else:
        merge = prepare_merge(problem, config.tiling, sms, timer, problem.masking.span_starts is not None)

    def launch(problem: tuple[Any, ...], operands: Operands, work: Work) -> Merge | None:
        attend(problem, operands, work)
        may_split = work.partials is not None and (work.queue is not None or work.splits > 1)
        return functools.partial(merge, problem[2], work) if may_split and not config.only_prefixes else None

    return launch
