"""A pooled indexer, as GLM-5.3-Flash has. It caches and scores one key for each *pool* of consecutive tokens.

Each column of a pool's key is the mean of its tokens' keys under a softmax of their gates. A pool may begin in one step
and end in another, so each request keeps its latest keys and gates in a *ring*, by position. A ring holds whole pools,
and so a pool never wraps around it.

The launch that writes pools starts a timer. The one that updates the rings must follow it, and stops the timer.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.indexer.cache import SCALE_BYTES, KeyCache, store_keys
from weft_attn.kernels.indexer.quantization import DIM, hadamard
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer

_ROWS = tl.constexpr(8)  # of a program that updates rings
_COLUMNS = tl.constexpr(512)  # of a list, at a time


class Rings(NamedTuple):
    base: tl.tensor  # [rings, 2, RING, DIM]: the keys, and then the gates
    ring_stride: int
    gate_offset: int


@triton.jit
def _ring_slots(ring_slots: tl.tensor, lengths: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.load(ring_slots + token, tl.load(lengths + token, token < tokens, 0) > 0, -1)


@triton.jit
def _ring_keys(rings: Rings, slot: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    start = slot.to(tl.int64) // RING * rings.ring_stride + slot % RING * DIM
    return rings.base + start[:, None] + tl.arange(0, DIM)[None, :]


@Launcher
@triton.jit(do_not_specialize=["ring_slots", "slots", "tokens"])
def _write_index_pools(
    k: tl.tensor, gates: tl.tensor, bias: tl.tensor, rings: Rings, ring_slots: tl.tensor, cache: KeyCache,
    slots: tl.tensor, tokens: tl.tensor, timer: Timer | None, POOL: tl.constexpr, RING: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:  # fmt: skip
    if timer is not None and tl.program_id(0) == 0:
        TOKEN_BYTES: tl.constexpr = 2 * DIM * k.dtype.element_ty.primitive_bitwidth // 8 + (DIM + SCALE_BYTES) / POOL
        start_timer(timer, clock(), True, Cost(tokens.to(tl.float32) * TOKEN_BYTES, 0.0))
    last = tl.program_id(0).to(tl.int64)
    slot, last_ring_slot = tl.load(slots + last), tl.load(ring_slots + last)
    if (slot >= 0) & (last_ring_slot >= 0):
        member, column = tl.arange(0, POOL), tl.arange(0, DIM)[None, :]
        token, ring_slot = last - (POOL - 1) + member, last_ring_slot - (POOL - 1) + member
        is_new = (tl.load(ring_slots + token, token >= 0, -1) == ring_slot)[:, None]  # else that row is not ours
        new, kept = token[:, None] * DIM + column, _ring_keys(rings, ring_slot, RING)
        keys = tl.load(k + new, is_new, tl.load(kept, ~is_new))
        logits = tl.load(gates + new, is_new, tl.load(kept + rings.gate_offset, ~is_new)).to(tl.float32)
        logits += tl.load(bias + member[:, None] * DIM + column)
        shares = tl.exp(logits - tl.max(logits, 0)[None, :])
        mean = tl.sum(shares * keys.to(tl.float32), 0) / tl.sum(shares, 0)
        store_keys(cache, slot + tl.arange(0, 1), hadamard(mean[None, :].to(keys.dtype)), PACKED)


@Launcher
@triton.jit(do_not_specialize=["ring_slots", "lengths", "tokens"])
def _update_index_rings(
    k: tl.tensor, gates: tl.tensor, rings: Rings, ring_slots: tl.tensor, lengths: tl.tensor, tokens: tl.tensor,
    timer: Timer | None, RING: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    slot = _ring_slots(ring_slots, lengths, token, tokens)
    is_latest = ((slot >= 0) & (_ring_slots(ring_slots, lengths, token + RING, tokens) != slot))[:, None]
    new, kept = token[:, None] * DIM + tl.arange(0, DIM)[None, :], _ring_keys(rings, slot, RING)
    tl.store(kept, tl.load(k + new, is_latest), is_latest)
    tl.store(kept + rings.gate_offset, tl.load(gates + new, is_latest), is_latest)
    stop_timer(timer)


@Launcher
@triton.jit(do_not_specialize=["lengths", "lists", "list_stride"])
def _expand_index_pools(
    pools: tl.tensor, lengths: tl.tensor, lists: tl.tensor, list_stride: tl.tensor, POOLS: tl.constexpr,
    POOL: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + token)
    for start in tl.static_range(0, WIDTH, _COLUMNS):
        column = tl.arange(0, _COLUMNS) + start
        entry = column // POOL
        pool = tl.where(entry == POOLS, length // POOL, tl.load(pools + token * POOLS + entry, entry < POOLS, -1))
        position = pool * POOL + column % POOL
        listed = tl.where((pool >= 0) & (position < length), position, -1)
        tl.store(lists + token * list_stride + column, listed, column < WIDTH)


def write_pools(
    k: torch.Tensor, gates: torch.Tensor, bias: torch.Tensor, rings: torch.Tensor, ring_slots: torch.Tensor,
    lengths: torch.Tensor, cache: KeyCache, slots: torch.Tensor, timer: Timer | None, packed: bool,
) -> None:  # fmt: skip
    tokens, pool, ring, kept = len(k), len(bias), rings.shape[2], Rings(rings, *rings.stride()[:2])
    _write_index_pools(
        tokens, k, gates, bias, kept, ring_slots, cache, slots, tokens, timer, pool, ring, packed, num_warps=1
    )
    _update_index_rings(triton.cdiv(tokens, _ROWS.value), k, gates, kept, ring_slots, lengths, tokens, timer, ring)


def expand_pools(pools: torch.Tensor, lengths: torch.Tensor, lists: torch.Tensor, pool: int) -> None:
    _expand_index_pools(len(lists), pools, lengths, lists, lists.stride(0), pools.shape[1], pool, lists.shape[1])
