"""All that we take from Gluon, whose names move between Triton releases, and the PTX that it does not offer."""
# ruff: noqa: F401

from typing import TypeAlias

import triton
from packaging.version import Version
from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_wait

from weft_attn.kernels.runtime.launch import CompileError

Shared: TypeAlias = gl.shared_memory_descriptor
ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
BYTE_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1]))  # eight rows at once meet no bank twice

# The newest name comes first: Triton 3.9 keeps some of the old ones, as stubs that raise.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # those of the caller's partition
reinterpret = getattr(Shared, "reinterpret", None) or Shared._reinterpret
_RELEASE = Version(triton.__version__).release
_ROUNDS_AT_USE = gl.constexpr(_RELEASE >= (3, 9))  # which assembles with ptxas 13.4


def require_triton_3_8() -> None:
    if _RELEASE < (3, 8):
        raise CompileError(f"it needs Triton 3.8 or later, and this is {triton.__version__}")


@constexpr_function
def swizzle(columns: int, bits: int, rank: int = 2, copies: int = 1) -> gl.NVMMASharedLayout:
    """The layout of a tile for the tensor cores. One of more than 128 bytes a row is stored as boxes of 128."""
    cluster = {"cga_layout": [[0] * rank]} if copies == 2 else {}
    return gl.NVMMASharedLayout(min(columns * bits // 8, 128), bits, rank=rank, **cluster)


@constexpr_function
def product_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """How a warpgroup holds the [64, columns] result of a product of `bits`-bit operands."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@constexpr_function
def _pair(dtype: gl.dtype) -> str:
    return "bf16x2" if dtype == gl.bfloat16 else "f16x2"


@jit
def as_box(smem: Shared, descriptor: tma.tensor_descriptor) -> Shared:
    """View shared memory as the box of a copy, which has the same elements in the same order."""
    return reinterpret(smem, descriptor.dtype, descriptor.block_shape, descriptor.layout)


@jit
def as_boxes(smem: Shared, COUNT: gl.constexpr, descriptor: tma.tensor_descriptor) -> Shared:
    """View shared memory as an array of boxes."""
    return reinterpret(smem, descriptor.dtype, _stacked(COUNT, descriptor.block_shape), descriptor.layout)


@jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    allocation = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(allocation.index(i), count=ARRIVALS)
    return allocation


@jit
def named_arrive(barrier: gl.tensor, threads: gl.tensor) -> None:
    """Unlike `mbarrier.arrive`, this does not make a warpgroup's four warps wait for each other."""
    gl.inline_asm_elementwise("bar.arrive $1, $2;", "=r,r,r", [barrier, threads], gl.int32, False, 1)


@jit
def named_wait(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r", [barrier, threads], gl.int32, False, 1)


@jit
def await_value(counter: gl.tensor, value: gl.tensor) -> None:
    """Spin until a counter in global memory has this value. Later copies by TMA see all that preceded its release."""
    SPIN: gl.constexpr = (
        "{ .reg .pred p; SPIN: ld.acquire.gpu.global.b32 $0, [$1]; setp.ne.s32 p, $0, $2; @p bra SPIN; }"
        "fence.proxy.async.global;"
    )
    gl.inline_asm_elementwise(SPIN, "=&r,l,r", [counter, value], gl.int32, False, 1)


@jit
def release_value(counter: gl.tensor, value: gl.tensor) -> None:
    """Set a counter in global memory, once all of this warp's copies by TMA have been written."""
    tma.store_wait(0, read_only=False)
    RELEASE: gl.constexpr = "fence.proxy.async.global; bar.warp.sync -1; st.release.gpu.global.b32 [$1], $2;"
    gl.inline_asm_elementwise(RELEASE, "=r,l,r", [counter, value], gl.int32, False, 1)


@jit
def cluster_increment(counter: gl.tensor, mailbox: gl.tensor) -> gl.tensor:
    """One atomic increment for a warp in each of two CTAs, which both get the old value. `mailbox` is 0 between calls.

    Triton's own would pass it through a cluster barrier, which 3.8 cannot compile in a partition of most kernels.
    The lanes never part, or ptxas would keep all that follows from the result out of the uniform registers.
    """
    INCREMENT: gl.constexpr = """{
        .reg .pred leads, p; .reg .b32 r;
        mov.u32 r, %laneid; setp.eq.u32 leads, r, 0;
        mov.u32 r, %cluster_ctarank; setp.ne.u32 p, r, 0; mov.u32 r, 0; @p bra.uni TAKE;
        @leads atom.relaxed.gpu.global.add.u32 r, [$1], 1; @leads not.b32 r, r;
        @leads st.relaxed.gpu.global.b32 [$2], r; bra.uni DONE;
        TAKE: @leads atom.relaxed.gpu.global.exch.b32 r, [$2], 0;
        setp.eq.u32 p, r, 0; vote.sync.all.pred p, p, -1; @p bra.uni TAKE;
        DONE: redux.sync.or.b32 r, r, -1; not.b32 $0, r;
    }"""
    return gl.inline_asm_elementwise(INCREMENT, "=&r,l,l", [counter, mailbox], gl.int32, False, 1)


@jit
def hold_barriers(first: gl.tensor, second: gl.tensor) -> None:
    """Keep later waits behind `first` of each thread's first row, and `second` of its second row.

    ptxas keeps barriers and waits in order, but moves them freely among arithmetic. Nothing ever arrives, since
    neither value is over 1.
    """
    ARRIVE: gl.constexpr = (
        "{ .reg .pred p; setp.gt.f32 p, $2, 2.0; setp.gt.or.f32 p, $5, 2.0, p; @p bar.arrive 7, 32; }"
    )
    gl.inline_asm_elementwise(ARRIVE, "=r,=r,f,f,f,f", [first, second], gl.int32, False, 2)


@jit
def any_above(values: gl.tensor, limit: gl.tensor, BARRIER: gl.constexpr) -> gl.tensor:
    """Whether any of a warpgroup's values, two a thread, is above the limit. They meet at a named barrier.

    Gluon's reductions go through shared memory. The carry flag takes a thread's answer from a tensor to a scalar.
    """
    COMPARE: gl.constexpr = (
        "{ .reg .pred p; setp.gt.f32 p, $2, $4; setp.gt.or.f32 p, $3, $5, p; selp.b32 $0, 1, 0, p; }"
    )
    gl.inline_asm_elementwise(COMPARE + "add.cc.u32 $1, $0, -1;", "=r,=r,f,f,f,f", [values, limit], gl.int32, False, 2)
    VOTE: gl.constexpr = """{
        .reg .pred p; addc.u32 $0, 0, 0; setp.ne.u32 p, $0, 0;
        bar.red.or.pred p, $1, 128, p; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;
    }"""
    return gl.inline_asm_elementwise(VOTE, "=&r,r", [gl.to_tensor(BARRIER)], gl.int32, False, 1) != 0


@jit
def fast_tanh(x: gl.tensor) -> gl.tensor:
    """Accurate to 2**-11, like the 16-bit products that go in."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@jit
def pack(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Float32 weights in the form that is cheapest to carry around a loop.

    That is rounded in pairs, in the even elements of an int32 tensor: 16-bit values cost 32 permutes a tile, and
    float32 spills. But from 13.3 on, ptxas copies a product's operand unless the same iteration made it.
    """
    if not _ROUNDS_AT_USE:
        ROUND: gl.constexpr = f"cvt.rn.{_pair(DTYPE)}.f32 $0, $3, $2; mov.b32 $1, 0;"
        weights = gl.inline_asm_elementwise(ROUND, "=r,=r,r,r", [weights], gl.int32, True, 2)
    return weights


@jit
def unpack(packed: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The packed weights as the left operand of a product whose result has LAYOUT."""
    if _ROUNDS_AT_USE:  # not pure, or it sinks below the product whose result needs these registers
        ROUND: gl.constexpr = f"cvt.rn.{_pair(DTYPE)}.f32 $0, $2, $1;"
        weights = gl.inline_asm_elementwise(ROUND, "=r,r,r", [packed], DTYPE.value, False, 2)
    else:
        weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], DTYPE.value, True, 2)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@jit
def as_words(tile: gl.tensor) -> gl.tensor:
    """An 8-bit tile in every fourth element of an int32 one, or a branch would give each byte a register."""
    if tile.dtype.is_fp8():
        KEEP: gl.constexpr = "mov.b32 $0, $4; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
        tile = gl.inline_asm_elementwise(KEEP, "=r,=r,=r,=r,r", [tile], gl.int32, True, 4)
    return tile


@jit
def from_words(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if DTYPE.is_fp8():
        words = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], DTYPE.value, True, 4)
    return words
