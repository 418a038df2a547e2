"""MLA decode on Hopper: one program per SM, made of a loader, a scorer and an accumulator."""

from typing import Any

from weft_attn.kernels.hopper.descriptors import Runs, describe_keys
from weft_attn.kernels.hopper.gluon import fence_async_shared, gl, jit, require_triton_3_8, tma
from weft_attn.kernels.hopper.mla.accumulator import accumulate
from weft_attn.kernels.hopper.mla.items import ItemIterator
from weft_attn.kernels.hopper.mla.loader import load_keys
from weft_attn.kernels.hopper.mla.pipeline import KEYS, make_pipeline, make_query
from weft_attn.kernels.hopper.mla.scorer import score_keys
from weft_attn.kernels.merge import prepare_merge
from weft_attn.kernels.problem import Launch, Operands, Problem, Work
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, count_saved, start_timer, stop_timer
from weft_attn.kernels.steps.cost import planned_cost, saved_bytes
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.formats import PLAIN
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, SHARED_ITEMS, Queue


@Launcher
@jit(do_not_specialize=["page_table", "table_stride"])
def _latent_decode(
    keys: tma.tensor_descriptor, runs: Runs, problem: Problem, queue: Queue, sharing: Sharing | None,
    partials: Partials, timer: Timer | None, page_table: gl.tensor, table_stride: gl.tensor, PAGE_SIZE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    FP8: gl.constexpr = keys.dtype.primitive_bitwidth == 8
    Q: gl.constexpr = problem.q.base.dtype.element_ty if problem.q.encoding == PLAIN else gl.float8e4nv
    STAGES: gl.constexpr = 2 + FP8 + Q.is_fp8()
    pipe, query = make_pipeline(gl.float8e4nv if FP8 else keys.dtype, STAGES, keys.block_shape[3]), make_query(Q)
    items = ItemIterator(queue, sharing)
    fence_async_shared()

    now = begin_launch(True)
    programs = gl.maximum(gl.load(queue.header + BUSY_PROGRAMS), gl.load(queue.header + SHARED_ITEMS))
    busy = gl.program_id(0) < programs
    if timer is not None and gl.program_id(0) == 0:
        start_timer(timer, now, busy, planned_cost(queue, problem.rates))
        count_saved(timer, saved_bytes(queue, problem.rates))
    if not busy:
        return
    gl.warp_specialize(
        [
            (accumulate, (pipe, items, problem, partials, timer, CONFIG)),
            (score_keys, (pipe, query, items, problem, CONFIG)),
            (load_keys, (pipe, items, keys, runs, page_table, table_stride, PAGE_SIZE, CONFIG)),
        ],
        [4, 1],  # warps and registers of all partitions but the first, which takes the rest
        [136, 24] if FP8 and not Q.is_fp8() else [104, 40],
    )
    stop_timer(timer)


def prepare(problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    """It runs a stream-K plan of paged keys, whose tiles have up to 64 rows."""
    if problem.cache.k.base.itemsize == 1:
        require_triton_3_8()
    page_size = problem.cache.k.base.shape[1]
    keys, runs = describe_keys(problem.cache.k.base, page_size, KEYS.value)
    decode = _latent_decode.prepare(num_warps=8, dependent=True)
    merge = prepare_merge(problem, config.tiling, sms, timer, clears_unowned=True)

    def launch(problem: tuple[Any, ...], operands: Operands, work: Work) -> None:
        decode(
            work.programs, keys(operands[1]), runs, problem, work.queue, work.sharing, work.partials, timer,
            work.page_table, work.table_stride, page_size, config,
        )  # fmt: skip
        merge(problem[2], work)

    return launch
