"""A consumer's loops over key tiles that all rows see, where it spends nearly all its time."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import (
    any_above,
    gl,
    jit,
    named_arrive,
    named_wait,
    pack,
    sync_warps,
    unpack,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.prefill.pipeline import VOTES, WG_ROWS, KVPipeline, consumer_release, consumer_wait
from weft_attn.kernels.hopper.prefill.steps import (
    cap,
    finish_pv,
    for_sums,
    overlap,
    ping_pong,
    rescale_sums,
    start_products,
    thread_sums,
)
from weft_attn.kernels.steps.scores import Scoring
from weft_attn.kernels.steps.softmax import COARSE, exponentiate
from weft_attn.kernels.tiles.items import Item, tile_shape, used_rows

_MAX_WEIGHT = gl.constexpr(2.0**15)  # within float16's range
_FEW_TILES, _MANY_STEPS = gl.constexpr(3), gl.constexpr(16)


class Operands(NamedTuple):
    """What all of an item's steps have in common."""

    q: gl.tuple
    scales: gl.tensor  # of each row's products
    blank: gl.tensor  # zeros, in the shape of those
    k_pipe: KVPipeline
    v_pipe: KVPipeline


class Running(NamedTuple):
    """What a step leaves to the next."""

    packed: gl.tensor  # the weights that await their PV
    acc: gl.tuple
    row_max: gl.tensor
    sums: gl.tensor
    opened: gl.tensor  # the item's first step. The PV of its weights overwrites `acc`, and later ones add to it


@jit
def sits_out(item: Item, unmasked: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """Whether the second consumer skips a tile without rows for it.

    Not beside a few full tiles over many keys. It would draw ahead of those, until they no longer shared L2.
    """
    has_few_neighbours = (item.token > 0) & (item.token < _FEW_TILES * tile_shape(item, TILING).tokens)
    return (used_rows(item, TILING) <= WG_ROWS) & ~(has_few_neighbours & (unmasked > _MANY_STEPS))


@jit
def idle(k_pipe: KVPipeline, v_pipe: KVPipeline, step: gl.tensor, WG: gl.constexpr, VARIANT: gl.constexpr) -> None:
    """The barriers of a step, which leaves the tensor cores to the other consumer."""
    ping_pong(named_wait, WG, VARIANT)
    ping_pong(named_arrive, 1 - WG, VARIANT)
    consumer_wait(k_pipe, step, True)
    consumer_release(k_pipe, step)
    consumer_wait(v_pipe, step - 1, True)
    consumer_release(v_pipe, step - 1)
    sync_warps()


@jit
def unmasked_steps(
    operands: Operands, running: Running, scoring: Scoring, step: gl.tensor, stop: gl.tensor, WG: gl.constexpr,
    VARIANT: gl.constexpr,
) -> Running:  # fmt: skip
    q, scales, blank, k_pipe, v_pipe = operands
    packed, acc, row_max, sums, opened = running
    TILING: gl.constexpr = VARIANT.tiling
    DTYPE: gl.constexpr = v_pipe.tiles[0].dtype
    OUTPUT: gl.constexpr = acc[0].type.layout
    for n in range(step, stop):
        p = unpack(packed, DTYPE, OUTPUT)
        qk, pv = start_products(q, p, blank, acc, k_pipe, v_pipe, n, True, n > opened + 1, WG, VARIANT)
        products = warpgroup_mma_wait(len(pv), deps=[qk])
        consumer_release(k_pipe, n)
        scores, factor = cap(products, scales, scoring, TILING)
        row_max, weights, rescale = exponentiate(row_max, scores, factor)
        sums = sums * for_sums(rescale, sums) + thread_sums(weights, TILING)
        overlap(rescale, sums, scoring, VARIANT)
        acc = finish_pv(pv, p)
        consumer_release(v_pipe, n - 1)
        packed = pack(weights, DTYPE)
        acc = rescale_sums(acc, rescale)  # any earlier, and ptxas serialises the two products
    return Running(packed, acc, row_max, sums, opened)


@jit
def steps_under_one_max(
    operands: Operands, running: Running, scoring: Scoring, live: gl.tensor, step: gl.tensor, stop: gl.tensor,
    WG: gl.constexpr, VARIANT: gl.constexpr,
) -> tuple[Running, gl.tensor]:  # fmt: skip
    """Steps that neither look for a row max nor rescale. Also returns the first step that is still to take.

    They end at a tile whose weights could overflow, and leave that step's stages full for the caller to repeat it.
    None is taken while a row's max is coarse, as that of a row that has seen no key is.
    """
    q, scales, blank, k_pipe, v_pipe = operands
    packed, acc, row_max, sums, opened = running
    TILING: gl.constexpr = VARIANT.tiling
    DTYPE: gl.constexpr = v_pipe.tiles[0].dtype
    OUTPUT: gl.constexpr = acc[0].type.layout
    row_max = gl.where(live, row_max, COARSE)  # padding then never overflows
    stop = gl.where(any_above(gl.abs(row_max), COARSE, VOTES + WG), step, stop)
    end = stop
    while step < end:
        p = unpack(packed, DTYPE, OUTPUT)
        qk, pv = start_products(q, p, blank, acc, k_pipe, v_pipe, step, True, step > opened + 1, WG, VARIANT)
        scores, factor = cap(warpgroup_mma_wait(len(pv), deps=[qk]), scales, scoring, TILING)
        weights = gl.exp2(gl.fma(scores, factor[:, None], -row_max[:, None]))
        added = thread_sums(weights, TILING)
        overflows = any_above(added, _MAX_WEIGHT, VOTES + WG)
        acc = finish_pv(pv, p)
        packed = pack(weights, DTYPE)
        if overflows:
            end = step
        else:
            consumer_release(k_pipe, step)
            consumer_release(v_pipe, step - 1)
            sums, step = sums + added, step + 1
    repeats = step < stop  # then its PV must add nothing, and overwrite nothing. A branch here would cost registers
    return Running(gl.where(repeats, 0, packed), acc, row_max, sums, gl.where(repeats, opened - 1, opened)), step
