"""The arguments of `sparse_attention`: their checks, and the one form in which all that follows takes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weft_attn._arguments.checks import PACKED, check_options
from weft_attn._arguments.options import Options, parse_options
from weft_attn._arguments.tensors import check_exact, check_size, check_tensor
from weft_attn._base.limits import MAX_LENGTH, MAX_LIST, MAX_PAGES, MAX_VALUE_DIM
from weft_attn._base.shape import FLOATS, INDICES, Shape, kv_dtypes_for, make_shape, parse_format
from weft_attn._base.values import check_limit
from weft_attn.kernels.tiles.formats import DS_MLA_BYTES, DS_MLA_LATENT, DS_MLA_ROTARY, NAMED_FORMATS

Query = Tensor | tuple[Tensor, Tensor]

_ROWS = "rows", "kv_heads", "dim"


class SparseTensors(NamedTuple):
    q: Tensor
    k_cache: Tensor  # `fp8_ds_mla` comes as float8_e4m3fn, whose width tells it apart
    v_cache: Tensor
    indices: Tensor
    counts: Tensor | None
    q_rotary: Tensor | None


def split_query(q: Query) -> tuple[Tensor, Tensor | None]:
    if not isinstance(q, tuple | list):
        return q, None
    if len(q) != 2:
        raise TypeError(f"q must be a tensor, or a pair of tensors (absorbed part, rotary part); got {len(q)} parts")
    return q[0], None if isinstance(q[1], Tensor) and q[1].shape[-1:] == (0,) else q[1]


def value_dim(k_cache: Tensor, v_cache: Tensor | None, kv_dtype: str | None = None) -> int:
    if v_cache is None:
        return min(k_cache.shape[-1], MAX_VALUE_DIM)
    row = v_cache.shape[-1]
    return row if kv_dtype is None else NAMED_FORMATS[parse_format("kv_dtype", kv_dtype)][1].dim(row)


def _check_ds_mla(cache: Tensor, v_cache: Tensor | None, dim: int, options: Options) -> None:
    what, latent = "a uint8 k_cache is fp8_ds_mla, which", DS_MLA_LATENT.value
    if cache.shape[1:] != (1, DS_MLA_BYTES.value):
        raise ValueError(f"{what} has shape [rows, 1, {DS_MLA_BYTES.value}]; got {list(cache.shape)}")
    if dim not in (latent, latent + DS_MLA_ROTARY.value):
        raise ValueError(f"{what} needs q of {latent} or {latent + DS_MLA_ROTARY.value} columns; got {dim}")
    if v_cache is not None or options.k_scale is not None or options.v_scale is not None:
        raise ValueError(f"{what} holds its own values and scales, so v_cache, k_scale and v_scale must be None")
    if cache.stride(2) != 1 or cache.stride(0) % 4 or cache.storage_offset() % 4:
        raise ValueError(f"{what} holds float32 scales, so its rows must be contiguous and aligned to 4 bytes")


def check_sparse(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None, indices: Tensor, counts: Tensor | None, q_rotary: Tensor | None,
    given: Mapping[str, Any],
) -> tuple[SparseTensors, Shape, Options]:  # fmt: skip
    check_tensor("q", q, FLOATS, None, PACKED)
    (tokens, heads, dim), device, options = q.shape, q.device, parse_options(given)
    if q_rotary is not None:
        check_tensor("q's rotary part", q_rotary, (q.dtype,), device, PACKED)
        check_size("q's rotary part", q_rotary, (tokens, heads, q_rotary.shape[2]))
        dim += q_rotary.shape[2]
    check_tensor("k_cache", k_cache, (*kv_dtypes_for(q.dtype), torch.uint8), device, _ROWS)
    if k_cache.dtype == torch.uint8:
        _check_ds_mla(k_cache, v_cache, dim, options)
        k_cache = k_cache.view(torch.float8_e4m3fn)
    elif k_cache.shape[2] != dim:
        raise ValueError(f"q and k_cache must have the same head size; got {dim} and {k_cache.shape[2]}")
    if v_cache is None:
        v_cache = k_cache[..., : value_dim(k_cache, None)]
    check_tensor("v_cache", v_cache, (k_cache.dtype,), device, _ROWS)
    check_size("v_cache", v_cache, (*k_cache.shape[:2], v_cache.shape[2]))

    check_tensor("indices", indices, INDICES, device, ("tokens", "width"))
    check_size("indices", indices, (tokens, indices.shape[1]))
    if counts is not None:
        check_exact("counts", counts, INDICES, device, (tokens,))
    check_limit("the number of tokens in q, times num_splits,", tokens * (options.num_splits or 1), MAX_LENGTH)
    check_limit("the number of rows in k_cache", k_cache.shape[0], MAX_PAGES)
    check_limit("the width of indices", indices.shape[1], MAX_LIST)

    shape = make_shape(heads, k_cache.shape[1], dim, v_cache.shape[2], q.dtype, k_cache.dtype, 1)
    check_options(options, q, k_cache, shape, tokens)
    options = options._replace(scale=options.scale_for(dim))
    return SparseTensors(q, k_cache, v_cache, indices, counts, q_rotary), shape, options
