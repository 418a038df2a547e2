"""The formats of a cache, and of q and out: their bytes, their read (`decode`) and their write (`encode`).

Kernels hold FP8 as bytes, so that chips without the type can use it too.
"""

from itertools import chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.runtime.target import COMPILED

# How a tensor's elements are stored. E4M3_NATIVE is E4M3 on a chip with an instruction to convert it.
PLAIN, INT8, E5M2, E4M3, E4M3_NATIVE = map(tl.constexpr, range(5))
# Four bits, with scales of their own. `nibbles.py` reads them.
INT4, AFFINE, LLOYD_MAX, NVFP4 = map(tl.constexpr, range(5, 9))
NVFP4_BLOCK = tl.constexpr(16)  # columns that share an e4m3 scale
# Before its Hadamard transform, INT4 negates the columns whose bits are set. The draw is vLLM's.
INT4_SIGNS = int(
    "75625346365fdb8932d9dff1cfc7869167fc4ca6e46ae22557563834b291e3cc"
    "05dfbc5fcdf467b754503bbeb55b747e9480abc759bbc2937f7fca4e9a8ca6f2",
    16,
)


class CacheFormat(NamedTuple):
    bits: int  # of an element
    encoding: tl.constexpr = PLAIN
    native: tl.constexpr = PLAIN  # the encoding on a chip that converts FP8
    largest: float | None = None  # at which a quantised element saturates
    row_scales: int = 0  # bytes

    @property
    def rotates(self) -> bool:
        return self.encoding in (INT4, LLOYD_MAX)

    def row_bytes(self, dim: int) -> int:
        return dim * self.bits // 8 + self.row_scales + dim // NVFP4_BLOCK.value * (self.encoding.value == NVFP4.value)

    def dim(self, row_bytes: int) -> int:
        """Rounded down, if no head size has such rows."""
        return (row_bytes - self.row_scales) * 16 // (self.row_bytes(16) - self.row_scales)


FORMATS = {
    torch.float16: CacheFormat(16),
    torch.bfloat16: CacheFormat(16),
    torch.float32: CacheFormat(32),
    torch.float8_e4m3fn: CacheFormat(8, E4M3, E4M3_NATIVE, 448.0),
    torch.float8_e5m2: CacheFormat(8, E5M2, E5M2, 57344.0),
    torch.int8: CacheFormat(8, INT8, INT8, 127.0),
}
_HALF_RANGE = 57344.0  # float16 holds what such values are read as, which may be half a step more
_INT4 = CacheFormat(4, INT4, INT4, _HALF_RANGE, row_scales=4)
_AFFINE = CacheFormat(4, AFFINE, AFFINE, _HALF_RANGE, row_scales=4)
_NVFP4 = CacheFormat(4, NVFP4, NVFP4, 6 * 448.0)
# Of K and of V, in the caches that have a name and no dtype. Their tensors hold bytes.
NAMED_FORMATS = {
    "int4_per_token_head": (_INT4, _INT4),
    "turboquant_4bit_nc": (CacheFormat(4, LLOYD_MAX, LLOYD_MAX, _HALF_RANGE, row_scales=2), _AFFINE),
    "turboquant_k8v4": (FORMATS[torch.float8_e4m3fn], _AFFINE),
    "nvfp4": (_NVFP4, _NVFP4),
}
BY_ENCODING = {
    encoding.value: each
    for each in chain(FORMATS.values(), *NAMED_FORMATS.values())
    for encoding in (each.encoding, each.native)
}
_LARGEST = {encoding: each.largest for encoding, each in BY_ENCODING.items()}


def cache_formats(kv_dtype: torch.dtype | str) -> tuple[CacheFormat, CacheFormat]:
    return NAMED_FORMATS[kv_dtype] if isinstance(kv_dtype, str) else (FORMATS[kv_dtype], FORMATS[kv_dtype])


@triton.constexpr_function
def has_nibbles(encoding: int) -> bool:
    return encoding >= INT4.value


@triton.constexpr_function
def rotation_block(encoding: int, width: int) -> int:
    """A row is rotated in blocks of so many columns."""
    return width & -width if encoding in (INT4.value, LLOYD_MAX.value) else 1


# A row of `fp8_ds_mla` holds the latent in e4m3, a float32 scale for each block of it, and the rotary part in bfloat16.
DS_MLA_LATENT, DS_MLA_BLOCK, DS_MLA_ROTARY = tl.constexpr(512), tl.constexpr(128), tl.constexpr(64)
DS_MLA_ROTARY_AT, DS_MLA_BYTES = tl.constexpr(528), tl.constexpr(656)


@triton.constexpr_function
def is_ds_mla(width: int) -> bool:
    """Of a cache's rows. No other may be so wide."""
    return width == DS_MLA_BYTES.value


@triton.jit
def ds_mla_scales(starts: tl.tensor) -> tl.tensor:
    return (starts + DS_MLA_LATENT).to(tl.pointer_type(tl.float32))


@triton.jit
def ds_mla_rotary(starts: tl.tensor) -> tl.tensor:
    return (starts + DS_MLA_ROTARY_AT).to(tl.pointer_type(tl.bfloat16))


@triton.constexpr_function
def largest(encoding: int) -> float | None:
    return _LARGEST[encoding]


@triton.jit
def decode(stored: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """8-bit elements become float16, which holds each of them exactly."""
    if ENCODING == PLAIN:
        values = stored
    elif ENCODING == INT8:
        values = stored.to(tl.float16)
    elif ENCODING == E4M3_NATIVE:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif ENCODING == E5M2:
        values = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:  # Put the fields where float16 has them, then make up for its larger exponent bias.
        sign, rest = (stored & 0x80).to(tl.uint16) << 8, (stored & 0x7F).to(tl.uint16) << 7
        values = (sign | tl.where(rest == 0x7F << 7, 0x7E00, rest)).to(tl.float16, bitcast=True) * 256
    return values


@triton.constexpr_function
def _gather_and_convert(byte: int) -> str:
    gather = f"prmt.b32 both, $1, 0, 0x{byte + 2}{byte}; cvt.u16.u32 two, both;"
    return f"{{.reg .b32 both; .reg .b16 two; {gather} cvt.rn.f16x2.e4m3x2 $0, two;}}"


@triton.jit
def decode_byte(pairs: tl.tensor, BYTE: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """Decode the low or the high byte of each 16-bit element."""
    if ENCODING == E4M3_NATIVE and COMPILED:
        values = tl.inline_asm_elementwise(_gather_and_convert(BYTE), "=r,r", [pairs], tl.float16, True, 2)
    else:
        values = decode((pairs >> 8 * BYTE).to(tl.int8 if ENCODING == INT8 else tl.uint8), ENCODING)
    return values


@triton.jit
def _round(x: tl.tensor) -> tl.tensor:
    """To the nearest integer, ties to even: the sum has no bits left for a fraction."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _to_fp8(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    normal = ((bits + (bits >> DROPPED & 1) + ((1 << DROPPED - 1) - 1)) >> DROPPED) - (127 - BIAS << MANTISSA)
    subnormal = _round(tl.abs(x) * (1 << BIAS - 1 + MANTISSA))
    return tl.where(bits < 128 - BIAS << 23, subnormal, normal) | tl.where(x < 0, 0x80, 0)


@triton.jit
def saturate(values: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """NaN becomes 0."""
    return tl.minimum(tl.maximum(tl.where(values == values, values, 0.0), -largest(ENCODING)), largest(ENCODING))


@triton.jit
def encode(values: tl.tensor, ENCODING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to nearest. 8-bit elements saturate."""
    if ENCODING != PLAIN:
        values = saturate(values.to(tl.float32), ENCODING)
        if ENCODING == INT8:
            values = _round(values)
        else:
            values = _to_fp8(values, 2, 15) if ENCODING == E5M2 else _to_fp8(values, 3, 7)
    return values.to(DTYPE)
