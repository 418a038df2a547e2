"""The shared memory through which partitions hand each other items, tiles of K and V, and weights."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, constexpr_function, gl, jit, mbarrier, named_arrive, named_wait
from weft_attn.kernels.hopper.rings import stage_index, stage_of, wait_for

KEYS = gl.constexpr(64)
CTA_ROWS = gl.constexpr(64)  # of a product, however few a tile has
WIDTH = gl.constexpr(512)
K_COLUMNS, V_COLUMNS = gl.constexpr(128), gl.constexpr(256)  # of a stage
_CLAIMS = gl.constexpr(8)


@constexpr_function
def across(ctas: int, *basis: int) -> list[list[int]]:
    """How a layout goes on in a cluster's second CTA."""
    return [list(basis)] * (ctas - 1)


@constexpr_function
def product_layout(columns: int, ctas: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16], across(ctas, 1, 0))


@constexpr_function
def tile_layout(ctas: int, *basis: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, 16, len(basis), cga_layout=across(ctas, *basis))


class KVPipeline(NamedTuple):
    """A key tile passes through it a few columns at a time: the n-th such part through stage n % stages.

    Readers that take the parts in turn have `full` barriers of their own, as neither knows if the other's has landed.
    """

    parts: Shared  # [stages, KEYS, columns], the same in both CTAs
    full: Shared
    both_empty: Shared  # in the first CTA, which loads for both
    empty: gl.tensor  # the first of a named barrier for each stage
    threads: gl.tensor  # that fill or read a stage


class WeightPipeline(NamedTuple):
    """The weights of the n-th key tile pass through stage n % 2."""

    weights: Shared  # [2, rows, KEYS]
    rescales: Shared  # [2, rows], for the accumulators, as the tile raises the row max
    row_maxes: Shared  # [2, rows], written with an item's last tile,
    row_sums: Shared  # as are these
    full: Shared
    empty: Shared


class ClaimPipeline(NamedTuple):
    """The index of a program's next item. No partition is as many items ahead of another as there are stages."""

    indices: Shared  # [stages, 1]
    full: Shared


@jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr, BOTH_CTAS: gl.constexpr = False) -> Shared:
    allocation = mbarrier.allocate_mbarrier(COUNT, BOTH_CTAS and gl.num_ctas() > 1)
    for i in gl.static_range(COUNT):
        mbarrier.init(allocation.index(i), count=ARRIVALS)
    return allocation


@jit
def make_kv_pipeline(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, COLUMNS: gl.constexpr, READERS: gl.constexpr, EMPTY: gl.constexpr,
    WARPS: gl.constexpr,
) -> KVPipeline:  # fmt: skip
    parts = gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, COLUMNS], tile_layout(gl.num_ctas(), 0, 0))
    return KVPipeline(parts, _barriers(STAGES * READERS, 1), _barriers(STAGES, 1, True), EMPTY, 32 * WARPS)


@jit
def allocate_raw_tile(DTYPE: gl.constexpr) -> Shared:
    """For a key tile as an 8-bit cache holds it, in boxes of 128 columns."""
    return gl.allocate_shared_memory(DTYPE, [WIDTH // 128, KEYS, 128], gl.NVMMASharedLayout(128, 8))


@jit
def make_weight_pipeline(DTYPE: gl.constexpr, ROWS: gl.constexpr) -> WeightPipeline:
    BY_ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0], across(gl.num_ctas(), 1))
    return WeightPipeline(
        gl.allocate_shared_memory(DTYPE, [2, ROWS, KEYS], tile_layout(gl.num_ctas(), 1, 0)),
        gl.allocate_shared_memory(gl.float32, [2, ROWS], BY_ROW),
        gl.allocate_shared_memory(gl.float32, [2, ROWS], BY_ROW),
        gl.allocate_shared_memory(gl.float32, [2, ROWS], BY_ROW),
        _barriers(2, 1),
        _barriers(2, 2),
    )


@jit
def make_claim_pipeline() -> ClaimPipeline:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0], across(gl.num_ctas(), 0))
    return ClaimPipeline(gl.allocate_shared_memory(gl.int32, [_CLAIMS, 1], LAYOUT), _barriers(_CLAIMS, 1))


@constexpr_function
def _in_every_thread(warps: int, ctas: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0], across(ctas, 0))


@jit
def push_claim(pipe: ClaimPipeline, n: gl.tensor, index: gl.tensor) -> None:
    stage_of(pipe.indices, n).store(gl.full([1], index, gl.int32, _in_every_thread(gl.num_warps(), gl.num_ctas())))
    mbarrier.arrive(stage_of(pipe.full, n))


@jit
def pop_claim(pipe: ClaimPipeline, n: gl.tensor) -> gl.tensor:
    wait_for(pipe.full, n)
    return gl.max(stage_of(pipe.indices, n).load(_in_every_thread(gl.num_warps(), gl.num_ctas())), 0)


@jit
def consumer_wait(pipe: KVPipeline, n: gl.tensor) -> Shared:
    wait_for(pipe.full, n)
    return stage_of(pipe.parts, n)


@jit
def consumer_release(pipe: KVPipeline, n: gl.tensor) -> None:
    named_arrive(pipe.empty + stage_index(pipe.parts, n), pipe.threads)


@jit
def producer_acquire(pipe: KVPipeline, n: gl.tensor) -> None:
    """Wait until this CTA has room for part n."""
    if n >= pipe.parts.shape[0]:
        named_wait(pipe.empty + stage_index(pipe.parts, n), pipe.threads)


@jit
def producer_tail(pipe: KVPipeline, tiles: gl.tensor) -> None:
    """Leave no arrival pending."""
    for stage in range(pipe.parts.shape[0]):
        producer_acquire(pipe, tiles * (WIDTH // pipe.parts.shape[2]) + stage)
