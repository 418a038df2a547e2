"""The write of a 4-bit cache: each encoding's [rows, columns] codes and [rows, n] scales, for rows of float32."""

import triton
import triton.language as tl

from weft_attn.kernels.steps.keys import Place
from weft_attn.kernels.steps.rotation import rotate
from weft_attn.kernels.tiles.formats import (
    AFFINE,
    E4M3,
    INT4,
    LLOYD_MAX,
    NVFP4_BLOCK,
    decode,
    encode,
    largest,
    rotation_block,
    saturate,
)
from weft_attn.kernels.tiles.nibbles import (
    E2M1_LEVELS,
    LLOYD_MAX_HALVES,
    LLOYD_MAX_LEVELS,
    PLANES,
    code_words,
    first_scale,
    head_block,
    level_of,
    split_planes,
)
from weft_attn.kernels.tiles.views import View


@triton.jit
def _round_half_up(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((x + 0.5).to(tl.int32), 0), 15)


@triton.jit
def _nearest(x: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """A sign and the index of a level, with ties to even."""
    codes, size = tl.where(x < 0, 8, 0), tl.abs(x)
    for below in tl.static_range(7):
        midpoint = (LEVELS[below] + LEVELS[below + 1]) / 2
        codes += (size >= midpoint if below % 2 else size > midpoint).to(tl.int32)
    return codes


@triton.jit
def _half_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _int4(rows: tl.tensor, GAIN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Fifteen steps span the row and 0. The scale is the step times GAIN, with the zero point in its low bits."""
    rows *= GAIN
    lowest, highest = tl.minimum(tl.min(rows, 1), 0.0)[:, None], tl.maximum(tl.max(rows, 1), 0.0)[:, None]
    scale = tl.maximum((highest - lowest) / 15, 1e-6)
    zero = _round_half_up(-lowest / scale)
    return _round_half_up(rows / scale + zero), scale.to(tl.int32, bitcast=True) & -16 | zero


@triton.jit
def _affine(rows: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    lowest = tl.min(tl.where(exists, rows, float("inf")), 1)[:, None]
    step = tl.maximum((tl.max(tl.where(exists, rows, lowest), 1)[:, None] - lowest) / 15, 1e-8)
    return _round_half_up((rows - lowest) / step), _half_bits(step) | _half_bits(lowest) << 16


@triton.jit
def _lloyd_max(rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The step gives the levels the row's own length."""
    length = tl.sqrt(tl.sum(rows * rows, 1))[:, None]
    codes = _nearest(rows / (length + 1e-8) * WIDTH**0.5, LLOYD_MAX_LEVELS)
    levels = tl.where(exists, level_of(codes, LLOYD_MAX_HALVES).to(tl.float32), 0.0)
    step = length / tl.sqrt(tl.sum(levels * levels, 1))[:, None]
    return codes, tl.minimum(step, largest(LLOYD_MAX) / LLOYD_MAX_LEVELS[7]).to(tl.float16)


@triton.jit
def _nvfp4(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    blocks = rows.reshape(rows.shape[0], rows.shape[1] // NVFP4_BLOCK, NVFP4_BLOCK)
    scales = encode(tl.max(tl.abs(blocks), 2) * (1 / E2M1_LEVELS[7]), E4M3, tl.uint8)
    steps = decode(scales, E4M3).to(tl.float32)[:, :, None]
    codes = _nearest(tl.div_rn(blocks, tl.where(steps == 0, float("inf"), steps)), E2M1_LEVELS)
    return codes.reshape(rows.shape), scales


@triton.jit
def store_quantised(cache: View, rows: tl.tensor, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> None:
    exists = tl.arange(0, rows.shape[1])[None, :] < cache.width
    rows = saturate(rotate(cache, saturate(rows, cache.encoding)), cache.encoding)
    if cache.encoding == INT4:
        codes, scales = _int4(rows, rotation_block(cache.encoding, cache.width) ** 0.5)
    elif cache.encoding == AFFINE:
        codes, scales = _affine(rows, exists)
    elif cache.encoding == LLOYD_MAX:
        codes, scales = _lloyd_max(rows, exists, cache.width)
    else:
        codes, scales = _nvfp4(rows)

    block, word = head_block(cache, place.outer, place.head), tl.arange(0, rows.shape[1] // PLANES)[None, :]
    planes = split_planes(cache, codes)
    words = planes[0] | planes[1] << 4 | planes[2] << 8 | planes[3] << 12
    tl.store(
        code_words(cache, block, place.offset)[:, None] + word, words, live[:, None] & (word < cache.width // PLANES)
    )

    SCALES: tl.constexpr = (scales.shape[1] * cache.width - 1) // rows.shape[1] + 1  # of a row, without its padding
    first = first_scale(cache, block, PAGE_SIZE, scales.dtype) + place.offset * SCALES
    index = tl.arange(0, scales.shape[1])[None, :]
    tl.store(first[:, None] + index, scales, live[:, None] & (index < SCALES))
