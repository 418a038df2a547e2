"""The portable kernel's steps over a 4-bit cache. A low tile of rows has a product for each plane of its keys.

The planes thus go from registers straight to the tensor cores, and it is q and the sums whose columns change order.
"""

import triton
import triton.language as tl

from weft_attn.kernels.steps.keys import Place
from weft_attn.kernels.steps.products import multiply
from weft_attn.kernels.steps.rotation import half_range, rotate
from weft_attn.kernels.tiles.formats import LLOYD_MAX, NVFP4, NVFP4_BLOCK
from weft_attn.kernels.tiles.nibbles import (
    PLANES,
    code_words,
    column_axes,
    dequantise_planes,
    head_block,
    join_planes,
    own_scales,
    row_scales,
    split_planes,
    steps,
)
from weft_attn.kernels.tiles.views import View

_HALF_MAX = tl.constexpr(65504.0)


@triton.constexpr_function
def goes_by_planes(columns: int, rows: int) -> bool:
    """Tall tiles are multiplied from shared memory, and no product is narrower than 16."""
    return rows < 64 and columns // PLANES.value >= 16


@triton.jit
def _load_nibbles(view: View, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's words, and scales that broadcast to them. Keys that are not live have scales of 0."""
    block, token, live = head_block(view, place.outer, place.head), place.token + place.offset, live[:, None]
    word = tl.arange(0, view.padded // PLANES)[None, :]
    words = tl.load(code_words(view, block, token)[:, None] + word, live & (word < view.width // PLANES), 0)
    starts = row_scales(view, block, token, PAGE_SIZE)[:, None]
    if view.encoding == NVFP4:  # by pairs, as shifting by the column would send the planes through shared memory
        pair = tl.arange(0, view.padded // NVFP4_BLOCK // 2)[None, :]
        pairs = tl.load(starts.to(tl.pointer_type(tl.uint16)) + pair, live & (pair < view.width // NVFP4_BLOCK // 2), 0)
        spread = pairs[:, :, None].broadcast_to(words.shape[0], pair.shape[1], 2 * NVFP4_BLOCK // PLANES)
        return words, spread.reshape(words.shape)
    else:
        return words, own_scales(view, tl.load(starts, live, 0), token[:, None], word)


@triton.jit
def real_rows(view: View, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """A tile in float32, no longer rotated, and within float16's range."""
    words, scales = _load_nibbles(view, place, live, PAGE_SIZE)
    rows = rotate(view, join_planes(view, dequantise_planes(view, words, scales, tl.float32, STEPPED=True)), BACK=True)
    return tl.minimum(tl.maximum(rows, -_HALF_MAX), _HALF_MAX)


@triton.jit
def _one_tile(view: View, planes: tl.tuple) -> tl.tuple:
    """Without the sum, Triton would move the reshape into shared memory, find no layout for it there, and abort."""
    return (join_planes(view, planes) + 0.0,)


@triton.jit
def query_planes(k: View, q: tl.tensor) -> tl.tuple:
    """q as the keys are stored, and then each row's factor. 16 bits become float16, in which planes are exact.

    Under LLOYD_MAX, rounding a rotated q would be a decode's largest error, so what it drops gets rows of its own.
    """
    rotated, factors = half_range(rotate(k, q.to(tl.float32)))
    rounded = rotated if q.dtype == tl.float32 else rotated.to(tl.float16)
    if k.encoding == LLOYD_MAX and q.dtype != tl.float32 and q.shape[0] == 16:
        rounded = tl.join(rounded, (rotated - rounded).to(tl.float16)).permute(2, 0, 1).reshape(32, q.shape[1])
    return (split_planes(k, rounded) if goes_by_planes(q.shape[1], q.shape[0]) else (rounded,)) + (factors,)


@triton.jit
def key_planes(k: View, q: tl.tuple, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """Their scales follow them."""
    words, scales = _load_nibbles(k, place, live, PAGE_SIZE)
    planes = dequantise_planes(k, words, scales, q[0].dtype, STEPPED=False)
    return (planes if len(q) > PLANES else _one_tile(k, planes)) + (scales,)


@triton.jit
def multiply_planes(view: View, q: tl.tuple, k: tl.tuple) -> tl.tensor:
    products = multiply(q[0], tl.trans(k[0]), None, False)
    for plane in tl.static_range(1, len(q) - 1):
        products = multiply(q[plane], tl.trans(k[plane]), products, False)
    factors, scales = q[len(q) - 1], k[len(k) - 1]
    if products.shape[0] > factors.shape[0]:
        products = tl.sum(products.reshape(2, factors.shape[0], products.shape[1]), 0)
    if view.encoding != NVFP4:
        products *= steps(view, scales.reshape(products.shape[1])).to(tl.float32)[None, :]
    return products * factors[:, None]


@triton.jit
def value_planes(
    v: View, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr, ROWS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    words, scales = _load_nibbles(v, place, live, PAGE_SIZE)
    planes = dequantise_planes(v, words, scales, DTYPE, STEPPED=True)
    return planes if goes_by_planes(v.padded, ROWS) else _one_tile(v, planes)


@triton.jit
def restore_planes(v: View, acc: tl.tensor) -> tl.tensor:
    """Sums of `value_planes` in the order of V's columns, and no longer rotated."""
    if goes_by_planes(acc.shape[1], acc.shape[0]):
        AXES: tl.constexpr = column_axes(v.encoding, acc.shape[0], acc.shape[1])
        acc = acc.reshape(AXES[0], 2, 2, AXES[1], AXES[3], 2).permute(0, 3, 1, 4, 2, 5).reshape(acc.shape)
    return rotate(v, acc, BACK=True)
