"""The indexer's paged cache of keys, and its writer. A page holds each key's e4m3 codes, and then each key's scale.

A scale is a power of two: a float32, or where scales are packed, its exponent in each of four bytes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.indexer.quantization import DIM, quantize
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer

PAGE, SCALE_BYTES = tl.constexpr(64), tl.constexpr(4)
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


@triton.jit
def store_keys(cache: KeyCache, slot: tl.tensor, keys: tl.tensor, PACKED: tl.constexpr) -> None:
    """A key with a negative slot is skipped."""
    codes, scales = quantize(keys)
    page, live, words = slot // PAGE, slot >= 0, scales.to(tl.int32, bitcast=True)
    tl.store(codes_at(cache, page, slot % PAGE)[:, None] + tl.arange(0, DIM)[None, :], codes, live[:, None])
    tl.store(_scales_at(cache, page, slot % PAGE), (words >> 23) * 0x01010101 if PACKED else words, live)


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
    store_keys(cache, slot, tl.load(k + token[:, None] * k_stride + column, slot[:, None] >= 0, 0.0), PACKED)
    stop_timer(timer)


def write_keys(k: torch.Tensor, cache: KeyCache, slots: torch.Tensor, timer: Timer | None, packed: bool) -> None:
    _write_index_keys(triton.cdiv(len(slots), _ROWS.value), k, k.stride(0), cache, slots, len(slots), timer, packed)
