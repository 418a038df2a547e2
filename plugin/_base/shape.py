"""The part of a call that stays the same from batch to batch."""

import functools
from typing import NamedTuple

import torch

from weft_attn._base.limits import MAX_HEAD_DIM, MAX_HEADS, MAX_LENGTH, MAX_VALUE_DIM
from weft_attn._base.values import check_dtype, parse_int
from weft_attn.kernels.tiles.formats import (
    FORMATS,
    LLOYD_MAX,
    NAMED_FORMATS,
    NVFP4,
    NVFP4_BLOCK,
    CacheFormat,
    cache_formats,
)
from weft_attn.kernels.tiles.views import column_tiles, narrowest_tile, padded_width

ELEMENTS = tuple(FORMATS)
FLOATS = tuple(dtype for dtype in ELEMENTS if FORMATS[dtype].largest is None)
QUANTISED = tuple(dtype for dtype in ELEMENTS if dtype not in FLOATS)
INDICES = (torch.int32, torch.int64)
KVDtype = torch.dtype | str  # or the name of a format
_NAMED_MULTIPLE = 16


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    kv_dtype: KVDtype
    page_size: int | None  # None unless the keys are paged

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def formats(self) -> tuple[CacheFormat, CacheFormat]:
        """Of K and of V."""
        return cache_formats(self.kv_dtype)

    @property
    def bits(self) -> int:
        """Of an element of V. K's are no fewer."""
        return self.formats[1].bits

    @property
    def row_bytes(self) -> tuple[int, int]:
        return row_bytes(self.kv_dtype, self.head_dim, self.value_dim)

    @property
    def is_latent(self) -> bool:
        """One wide KV head, whose keys are its values and a rotary part, as in MLA."""
        return self.kv_heads == 1 and 256 <= self.value_dim < self.head_dim

    def key_bytes(self, latent: bool = False) -> int:
        """What the cache holds for one key of one head. A latent's values are part of its keys."""
        return self.row_bytes[0] if latent else sum(self.row_bytes)

    @property
    def key_columns(self) -> tuple[int, int]:
        """The widths of the one or two tiles that hold a row of q or k."""
        padded = padded_width(self.head_dim, narrowest_tile(self.head_dim, self.value_dim))
        return (padded, 0) if self.formats[0].bits == 4 else column_tiles(self.head_dim, padded)

    @property
    def value_columns(self) -> int:
        return padded_width(self.value_dim, narrowest_tile(self.head_dim, self.value_dim))

    @property
    def product_dtype(self) -> torch.dtype:
        return product_dtype(self.dtype, self.kv_dtype)


def row_bytes(kv_dtype: KVDtype, head_dim: int, value_dim: int) -> tuple[int, int]:
    """Of one head's key, and of its value."""
    k, v = cache_formats(kv_dtype)
    return k.row_bytes(head_dim), v.row_bytes(value_dim)


def product_dtype(dtype: torch.dtype, kv_dtype: KVDtype) -> torch.dtype:
    """What q, k and v are multiplied in, or else a finer dtype of its size is."""
    return next(each for each in (dtype, kv_dtype, torch.float16) if isinstance(each, torch.dtype) and each in FLOATS)


def kv_dtypes_for(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return ELEMENTS if dtype in QUANTISED else (dtype, *QUANTISED)


def parse_format(name: str, value: object) -> str:
    if not isinstance(value, str) or value.strip().lower() not in NAMED_FORMATS:
        raise ValueError(f"{name} must name one of {', '.join(NAMED_FORMATS)}; got {value!r}")
    return value.strip().lower()


def _check_named(shape: Shape) -> None:
    what, dims = f"a cache of {shape.kv_dtype}", (shape.head_dim, shape.value_dim)
    check_dtype(f"q, and the keys and values written to {what},", shape.dtype, FLOATS)
    if shape.page_size is None or shape.page_size % _NAMED_MULTIPLE:
        raise ValueError(f"{what} needs pages of a multiple of {_NAMED_MULTIPLE} tokens; got {shape.page_size}")
    multiple = 4 * NVFP4_BLOCK.value if shape.formats[0].encoding == NVFP4 else _NAMED_MULTIPLE
    if any(dim % multiple or dim > MAX_VALUE_DIM for dim in dims):
        raise ValueError(f"{what} needs head sizes that are multiples of {multiple}, up to {MAX_VALUE_DIM}; got {dims}")
    if shape.formats[0].encoding == LLOYD_MAX and shape.head_dim.bit_count() != 1:
        raise ValueError(f"{what} needs keys whose head size is a power of two; got {shape.head_dim}")


@functools.lru_cache(maxsize=256, typed=True)
def make_shape(
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int | None,
    dtype: torch.dtype,
    kv_dtype: KVDtype | None,
    page_size: int | None,
) -> Shape:
    """Check the parts of a shape. V's head size defaults to K's, and the dtype of both to q's."""
    check_dtype("q", dtype, ELEMENTS)
    if isinstance(kv_dtype, str):
        kv_dtype = parse_format("kv_dtype", kv_dtype)
    else:
        check_dtype("k and v", kv_dtype or dtype, kv_dtypes_for(dtype))
    shape = Shape(
        parse_int("the number of heads", heads, 1, MAX_HEADS),
        parse_int("the number of KV heads", kv_heads, 1),
        parse_int("the head size of q and k", head_dim, 1, MAX_HEAD_DIM),
        parse_int("the head size of v", head_dim if value_dim is None else value_dim, 1, MAX_VALUE_DIM),
        dtype,
        kv_dtype or dtype,
        None if page_size is None else parse_int("the page size", page_size, 1, MAX_LENGTH),
    )
    if heads % kv_heads:
        raise ValueError(f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v")
    if isinstance(kv_dtype, str):
        _check_named(shape)
    return shape
