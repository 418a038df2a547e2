"""Dropout's random bits: a hash of (seed, request, head, query, key), so that every tiling gets the same ones."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.tiles.items import Rows


class Dropout(NamedTuple):
    seed: Any  # one int64, on the device, so that each replay of a graph can have its own
    threshold: int  # a weight is kept if its 24 random bits reach this


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser: each bit that goes in flips each that comes out half of the time."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _row_hash(start: tl.tensor, rows: Rows) -> tl.tensor:
    start = _mix(_mix(start.to(tl.uint32)) + rows.request.to(tl.uint32))
    return _mix(_mix(start + rows.head.to(tl.uint32)) + rows.token.to(tl.uint32))


@triton.jit
def kept_pairs(dropout: Dropout, rows: Rows, key: tl.tensor) -> tl.tensor:
    """Each row has two hashes, since with one, some of a long batch's rows would share their bits."""
    seed = tl.load(dropout.seed)
    first, second = _row_hash(seed + 1, rows), _row_hash((seed >> 32) ^ seed ^ 0x5BD1E995, rows)
    bits = _mix(_mix(first[:, None] ^ key.to(tl.uint32)[None, :]) + second[:, None])
    return (bits >> 8).to(tl.int32) >= dropout.threshold
