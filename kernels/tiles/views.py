"""Strided tensors as kernels see them."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.tiles.formats import BY_ENCODING, FORMATS, CacheFormat, decode, encode

constant = functools.lru_cache(typed=True)(tl.constexpr)


class View(NamedTuple):
    """Rows of `width` elements, found by (outer, token, head). The outer axis is the batch, or a cache's pages."""

    base: Any
    strides: tuple[int, ...]
    width: tl.constexpr
    padded: tl.constexpr  # the width of a tile that holds whole rows
    encoding: tl.constexpr


class Table(NamedTuple):
    """A tensor of single values. A stride of 0 broadcasts."""

    base: Any
    strides: tuple[int, ...]


def padded_width(width: int, narrowest: int = 16) -> int:
    return max(narrowest, 1 << (width - 1).bit_length())


def narrowest_tile(head_dim: int, value_dim: int) -> int:
    """Tiles of K and V are all equally wide, or all at least 64, so that shared memory swizzles them alike.

    Where two swizzles take turns at one address, ptxas 12.8 builds the second one's descriptor from a stale register.
    """
    return min(padded_width(max(head_dim, value_dim)), 64)


@triton.constexpr_function
def column_tiles(width: int, padded: int) -> tuple[int, int]:
    """The widths of two tiles that cover a row of q or k, such as 512 and 64. The second is 0 if one does as well."""
    rest = max(64, 1 << (width - padded // 2 - 1).bit_length())
    return (padded // 2, rest) if rest < padded // 2 else (padded, 0)


@functools.cache
def _constants(size: int, narrowest: int, stored: CacheFormat, native_fp8: bool) -> tuple[tl.constexpr, ...]:
    width, encoding = stored.dim(size) if stored.bits == 4 else size, stored.native if native_fp8 else stored.encoding
    return tl.constexpr(width), tl.constexpr(padded_width(width, narrowest)), encoding


def view(
    tensor: torch.Tensor, narrowest: int = 16, native_fp8: bool = False, stored: CacheFormat | None = None
) -> View:
    """A packed [tokens, heads, width] tensor gets an outer stride of 0: every request finds its rows by offset."""
    strides = tensor.stride()
    constants = _constants(tensor.shape[-1], narrowest, stored or FORMATS[tensor.dtype], native_fp8)
    return View(tensor, strides if len(strides) == 4 else (0, *strides), *constants)


def format_of(view: View) -> CacheFormat:
    return FORMATS.get(view.base.dtype) or BY_ENCODING[view.encoding.value]


def table(tensor: torch.Tensor | None, axes: int) -> Table | None:
    """Broadcast a tensor to so many axes."""
    if tensor is None:
        return None
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return Table(tensor, (*(0,) * (axes - len(strides)), *strides))


@triton.jit
def row_starts(tensor: View | Table, outer: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the rows' first elements. Caches pass 2**31 elements, so every product takes 64 bits."""
    shared = tensor.base + head.to(tl.int64) * tensor.strides[2] + outer.to(tl.int64) * tensor.strides[0]
    return shared + token.to(tl.int64) * tensor.strides[1]


@triton.jit
def load_head_scale(scales: Table, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(scales.base + head.to(tl.int64) * scales.strides[0], live, 1).to(tl.float32)


@triton.jit
def load_columns(view: View, starts: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """A [rows, COUNT] tile, zero past the width and in rows that are not live."""
    column = tl.arange(FIRST, FIRST + COUNT)[None, :]
    pointers = starts[:, None] + column.to(tl.int64) * view.strides[3]
    return decode(tl.load(pointers, live[:, None] & (column < view.width), 0), view.encoding)


@triton.jit
def store_rows(view: View, starts: tl.tensor, column: tl.tensor, tile: tl.tensor, live: tl.tensor) -> None:
    """Store the live rows of a tile. The caller numbers the columns, since in Gluon that takes a layout."""
    pointers = starts[:, None] + column.to(tl.int64)[None, :] * view.strides[3]
    stored = encode(tile, view.encoding, view.base.dtype.element_ty)
    tl.store(pointers, stored, live[:, None] & (column < view.width)[None, :])
