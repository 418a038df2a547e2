"""The indexer's paged cache of keys, and its writer. A page holds each key's e4m3 codes, and then each key's scale.

A scale is a power of two: a float32, or where scales are packed, its exponent in each of four bytes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.tiles.formats import E4M3, encode, largest

PAGE, DIM, SCALE_BYTES = map(tl.constexpr, (64, 128, 4))
_SMALLEST_PEAK = tl.constexpr(1e-4)  # as in DeepSeek's quantisation
_ROWS = tl.constexpr(8)  # a program's


class KeyCache(NamedTuple):
    base: tl.tensor  # bytes
    page_stride: int


@triton.jit
def codes_at(cache: KeyCache, page: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Where the keys in these slots begin."""
    return cache.base + page.to(tl.int64) * cache.page_stride + slot * DIM


@triton.jit
def _scales_at(cache: KeyCache, page: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return codes_at(cache, page, PAGE).to(tl.pointer_type(tl.int32)) + slot


@triton.jit
def load_scales(cache: KeyCache, page: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    words = tl.load(_scales_at(cache, page, tl.arange(0, PAGE)))
    return ((words & 0xFF) << 23 if PACKED else words).to(tl.float32, bitcast=True)


@Launcher
@triton.jit(do_not_specialize=["k", "k_stride", "slots", "tokens"])
def _write_index_keys(
    k: tl.tensor, k_stride: tl.tensor, cache: KeyCache, slots: tl.tensor, tokens: tl.tensor, timer: Timer | None,
    PACKED: tl.constexpr,
) -> None:  # fmt: skip
    if timer is not None and tl.program_id(0) == 0:
        TOKEN_BYTES: tl.constexpr = DIM * k.dtype.element_ty.primitive_bitwidth // 8 + DIM + SCALE_BYTES
        start_timer(timer, clock(), True, Cost(tokens.to(tl.float32) * TOKEN_BYTES, 0.0))
    token, column = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, DIM)[None, :]
    slot = tl.load(slots + token, token < tokens, -1)
    live = slot >= 0
    keys = tl.load(k + token[:, None] * k_stride + column, live[:, None], 0.0).to(tl.float32)
    least = tl.div_rn(tl.maximum(tl.max(tl.abs(keys), 1), _SMALLEST_PEAK), largest(E4M3))
    exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23  # rounded up
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    codes = encode(tl.div_rn(keys, scale[:, None]), E4M3, tl.uint8)
    tl.store(codes_at(cache, slot // PAGE, slot % PAGE)[:, None] + column, codes, live[:, None])
    tl.store(_scales_at(cache, slot // PAGE, slot % PAGE), exponent * 0x01010101 if PACKED else exponent << 23, live)
    stop_timer(timer)


def write_keys(k: torch.Tensor, cache: KeyCache, slots: torch.Tensor, timer: Timer | None, packed: bool) -> None:
    _write_index_keys(triton.cdiv(len(slots), _ROWS.value), k, k.stride(0), cache, slots, len(slots), timer, packed)
