"""The Hadamard rotation, which spreads a row's outliers over all its columns before it is quantised.

It keeps products, so attention runs on the rotated rows: q is rotated to meet them, and the sums are rotated back.
"""

import triton
import triton.language as tl

from weft_attn.kernels.tiles.formats import INT4, INT4_SIGNS, rotation_block
from weft_attn.kernels.tiles.views import View


@triton.constexpr_function
def _hypercube(rows: int, columns: int, block: int) -> list[int]:
    return [rows, columns // block] + [2] * (block.bit_length() - 1)


@triton.constexpr_function
def _sign_word(index: int) -> int:
    return INT4_SIGNS >> 16 * index & 0xFFFF


@triton.jit
def signs(view: View, column: tl.tensor) -> tl.tensor:
    """By which columns are multiplied before their transform."""
    BLOCK: tl.constexpr = rotation_block(view.encoding, view.width)
    word = column * 0
    for index in tl.static_range(BLOCK // 16 if view.encoding == INT4 else 0):
        word = tl.where(column % BLOCK // 16 == index, _sign_word(index), word)
    return tl.where(word >> (column & 15) & 1 == 0, 1.0, -1.0)


@triton.jit
def _butterflies(tile: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A sum along one bit of the column is a butterfly in any layout."""
    SHAPE: tl.constexpr = _hypercube(tile.shape[0], tile.shape[1], BLOCK)
    cube, column = tile.reshape(SHAPE), tl.arange(0, tile.shape[1])[None, :].broadcast_to(tile.shape).reshape(SHAPE)
    for axis in tl.static_range(2, len(cube.shape)):
        both = tl.sum(cube, axis, keep_dims=True)
        cube = tl.where(column & (BLOCK >> axis - 1) == 0, both, both - 2 * cube)
    return cube.reshape(tile.shape)


@triton.jit
def rotate(view: View, tile: tl.tensor, BACK: tl.constexpr = False) -> tl.tensor:
    """Rotate float32 rows as the view's are, if they are."""
    BLOCK: tl.constexpr = rotation_block(view.encoding, view.width)
    if BLOCK > 1:
        factors = signs(view, tl.arange(0, tile.shape[1]))[None, :] * BLOCK**-0.5
        tile = _butterflies(tile, BLOCK) * factors if BACK else _butterflies(tile * factors, BLOCK)
    return tile


@triton.jit
def normalisers(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The powers of two that bring rows with such largest elements to about 1, and that bring them back."""
    exponent = tl.minimum(tl.maximum(largest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255, 64), 190)
    return (254 - exponent << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def half_range(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows of float32 that float16 can hold, and the factor by which each was divided."""
    down, factors = normalisers(tl.max(tl.abs(rows), 1))
    return rows * down[:, None], factors
