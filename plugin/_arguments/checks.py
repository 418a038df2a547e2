"""Checks of shapes, dtypes and devices. They read no tensor's contents, and run before anything is launched."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from weft_attn._arguments.options import CHECKS, Options, Scale
from weft_attn._arguments.tensors import Extents, check_exact, check_scale, check_size, check_tensor, check_writable
from weft_attn._base.limits import MAX_LENGTH, MAX_PAGES, MAX_VALUE_DIM
from weft_attn._base.shape import ELEMENTS, FLOATS, INDICES, QUANTISED, Shape, kv_dtypes_for, make_shape
from weft_attn._base.values import check_dtype, check_limit, parse_int
from weft_attn.kernels.tiles.formats import NAMED_FORMATS, CacheFormat

DENSE = ("batch", "tokens", "heads", "dim")
PACKED = ("tokens", "heads", "dim")
PAGED = ("pages", "page_size", "heads", "dim")


def check_kv(
    k: Tensor, v: Tensor, dtypes: Collection[torch.dtype], device: torch.device, axes: tuple[str, ...]
) -> None:
    k_name, v_name = ("k_cache", "v_cache") if axes is PAGED else ("k", "v")
    check_tensor(k_name, k, dtypes, device, axes)
    check_tensor(v_name, v, (k.dtype,), device, axes)
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"{k_name} {list(k.shape)} and {v_name} {list(v.shape)} may differ in the last axis alone")
    check_limit("the number of pages", k.shape[0], MAX_PAGES if axes is PAGED else math.inf)


def _check_named_cache(name: str, cache: Tensor, stored: CacheFormat, kv_dtype: str) -> int:
    """Returns its head size."""
    row, (page_stride, token_stride, head_stride, step) = cache.shape[3], cache.stride()
    if stored.row_bytes(dim := stored.dim(row)) != row:
        raise ValueError(f"{name} has rows of {row} bytes, which no head size has in {kv_dtype}")
    is_aligned = (page_stride | head_stride | cache.storage_offset()) % 16 == 0
    if cache.numel() and not (is_aligned and (token_stride, step) == (row, 1)):
        raise ValueError(
            f"{name} holds {kv_dtype}, so each head's part of a page must be contiguous and start at a multiple of 16 "
            f"bytes, as from make_cache; got strides {list(cache.stride())} from byte {cache.storage_offset()}"
        )
    return dim


def check_stored(
    k: Tensor, v: Tensor, dtypes: Collection[torch.dtype], device: torch.device, axes: tuple[str, ...], name: str | None
) -> tuple[int, int]:
    """K and V in one of the dtypes, or else in the format of that name. Returns their head sizes."""
    if name is None and axes is PAGED and isinstance(k, Tensor) and k.dtype == torch.uint8:
        raise TypeError(f"k_cache holds bytes, so kv_dtype must name its format: one of {', '.join(NAMED_FORMATS)}")
    check_kv(k, v, dtypes if name is None else (torch.uint8,), device, axes)
    if name is None:
        return k.shape[-1], v.shape[-1]
    k_format, v_format = NAMED_FORMATS[name]
    return _check_named_cache("k_cache", k, k_format, name), _check_named_cache("v_cache", v, v_format, name)


def check_qkv(q: Tensor, k: Tensor, v: Tensor, kv_axes: tuple[str, ...], kv_dtype: str | None = None) -> Shape:
    check_tensor("q", q, ELEMENTS, None, DENSE if kv_axes is DENSE else PACKED)
    key_dim, value_dim = check_stored(k, v, kv_dtypes_for(q.dtype), q.device, kv_axes, kv_dtype)
    (tokens, heads, head_dim), (keys, kv_heads, _) = q.shape[-3:], k.shape[-3:]
    if key_dim != head_dim:
        read_as = f", if k_cache holds {kv_dtype}" if kv_dtype else ""
        raise ValueError(f"q and k must have the same head size; got {head_dim} and {key_dim}{read_as}")
    if kv_axes is DENSE and k.shape[0] != q.shape[0]:
        raise ValueError(f"q and k must have the same batch size; got {q.shape[0]} and {k.shape[0]}")
    check_limit("the number of tokens in q", tokens, MAX_LENGTH)
    check_limit("the number of tokens in k", keys, MAX_LENGTH)
    page_size = keys if kv_axes is PAGED else None
    return make_shape(heads, kv_heads, head_dim, value_dim, q.dtype, kv_dtype or k.dtype, page_size)


def check_offsets(name: str, offsets: Tensor, device: torch.device) -> int:
    """Returns the number of requests."""
    check_tensor(name, offsets, INDICES, device, ("requests + 1",))
    if not offsets.shape[0]:
        raise ValueError(f"{name} needs one entry more than there are requests; it is empty")
    return offsets.shape[0] - 1


def check_same_rows(q: Tensor, k: Tensor, key_row_offsets: Tensor | None) -> None:
    if key_row_offsets is None and k.shape[0] != q.shape[0]:
        raise ValueError(f"q has {q.shape[0]} rows and k has {k.shape[0]}, so key_row_offsets is needed")


def check_paging(offsets: Tensor, key_lengths: Tensor, page_table: Tensor, page_size: int, device: torch.device) -> int:
    """Returns the number of requests."""
    requests = check_offsets("input_row_offsets", offsets, device)
    check_exact("key_lengths", key_lengths, INDICES, device, (requests,))
    check_tensor("page_table", page_table, INDICES, device, ("requests", "pages"))
    if page_table.shape[0] < requests:
        raise ValueError(f"page_table has {page_table.shape[0]} rows for {requests} requests")
    check_limit("the number of tokens that a row of page_table spans", page_table.shape[1] * page_size, MAX_LENGTH)
    return requests


def check_options(options: Options, q: Tensor, k: Tensor, shape: Shape, batch: int) -> None:
    """Check the options that hold tensors or speak of them."""
    queries, keys = (q.shape[1], k.shape[1]) if q.ndim == len(DENSE) else (None, None)
    slots = None if options.kv_dtype else k.shape[:-1]
    call = Extents(q.device, batch, shape.heads, shape.kv_heads, queries, keys, (*q.shape[:-1], shape.value_dim), slots)
    for name, check in CHECKS.items():
        if (value := getattr(options, name)) is not None:
            check(name, value, call)
    if options.out is not None and options.out_dtype is not None:
        check_dtype("out, as out_dtype is given,", options.out.dtype, (options.out_dtype,))
    if queries is not None and options.max_query_length is not None and queries > options.max_query_length:
        raise ValueError(f"q has {queries} tokens a request, but max_query_length is {options.max_query_length}")


def check_cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale, v_scale: Scale,
    kv_dtype: str | None,
) -> None:  # fmt: skip
    check_tensor("k", k, ELEMENTS, None)
    check_kv(k, v, ELEMENTS, k.device, PACKED)
    dtypes = (k.dtype,) if k.dtype in QUANTISED else kv_dtypes_for(k.dtype)
    held = check_stored(k_cache, v_cache, dtypes, k.device, PAGED, kv_dtype)
    tokens, heads, head_dim = k.shape
    make_shape(heads, heads, head_dim, v.shape[2], k.dtype, kv_dtype or k_cache.dtype, k_cache.shape[1])
    if kv_dtype and held != (dims := (head_dim, v.shape[2])):
        raise ValueError(f"k and v have head sizes {dims}, but the caches have {held}, if they hold {kv_dtype}")
    for name, rows, cache, scale in ("k", k, k_cache, k_scale), ("v", v, v_cache, v_scale):
        check_size(f"{name}_cache", cache, (*cache.shape[:2], heads, (cache if kv_dtype else rows).shape[-1]))
        check_writable(f"{name}_cache", cache)
        check_scale(f"{name}_scale", scale, k.device, heads, cache.shape[:-1] if cache.dtype in QUANTISED else None)
        if isinstance(scale, Tensor) and scale.ndim > 1:
            check_dtype(f"{name}_scale, which this call fills,", scale.dtype, (torch.float32,))
            check_writable(f"{name}_scale", scale)
    check_exact("slots", slots, INDICES, k.device, (tokens,))


def check_splits(
    outputs: Tensor, lses: Tensor, sinks: Tensor | None, offsets: Tensor | None, out: Tensor | None
) -> tuple[int, ...]:
    """Returns the shape of the combined output."""
    check_tensor("outputs", outputs, FLOATS, None)
    device, shape = outputs.device, tuple(outputs.shape[1:])
    if outputs.ndim != 5 and (offsets is not None or outputs.ndim not in (3, 4)):
        wanted = "[parts, batch, tokens, heads, dim]" + (", where batch and tokens may be absent" * (offsets is None))
        raise ValueError(f"outputs must have shape {wanted}; got {list(outputs.shape)}")
    if not len(outputs):
        raise ValueError("outputs must hold at least one part")
    parse_int("the head size of outputs", shape[-1], 1, MAX_VALUE_DIM)
    check_exact("lses", lses, FLOATS, device, outputs.shape[:-1])
    if sinks is not None:
        check_exact("sinks", sinks, FLOATS, device, (shape[-2],))
    if offsets is not None:
        check_offsets("input_row_offsets", offsets, device)
        check_size("input_row_offsets", offsets, (shape[0] + 1,))
        rows = out.shape[0] if isinstance(out, Tensor) and out.ndim else max(0, int(offsets[-1]))
        shape = (rows, *shape[2:])
    if out is not None:
        check_exact("out", out, FLOATS, device, shape)
        check_writable("out", out)
    return shape
