"""How K and V are stored, and the steps that read a tile of them, once `keys.py` has located it."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.steps.keys import Place, at_place
from weft_attn.kernels.steps.planes import key_planes, multiply_planes, restore_planes, value_planes
from weft_attn.kernels.steps.products import load_operand, multiply, multiply_by_chunks
from weft_attn.kernels.tiles.formats import decode_byte, has_nibbles
from weft_attn.kernels.tiles.views import Table, View, load_columns, load_head_scale


class Cache(NamedTuple):
    """K and V. Without a page size, each request has one run of keys: its own batch entry, or its packed rows."""

    k: View
    v: View
    k_scale: Table | None  # by head, or by (outer, token, head)
    v_scale: Table | None
    page_size: tl.constexpr | None
    latent: tl.constexpr  # V is the first column tile of K, as in MLA, and so needs no load of its own
    paired: tl.constexpr  # V has 8-bit elements, which can be loaded two at a time


@triton.jit
def _key_scales(scales: Table, place: Place, live: tl.tensor) -> tl.tensor:
    return tl.load(at_place(scales, place), live, 0).to(tl.float32)


@triton.jit
def load_keys(cache: Cache, q: tl.tuple, place: Place, live: tl.tensor) -> tl.tuple:
    """In the column tiles of q."""
    if has_nibbles(cache.k.encoding):
        return key_planes(cache.k, q, place, live, cache.page_size)
    else:
        return load_operand(cache.k, at_place(cache.k, place), live, q[0].dtype)


@triton.jit
def multiply_keys(
    cache: Cache, q: tl.tuple, k: tl.tuple, place: Place, live: tl.tensor, SWAPPED: tl.constexpr
) -> tl.tensor:
    """The [rows, keys] products of q and the real keys."""
    if has_nibbles(cache.k.encoding):
        products = multiply_planes(cache.k, q, k)
    else:
        products = multiply(q[0], tl.trans(k[0]), None, SWAPPED)
        if len(q) == 2 and q[0].dtype == tl.float32:
            products += multiply_by_chunks(q[1], tl.trans(k[1]))
        elif len(q) == 2:
            products = multiply(q[1], tl.trans(k[1]), products, SWAPPED)
    if cache.k_scale is not None:
        if len(cache.k_scale.strides) == 1:
            products *= load_head_scale(cache.k_scale, place.head, True)
        else:
            products *= _key_scales(cache.k_scale, place, live)[None, :]
    return products


@triton.constexpr_function
def _goes_by_pairs(paired: bool, columns: int, rows: int) -> bool:
    """Tall tiles are multiplied from shared memory, where narrow halves would break the rule of `narrowest_tile`."""
    return paired and (rows < 64 or columns // 2 >= 64)


@triton.jit
def _load_pairs(view: View, starts: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A tile's even columns, and its odd ones. V is transposed on its way to the tensor cores, 16 bits at a time."""
    pair = tl.arange(0, view.padded // 2)[None, :]
    wanted = live[:, None] & (pair < view.width // 2)
    pairs = tl.load(starts.to(tl.pointer_type(tl.uint16))[:, None] + pair, wanted, 0)
    return decode_byte(pairs, 0, view.encoding), decode_byte(pairs, 1, view.encoding)


@triton.jit
def restore_columns(cache: Cache, acc: tl.tensor) -> tl.tensor:
    """Put sums of the tiles from `load_values` in the order of V's columns."""
    if has_nibbles(cache.v.encoding):
        acc = restore_planes(cache.v, acc)
    elif _goes_by_pairs(cache.paired, cache.v.padded, acc.shape[0]):
        acc = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).reshape(acc.shape)
    return acc


@triton.jit
def load_values(cache: Cache, k: tl.tuple, place: Place, live: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """V for a tile of rows, as column tiles. A scale that all its keys share is left to `scale_values`."""
    DTYPE: tl.constexpr = tl.float16 if has_nibbles(cache.v.encoding) and k[0].dtype == tl.bfloat16 else k[0].dtype
    if cache.latent:
        stored = (k[0],)
    elif has_nibbles(cache.v.encoding):
        stored = value_planes(cache.v, place, live, cache.page_size, ROWS, DTYPE)
    elif _goes_by_pairs(cache.paired, cache.v.padded, ROWS):
        stored = _load_pairs(cache.v, at_place(cache.v, place), live)
    else:
        stored = (load_columns(cache.v, at_place(cache.v, place), live, 0, cache.v.padded),)
    tiles: tl.tuple = ()
    for index in tl.static_range(len(stored)):
        v = stored[index]
        if cache.v_scale is not None and len(cache.v_scale.strides) > 1:
            v = v.to(tl.float32) * _key_scales(cache.v_scale, place, live)[:, None]
        tiles += (v.to(DTYPE),)
    return tiles


@triton.jit
def scale_values(cache: Cache, acc: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    if cache.v_scale is not None and len(cache.v_scale.strides) == 1:
        acc *= load_head_scale(cache.v_scale, kv_head, True)
    return acc
