"""One program per SM, made of a producer, one or two scorers and an accumulator."""

from weft_attn.kernels.hopper.gluon import constexpr_function, fence_async_shared, gl, jit, require_triton_3_8
from weft_attn.kernels.hopper.mla.pipeline import LATENT, ROWS, make_pipeline, make_query
from weft_attn.kernels.hopper.sparse.consumers import accumulate, score_keys
from weft_attn.kernels.hopper.sparse.ds_mla import make_block_scales
from weft_attn.kernels.hopper.sparse.producer import gather_keys
from weft_attn.kernels.problem import Launch, Problem
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, stop_timer
from weft_attn.kernels.sparse import VARYING, with_merge
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.formats import PLAIN, is_ds_mla
from weft_attn.kernels.tiles.lists import Lists, Shares


@constexpr_function
def _registers(rows: int, is_fp8: bool, scorers: int) -> list[int]:
    """Of the producer and each scorer. The accumulator takes the rest."""
    if rows == 16:
        return [48, 104, 104] if scorers == 2 else [48, 112]
    return [40, 136] if is_fp8 else [56, 104]


@Launcher
@jit(do_not_specialize=VARYING)
def _gather_latent(
    problem: Problem, partials: Partials, timer: Timer | None, indices: gl.tensor, counts: gl.tensor | None,
    stride: gl.tensor, width: gl.tensor, cache_rows: gl.tensor, tokens: gl.tensor, workers: gl.tensor,
    rounds: gl.tensor, parts: gl.tensor, share: gl.tensor, CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    TILING: gl.constexpr = CONFIG.tiling
    DTYPE: gl.constexpr = problem.q.base.dtype.element_ty
    FP8: gl.constexpr = problem.cache.k.encoding != PLAIN
    DS_MLA: gl.constexpr = is_ds_mla(problem.cache.k.width)
    HAS_ROTARY: gl.constexpr = problem.q.width > LATENT or problem.q_rotary is not None
    STAGES: gl.constexpr = 2 if not FP8 else 4 if TILING.rows < ROWS else 3
    SCORERS: gl.constexpr = CONFIG.scorers
    pipe = make_pipeline(gl.float8e4nv if FP8 else DTYPE, STAGES, 0, gl.bfloat16 if DS_MLA else None)
    query, scales = make_query(DTYPE, TILING.rows, HAS_ROTARY), make_block_scales(STAGES) if DS_MLA else None
    second_query = make_query(DTYPE, TILING.rows, HAS_ROTARY) if SCORERS == 2 else query
    lists, shares = Lists(indices, counts, stride, width, cache_rows), Shares(tokens, workers, rounds, parts, share)
    fence_async_shared()

    now = begin_launch(True)
    gl.warp_specialize(
        [
            (accumulate, (pipe, scales, problem, lists, shares, partials, timer, now, TILING)),
            (gather_keys, (pipe, scales, problem.cache.k, lists, shares, HAS_ROTARY, TILING)),
            (score_keys, (pipe, scales, query, problem, lists, shares, 0, SCORERS, TILING)),
            (score_keys, (pipe, scales, second_query, problem, lists, shares, 1, SCORERS, TILING)),
        ][: 2 + SCORERS],
        [4, 4, 4][: 1 + SCORERS],
        _registers(TILING.rows, FP8, SCORERS),
    )
    stop_timer(timer)


def prepare(problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    require_triton_3_8()
    registers = 96 if config.tiling.rows == 16 else 128  # a low tile leaves room for the merge to wait on its SM
    return with_merge(_gather_latent.prepare(num_warps=8, maxnreg=registers, dependent=True), problem, config, timer)
