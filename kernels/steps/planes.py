"""The portable kernel's steps over a 4-bit cache. A low tile of rows has a product for each plane of its keys.

The planes thus go from registers straight to the tensor cores, and it is q and the sums whose columns change order.
"""

import triton
import triton.language as tl

from weft_attn.kernels.steps.keys import Place
from weft_attn.kernels.steps.products import multiply
from weft_attn.kernels.steps.rotation import half_range, rotate
from weft_attn.kernels.tiles.formats import LLOYD_MAX, NVFP4
from weft_attn.kernels.tiles.nibbles import (
    PLANES,
    code_words,
    dequantise_planes,
    head_block,
    join_planes,
    own_scales,
    row_scales,
    scale_count,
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
    COUNT: tl.constexpr = scale_count(view.encoding, view.padded)
    index, starts = tl.arange(0, COUNT)[None, :], row_scales(view, block, token, PAGE_SIZE)[:, None]
    scales = tl.load(starts + index, live & (index < scale_count(view.encoding, view.width)), 0)
    if COUNT > 1:
        scales = scales[:, :, None].broadcast_to(words.shape[0], COUNT, words.shape[1] // COUNT).reshape(words.shape)
    return words, own_scales(view, scales, token[:, None], word)


@triton.jit
def real_rows(view: View, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """A tile in float32, no longer rotated, and within float16's range."""
    words, scales = _load_nibbles(view, place, live, PAGE_SIZE)
    rows = rotate(view, join_planes(dequantise_planes(view, words, scales, tl.float32, STEPPED=True)), BACK=True)
    return tl.minimum(tl.maximum(rows, -_HALF_MAX), _HALF_MAX)


@triton.jit
def _one_tile(planes: tl.tuple) -> tl.tuple:
    """Without the sum, Triton would move the reshape into shared memory, find no layout for it there, and abort."""
    return (join_planes(planes) + 0.0,)


@triton.jit
def query_planes(k: View, q: tl.tensor) -> tl.tuple:
    """q as the keys are stored, and then each row's factor. 16 bits become float16, in which planes are exact.

    Under LLOYD_MAX, rounding a rotated q would be a decode's largest error, so what it drops gets rows of its own.
    """
    rotated, factors = half_range(rotate(k, q.to(tl.float32)))
    rounded = rotated if q.dtype == tl.float32 else rotated.to(tl.float16)
    if k.encoding == LLOYD_MAX and q.dtype != tl.float32 and q.shape[0] == 16:
        rounded = tl.join(rounded, (rotated - rounded).to(tl.float16)).permute(2, 0, 1).reshape(32, q.shape[1])
    return (split_planes(rounded) if goes_by_planes(q.shape[1], q.shape[0]) else (rounded,)) + (factors,)


@triton.jit
def key_planes(k: View, q: tl.tuple, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """Their scales follow them."""
    words, scales = _load_nibbles(k, place, live, PAGE_SIZE)
    planes = dequantise_planes(k, words, scales, q[0].dtype, STEPPED=False)
    return (planes if len(q) > PLANES else _one_tile(planes)) + (scales,)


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
    return planes if goes_by_planes(v.padded, ROWS) else _one_tile(planes)


@triton.jit
def restore_planes(v: View, acc: tl.tensor) -> tl.tensor:
    """Sums of `value_planes` in the order of V's columns, and no longer rotated."""
    if goes_by_planes(acc.shape[1], acc.shape[0]):
        acc = acc.reshape(acc.shape[0], PLANES, acc.shape[1] // 8, 2).permute(0, 2, 1, 3).reshape(acc.shape)
    return rotate(v, acc, BACK=True)
