"""The parts of a consumer's step: the products of one key tile and of the one before, and the softmax between them."""

from weft_attn.kernels.hopper.gluon import (
    fast_tanh,
    gl,
    hold_barriers,
    jit,
    named_arrive,
    named_wait,
    sync_warps,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.prefill.pipeline import TURNS, WG_ROWS, KVPipeline, consumer_wait
from weft_attn.kernels.hopper.prefill.tiles import for_rows_of
from weft_attn.kernels.steps.scores import Scoring, score
from weft_attn.kernels.steps.softmax import LOG2_E, ordered_sum


@jit
def thread_sums(weights: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """[rows, 4] partial sums, one a thread, which need no shuffles until the item ends. By segments, [rows] sums."""
    if TILING.segment:
        return for_rows_of(ordered_sum(weights), weights)
    else:
        return gl.sum(gl.sum(weights.reshape([WG_ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@jit
def for_sums(values: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return values if len(sums.shape) == 1 else for_rows_of(values, sums)[:, None].broadcast_to(sums.shape)


@jit
def ping_pong(SIGNAL: gl.constexpr, WG: gl.constexpr, VARIANT: gl.constexpr) -> None:
    """Wait for WG's turn at the tensor cores, or give it. Left alone, the consumers may both do a softmax at once."""
    if VARIANT.takes_turns:
        SIGNAL(gl.to_tensor(TURNS + WG), gl.to_tensor(256))


@jit
def own_keys(pipe: KVPipeline, n: gl.tensor, exists: gl.tensor, WG: gl.constexpr, VARIANT: gl.constexpr) -> gl.tuple:
    """Wait for the n-th tile of K or V."""
    HALF: gl.constexpr = VARIANT.geometry.keys // 2
    tiles = consumer_wait(pipe, n, exists)
    return [tile.slice(WG * HALF, HALF) for tile in tiles] if VARIANT.splits_keys else tiles


@jit
def start_pv(p: gl.tensor, v: gl.tuple, acc: gl.tuple, use_acc: gl.tensor) -> gl.tuple:
    pv: gl.tuple = ()
    for i in gl.static_range(len(v)):
        weights = gl.convert_layout(p, gl.DotOperandLayout(0, acc[i].type.layout, 2), assert_trivial=True)
        pv += (warpgroup_mma(weights, v[i], acc[i], use_acc=use_acc, is_async=True),)
    return pv


@jit
def start_products(
    q: gl.tuple, p: gl.tensor, blank: gl.tensor, acc: gl.tuple, k_pipe: KVPipeline, v_pipe: KVPipeline,
    step: gl.tensor, has_v: gl.tensor, use_acc: gl.tensor, WG: gl.constexpr, VARIANT: gl.constexpr,
) -> tuple[gl.tensor, gl.tuple]:  # fmt: skip
    ping_pong(named_wait, WG, VARIANT)
    qk, k = blank, own_keys(k_pipe, step, True, WG, VARIANT)
    for i in gl.static_range(len(q)):
        qk = warpgroup_mma(q[i], k[i].permute((1, 0)), qk, use_acc=i > 0, is_async=True)
    pv = start_pv(p, own_keys(v_pipe, step - 1, has_v, WG, VARIANT), acc, use_acc)
    ping_pong(named_arrive, 1 - WG, VARIANT)
    sync_warps()  # Triton wants one between two waits on a barrier, and here it delays no product
    return qk, pv


@jit
def finish_pv(pv: gl.tuple, p: gl.tensor) -> gl.tuple:
    """The registers of p are in use until here."""
    if len(pv) == 1:
        return (warpgroup_mma_wait(0, deps=[pv[0], p])[0],)
    else:
        first, rest, _ = warpgroup_mma_wait(0, deps=[pv[0], pv[1], p])
        return first, rest


@jit
def cap(products: gl.tensor, scales: gl.tensor, scoring: Scoring, TILING: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Base-2 scores, as a tile and each row's positive factor, which the exponent's multiply-add applies for free."""
    if TILING.segment:  # the portable kernel's bits
        return score(products, scoring, None, None, None, None), gl.full_like(scales, scoring.unit)
    else:
        if scoring.softcap is not None:
            products = fast_tanh(products * (scales / scoring.softcap)[:, None])
            scales = gl.full_like(scales, scoring.softcap)
        return products, scales * LOG2_E


@jit
def overlap(rescale: gl.tensor, sums: gl.tensor, scoring: Scoring, VARIANT: gl.constexpr) -> None:
    """Find the row maxes before the wait for PV, and as many exponents as there is time for while it runs."""
    ROWS: gl.constexpr = VARIANT.geometry.overlapped_rows if scoring.softcap is None else 0
    factors = for_sums(rescale, sums)
    if VARIANT.geometry.columns > 64 or VARIANT.geometry.dequantises_v:  # or else PV is too short to matter
        hold_barriers(-sums if ROWS == 2 else factors, -sums if ROWS >= 1 else factors)


@jit
def rescale_sums(acc: gl.tuple, rescale: gl.tensor) -> gl.tuple:
    return [part * for_rows_of(rescale, part)[:, None] for part in acc]
