"""How the indexer's queries and keys become e4m3, with a power of two as the scale of each row."""

import triton
import triton.language as tl

from weft_attn.kernels.tiles.formats import E4M3, encode, largest

DIM, _BUTTERFLIES = tl.constexpr(128), tl.constexpr(7)
_SMALLEST_PEAK = tl.constexpr(1e-4)  # as in DeepSeek's quantisation


@triton.jit
def quantize(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows' codes, as bytes, and their scales."""
    rows = rows.to(tl.float32)
    least = tl.div_rn(tl.maximum(tl.max(tl.abs(rows), 1), _SMALLEST_PEAK), largest(E4M3))
    scales = (least.to(tl.int32, bitcast=True) + 0x7FFFFF >> 23 << 23).to(tl.float32, bitcast=True)  # rounded up
    return encode(tl.div_rn(rows, scales[:, None]), E4M3, tl.uint8), scales


@triton.jit
def hadamard(rows: tl.tensor) -> tl.tensor:
    """The orthonormal transform. Each stage is the same: neighbours' sums fill one half, and differences the other."""
    ROWS: tl.constexpr = rows.shape[0]
    mixed = rows.to(tl.float32)
    for _ in tl.static_range(_BUTTERFLIES):
        even, odd = mixed.reshape(ROWS, DIM // 2, 2).split()
        mixed = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(ROWS, DIM)
    return (mixed * DIM**-0.5).to(rows.dtype)
