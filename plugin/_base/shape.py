"""The part of a call that stays the same from batch to batch."""

import functools
from typing import NamedTuple

import torch

from weft_attn._base.limits import MAX_HEAD_DIM, MAX_HEADS, MAX_LENGTH, MAX_VALUE_DIM
from weft_attn._base.values import check_dtype, parse_int
from weft_attn.kernels.tiles.formats import FORMATS, CacheFormat
from weft_attn.kernels.tiles.views import column_tiles, narrowest_tile, padded_width

ELEMENTS = tuple(FORMATS)
FLOATS = tuple(dtype for dtype in ELEMENTS if FORMATS[dtype].largest is None)
QUANTISED = tuple(dtype for dtype in ELEMENTS if dtype not in FLOATS)
INDICES = (torch.int32, torch.int64)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    page_size: int | None  # None unless the keys are paged

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def format(self) -> CacheFormat:
        return FORMATS[self.kv_dtype]

    @property
    def is_latent(self) -> bool:
        """One wide KV head, whose keys are its values and a rotary part, as in MLA."""
        return self.kv_heads == 1 and 256 <= self.value_dim < self.head_dim

    def key_bytes(self, latent: bool = False) -> int:
        """What the cache holds for one key of one head. A latent's values are part of its keys."""
        return self.format.row_bytes(self.head_dim) + (0 if latent else self.format.row_bytes(self.value_dim))

    @property
    def key_columns(self) -> tuple[int, int]:
        """The widths of the one or two tiles that hold a row of q or k."""
        return column_tiles(self.head_dim, padded_width(self.head_dim, narrowest_tile(self.head_dim, self.value_dim)))

    @property
    def value_columns(self) -> int:
        return padded_width(self.value_dim, narrowest_tile(self.head_dim, self.value_dim))

    @property
    def product_dtype(self) -> torch.dtype:
        return product_dtype(self.dtype, self.kv_dtype)


def product_dtype(dtype: torch.dtype, kv_dtype: torch.dtype) -> torch.dtype:
    """What q, k and v are multiplied in."""
    return next(choice for choice in (dtype, kv_dtype, torch.float16) if choice in FLOATS)


def kv_dtypes_for(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return ELEMENTS if dtype in QUANTISED else (dtype, *QUANTISED)


@functools.lru_cache(maxsize=256, typed=True)
def make_shape(
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int | None,
    dtype: torch.dtype,
    kv_dtype: torch.dtype | None,
    page_size: int | None,
) -> Shape:
    """Check the parts of a shape. V's head size defaults to K's, and the dtype of both to q's."""
    check_dtype("q", dtype, ELEMENTS)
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
    return shape
