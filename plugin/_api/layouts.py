"""Packed layouts: masks in bits, interleaved INT8, and caches of bytes."""

import torch
from torch import Tensor

from weft_attn._arguments.tensors import check_tensor
from weft_attn._base.shape import ELEMENTS, make_shape, parse_format
from weft_attn._base.values import parse_int

_LANES = 32


def make_cache(
    pages: int, page_size: int, kv_heads: int, head_dim: int, value_dim: int | None = None, *, kv_dtype: str,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Zeroed caches for K and V in a named format, each uint8 [pages, page_size, kv_heads, bytes].

    Only whole pages of a head have a meaning of their own: within one, all codes come before all scales.
    """
    if torch.compiler.is_dynamo_compiling():  # it cannot read the formats, which are Triton's constants
        eager = torch.compiler.disable(make_cache)
        return eager(pages, page_size, kv_heads, head_dim, value_dim, kv_dtype=kv_dtype, device=device)
    shape = make_shape(
        kv_heads, kv_heads, head_dim, value_dim, torch.half, parse_format("kv_dtype", kv_dtype), page_size
    )
    k_row, v_row = shape.row_bytes
    blocks = torch.zeros(
        parse_int("pages", pages, 0), kv_heads, page_size * (k_row + v_row), dtype=torch.uint8, device=device
    )
    k, v = blocks.split([page_size * k_row, page_size * v_row], 2)
    return k.unflatten(2, (page_size, k_row)).transpose(1, 2), v.unflatten(2, (page_size, v_row)).transpose(1, 2)


def pack_mask(mask: Tensor) -> Tensor:
    """Pack a boolean mask's last axis for `packed_mask`: key j becomes bit `j % 32` of int32 word `j // 32`.

    An axis of one key fills its word, and so stands for up to 32 keys. Expand it first for more.
    """
    check_tensor("mask", mask, (torch.bool,), None)
    mask = torch.atleast_1d(mask)
    if mask.shape[-1] == 1:
        return -mask.int()
    bits = torch.nn.functional.pad(mask, (0, -mask.shape[-1] % _LANES))
    words = bits.unflatten(-1, (bits.shape[-1] // _LANES, _LANES)).int()
    return (words << torch.arange(_LANES, dtype=torch.int32, device=mask.device)).sum(-1, dtype=torch.int32)


def from_interleaved(tensor: Tensor) -> Tensor:
    """Copy [..., heads, dim / 32, tokens, 32], TensorRT's interleaved INT8 layout, into [..., tokens, heads, dim]."""
    check_tensor("tensor", tensor, ELEMENTS, None)
    if tensor.ndim < 4 or tensor.shape[-1] != _LANES:
        raise ValueError(f"tensor must have shape [..., heads, dim / 32, tokens, 32]; got {list(tensor.shape)}")
    return tensor.movedim(-2, -4).contiguous().flatten(-2)


def to_interleaved(tensor: Tensor) -> Tensor:
    """The inverse of `from_interleaved`."""
    check_tensor("tensor", tensor, ELEMENTS, None)
    if tensor.ndim < 3 or tensor.shape[-1] % _LANES:
        raise ValueError(f"tensor must have shape [..., tokens, heads, a multiple of 32]; got {list(tensor.shape)}")
    return tensor.unflatten(-1, (tensor.shape[-1] // _LANES, _LANES)).movedim(-4, -2).contiguous()
