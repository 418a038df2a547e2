"""The stages of shared memory that a key tile passes through: it is loaded, scored, accumulated, and replaced."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, barriers, gl, jit, mbarrier, reinterpret, swizzle, sync_warps

ROWS = gl.constexpr(64)
KEYS = gl.constexpr(64)
LATENT = gl.constexpr(512)  # the columns that K and V share
ROTARY = gl.constexpr(64)  # the rest of K
HALF = gl.constexpr(LATENT.value // 2)

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Pipeline(NamedTuple):
    """The n-th tile of a program goes through stage n % stages.

    With so few stages, a tile has to leave as soon as it can. So it is loaded and freed in halves, the second of
    which includes the rotary columns.
    """

    latent: Shared  # [2 * stages, KEYS, HALF]
    rotary: Shared  # [stages, KEYS, ROTARY]
    weights: Shared  # [stages, ROWS, KEYS]. They replace 16-bit rotary columns, which are spent once scored
    rescales: Shared  # [stages, ROWS], for the accumulator, as the tile raises the row max
    row_maxes: Shared  # [stages, ROWS], written with an item's last tile,
    row_sums: Shared  # as are these
    full: Shared  # [2 * stages]
    scored: Shared  # [stages]
    empty: Shared  # [2 * stages]
    run: gl.tensor  # the keys of one copy, a power of two; 0 if keys are gathered


class Query(NamedTuple):
    latent: Shared  # [2, ROWS, HALF]
    rotary: Shared | None  # [ROWS, ROTARY]


@jit
def _allocate(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, WIDTH: gl.constexpr, HEIGHT: gl.constexpr = KEYS,
    BOX: gl.constexpr = ROTARY,
) -> Shared:  # fmt: skip
    return gl.allocate_shared_memory(DTYPE, [COUNT, HEIGHT, WIDTH], swizzle(min(BOX, WIDTH), DTYPE.primitive_bitwidth))


@jit
def make_pipeline(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, RUN: gl.constexpr, ROTARY_DTYPE: gl.constexpr = None
) -> Pipeline:
    """With a RUN of 0, a warpgroup's threads fill it, in boxes of any width, and each arrives."""
    rotary = _allocate(DTYPE if ROTARY_DTYPE is None else ROTARY_DTYPE, STAGES, ROTARY)
    if not DTYPE.is_fp8():
        weights = rotary
    elif rotary.dtype.is_fp8():
        weights = _allocate(gl.float16, STAGES, KEYS)
    else:
        weights = reinterpret(rotary, gl.float16, rotary.shape, rotary.layout)
    return Pipeline(
        _allocate(DTYPE, 2 * STAGES, HALF, KEYS, ROTARY if RUN else HALF),
        rotary,
        weights,
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], _PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], _PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], _PLAIN),
        barriers(2 * STAGES, 1 if RUN else 128),
        barriers(STAGES, 1),
        barriers(2 * STAGES, 1),
        RUN,
    )


@jit
def make_query(DTYPE: gl.constexpr, HEIGHT: gl.constexpr = ROWS, HAS_ROTARY: gl.constexpr = True) -> Query:
    latent = _allocate(DTYPE, 2, HALF, HEIGHT)
    return Query(latent, _allocate(DTYPE, 1, ROTARY, HEIGHT).index(0) if HAS_ROTARY else None)


@jit
def stage(pipe: Pipeline, n: gl.tensor, HALF_INDEX: gl.constexpr = 0) -> gl.tensor:
    STAGES: gl.constexpr = pipe.rotary.shape[0]
    return (n.to(gl.uint32) % STAGES).to(gl.int32) + STAGES * HALF_INDEX


@jit
def wait_stage(pipe: Pipeline, mbarriers: Shared, n: gl.tensor, HALF_INDEX: gl.constexpr = 0) -> None:
    phase = (n.to(gl.uint32) // pipe.rotary.shape[0] & 1).to(gl.int32)
    mbarrier.wait(mbarriers.index(stage(pipe, n, HALF_INDEX)), phase)


@jit
def arrive_stage(pipe: Pipeline, mbarriers: Shared, n: gl.tensor, HALF_INDEX: gl.constexpr = 0) -> None:
    sync_warps()  # one thread arrives for all
    mbarrier.arrive(mbarriers.index(stage(pipe, n, HALF_INDEX)))
