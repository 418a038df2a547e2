"""The read of a 4-bit cache: where a head's codes and scales lie in a page, and how they become float16 in registers.

A page holds each head's rows of codes, and then their scales. The nibbles at one place of a row's 16-bit words form a
plane, four bits deep, which one instruction masks out of two words. A pair of words thus holds four pairs of columns:
eight neighbours, or in NVFP4 four of one block and four of the next, so that each plane has one byte of their scales.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from weft_attn.kernels.runtime.target import COMPILED, has_ptx
from weft_attn.kernels.tiles.formats import (
    AFFINE,
    INT4,
    LLOYD_MAX,
    NVFP4,
    NVFP4_BLOCK,
    has_nibbles,
    rotation_block,
)
from weft_attn.kernels.tiles.views import View

PLANES = tl.constexpr(4)
# What the three low bits of a code name, under a sign bit. Lloyd-Max's are those of a unit normal.
LLOYD_MAX_LEVELS = tl.constexpr((0.128428, 0.388138, 0.656880, 0.942448, 1.256258, 1.617882, 2.068447, 2.730922))
E2M1_LEVELS = tl.constexpr((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


def _halves(levels: tl.constexpr, gain: float = 1.0) -> tl.constexpr:
    return tl.constexpr(tuple((np.array(levels.value) * gain).astype(np.float16).view(np.uint16).tolist()))


LLOYD_MAX_HALVES = _halves(LLOYD_MAX_LEVELS)
_E2M1_HALVES = _halves(E2M1_LEVELS, 256.0)  # an e4m3 scale's fields, in float16's places, are so many times too small


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.constexpr_function
def _splice(plane: int) -> str:
    nibbles, exponents = (0x00F000F0, 0x54005400) if plane % 2 else (0x000F000F, 0x64006400)
    return f"{{.reg .b32 w; shr.b32 w, $1, {plane // 2 * 8}; lop3.b32 $0, w, {nibbles}, {exponents}, 0xea;}}"


@triton.jit
def _integers(words: tl.tensor, zero: tl.tensor | None, PLANE: tl.constexpr) -> tl.tensor:
    """code - zero. A byte's low nibble counts as itself in the mantissa of 1024, and its high nibble in that of 64."""
    BIAS: tl.constexpr = 64.0 if PLANE % 2 else 1024.0
    if has_ptx():
        biased = tl.inline_asm_elementwise(_splice(PLANE), "=r,r", [words], tl.float16, True, 2)
    else:
        biased = (words >> 4 * PLANE & 15).to(tl.float16) + BIAS
    return biased - (BIAS if zero is None else _half(zero | 0x6400) - (1024.0 - BIAS))


@triton.constexpr_function
def _permute(plane: int, halves: tuple[int, ...]) -> str:
    """Eight levels' low bytes fill two registers and their high bytes two more, from which `prmt` picks by nibble.

    All but the last instruction serve two planes, and ptxas keeps one copy of them.
    """
    words = [sum((halves[at + i] >> shift & 255) << 8 * i for i in range(4)) for shift in (0, 8) for at in (0, 4)]
    byte = plane // 2
    low = f"prmt.b32 low, {words[0]}, {words[1]}, index;" if words[0] | words[1] else "mov.b32 low, 0;"
    return f"""{{
        .reg .b32 index, low, high, signs;
        and.b32 index, $1, 0x77777777;
        prmt.b32 index, index, 0, {0x20 + 0x11 * byte};
        {low}
        prmt.b32 high, {words[2]}, {words[3]}, index;
        shl.b32 signs, $1, 4;
        prmt.b32 signs, signs, $1, {0x6240 + 0x1111 * byte};
        lop3.b32 high, signs, 0x80808080, high, 0xea;
        prmt.b32 $0, low, high, {0x6240 + 0x1111 * (plane % 2)};
    }}"""


@triton.jit
def level_of(codes: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    bits = (codes & 8).to(tl.int32) << 12
    for index in tl.static_range(8):
        bits |= tl.where(codes & 7 == index, HALVES[index], 0)
    return _half(bits)


@triton.jit
def _levels(words: tl.tensor, PLANE: tl.constexpr, HALVES: tl.constexpr) -> tl.tensor:
    if has_ptx():
        return tl.inline_asm_elementwise(_permute(PLANE, HALVES), "=r,r", [words], tl.float16, True, 2)
    else:
        return level_of(words >> 4 * PLANE, HALVES)


@triton.jit
def unpack(view: View, words: tl.tensor, scales: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """One plane, exactly, but for its rows' `steps`. `scales` broadcasts to the words."""
    if view.encoding == INT4:
        plane = _integers(words, scales & 15, PLANE)
    elif view.encoding == AFFINE:
        plane = _integers(words, None, PLANE)
    elif view.encoding == LLOYD_MAX:
        plane = _levels(words, PLANE, LLOYD_MAX_HALVES)
    else:
        plane = _levels(words, PLANE, _E2M1_HALVES) * _half((scales >> 1 if PLANE // 2 else scales << 7) & 0x3F80)
    return plane


@triton.jit
def steps(view: View, scales: tl.tensor) -> tl.tensor:
    """The factor of each row. INT4's is stored for a Hadamard transform that is not normalised."""
    if view.encoding == INT4:
        return (scales & -16).to(tl.float32, bitcast=True) * rotation_block(view.encoding, view.width) ** -0.5
    else:
        return _half(scales)


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Without the sums, ptxas reads `b` and `c` from their one register, and permutes every `a` to suit that."""
    if COMPILED:
        return tl.fma(a, b + 0.0, c + 0.0)
    else:
        return (a.to(tl.float32) * b + c).to(a.dtype)


@triton.jit
def dequantise_planes(
    view: View, words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, STEPPED: tl.constexpr
) -> tl.tuple:
    """The planes of a [keys, padded / 4] tile of words. Unless they are STEPPED, `steps` is left to the caller."""
    planes: tl.tuple = ()
    for index in tl.static_range(PLANES):
        plane = unpack(view, words, scales, index).to(DTYPE)
        if STEPPED and view.encoding == AFFINE:  # from the row's minimum
            plane = _multiply_add(plane, steps(view, scales).to(DTYPE), _half(scales >> 16).to(DTYPE))
        elif STEPPED and view.encoding != NVFP4:
            plane *= steps(view, scales).to(DTYPE)
        planes += (plane,)
    return planes


@triton.constexpr_function
def column_axes(encoding: int, rows: int, columns: int) -> list[int]:
    """A tile's shape, with its columns cut into five axes: the second and fourth give the plane, the rest the word."""
    pairs = NVFP4_BLOCK.value // 4 if encoding == NVFP4.value else 1
    return [rows, columns // (8 * pairs), 2, pairs, 2, 2]


@triton.jit
def join_planes(view: View, planes: tl.tuple) -> tl.tensor:
    """One tile, with its columns in order."""
    ROWS: tl.constexpr = planes[0].shape[0]
    AXES: tl.constexpr = column_axes(view.encoding, ROWS, PLANES * planes[0].shape[1])
    joined = tl.join(tl.join(planes[0], planes[1]), tl.join(planes[2], planes[3]))
    by_column = joined.reshape(ROWS, AXES[1], AXES[3], 2, 2, 2).permute(0, 1, 5, 2, 4, 3)
    return by_column.reshape(ROWS, PLANES * planes[0].shape[1])


@triton.jit
def split_planes(view: View, tile: tl.tensor) -> tl.tuple:
    by_word = tile.reshape(column_axes(view.encoding, tile.shape[0], tile.shape[1])).permute(0, 1, 3, 5, 4, 2)
    low, high = by_word.reshape(tile.shape[0], tile.shape[1] // PLANES, 2, 2).split()
    return low.split() + high.split()


@triton.jit
def head_block(view: View, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A pointer to the bytes that one head has in a page."""
    return view.base + head.to(tl.int64) * view.strides[2] + page.to(tl.int64) * view.strides[0]


@triton.jit
def code_words(view: View, block: tl.tensor, token: tl.tensor) -> tl.tensor:
    return block.to(tl.pointer_type(tl.uint16)) + token * (view.width // PLANES)


@triton.jit
def first_scale(view: View, block: tl.tensor, PAGE_SIZE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return (block + PAGE_SIZE * view.width // 2).to(tl.pointer_type(DTYPE))


@triton.constexpr_function
def scale_count(encoding: int, columns: int) -> int:
    """The int32s that hold the scales of so many columns of a row. No narrower copy would be asynchronous."""
    return columns // (4 * NVFP4_BLOCK.value) if encoding == NVFP4.value else 1


@triton.jit
def row_scales(view: View, block: tl.tensor, token: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """A pointer to each row's first such int32. Two rows of LLOYD_MAX share one."""
    index = token // 2 if view.encoding == LLOYD_MAX else token * scale_count(view.encoding, view.width)
    return first_scale(view, block, PAGE_SIZE, tl.int32) + index


@triton.jit
def own_scales(view: View, scales: tl.tensor, token: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Bring the scale of each token, or the two of each word, to the low bits of the int32 that holds it."""
    if view.encoding == LLOYD_MAX:
        scales >>= (token & 1) * 16
    elif view.encoding == NVFP4:
        scales >>= word // (2 * NVFP4_BLOCK // PLANES) % 2 * 16
    return scales


def codes_of(view: View) -> torch.Tensor:
    """The bytes of a cache's codes, without its scales."""
    if not has_nibbles(view.encoding.value):
        return view.base
    (pages, _, heads, _), row = view.strides, view.width.value // 2
    return view.base.as_strided((*view.base.shape[:3], row), (pages, row, heads, 1))
