"""Checks of shapes, dtypes and devices. They read no tensor's contents, and run before anything is launched."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from weft_attn._arguments.options import Options, Scale
from weft_attn._base.limits import MAX_LENGTH, MAX_PAGES, MAX_VALUE_DIM
from weft_attn._base.shape import EIGHT_BIT, ELEMENTS, FLOATS, INDICES, Shape, kv_dtypes_for, make_shape
from weft_attn._base.values import check_dtype, check_limit

DENSE = ("batch", "tokens", "heads", "dim")
PACKED = ("tokens", "heads", "dim")
PAGED = ("pages", "page_size", "heads", "dim")


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    device: torch.device | None,
    axes: tuple[str, ...] | None = None,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    check_dtype(name, tensor.dtype, dtypes)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device} with the other tensors")
    if axes is not None and tensor.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {list(tensor.shape)}")


def check_size(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}; got {list(tensor.shape)}")


def check_writable(name: str, tensor: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride <= reach and size > 1 and tensor.numel():
            raise ValueError(
                f"{name} is an expanded view, or another whose elements share memory: it cannot be written"
            )
        reach += stride * (size - 1)


def check_kv(
    k: Tensor, v: Tensor, dtypes: Collection[torch.dtype], device: torch.device, axes: tuple[str, ...]
) -> None:
    k_name, v_name = ("k_cache", "v_cache") if axes is PAGED else ("k", "v")
    check_tensor(k_name, k, dtypes, device, axes)
    check_tensor(v_name, v, (k.dtype,), device, axes)
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"{k_name} {list(k.shape)} and {v_name} {list(v.shape)} may differ in the last axis alone")
    check_limit("the number of pages", k.shape[0], MAX_PAGES if axes is PAGED else math.inf)


def check_qkv(q: Tensor, k: Tensor, v: Tensor, kv_axes: tuple[str, ...]) -> Shape:
    check_tensor("q", q, ELEMENTS, None, DENSE if kv_axes is DENSE else PACKED)
    check_kv(k, v, kv_dtypes_for(q.dtype), q.device, kv_axes)
    (tokens, heads, head_dim), (keys, kv_heads, key_dim) = q.shape[-3:], k.shape[-3:]
    if key_dim != head_dim:
        raise ValueError(f"q and k must have the same head size; got {head_dim} and {key_dim}")
    if kv_axes is DENSE and k.shape[0] != q.shape[0]:
        raise ValueError(f"q and k must have the same batch size; got {q.shape[0]} and {k.shape[0]}")
    check_limit("the number of tokens in q", tokens, MAX_LENGTH)
    check_limit("the number of tokens in k", keys, MAX_LENGTH)
    return make_shape(heads, kv_heads, head_dim, v.shape[-1], q.dtype, k.dtype, keys if kv_axes is PAGED else None)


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
    check_tensor("key_lengths", key_lengths, INDICES, device)
    check_size("key_lengths", key_lengths, (requests,))
    check_tensor("page_table", page_table, INDICES, device, ("requests", "pages"))
    if page_table.shape[0] < requests:
        raise ValueError(f"page_table has {page_table.shape[0]} rows for {requests} requests")
    check_limit("the number of tokens that a row of page_table spans", page_table.shape[1] * page_size, MAX_LENGTH)
    return requests


def check_sinks(sinks: Tensor | None, heads: int, device: torch.device) -> None:
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, device)
        check_size("sinks", sinks, (heads,))


def check_out(
    out: Tensor | None, shape: tuple[int, ...], dtypes: Collection[torch.dtype], device: torch.device
) -> None:
    if out is not None:
        check_tensor("out", out, dtypes, device)
        check_size("out", out, shape)
        check_writable("out", out)


def _check_broadcast(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], device: torch.device, **axes: int | None
) -> None:
    """An axis whose size is None depends on index contents, and may have any size here."""
    check_tensor(name, tensor, dtypes, device)
    pairs = zip(reversed(tensor.shape), reversed(axes.values()), strict=False)
    if tensor.ndim > len(axes) or any(want is not None and size not in (1, want) for size, want in pairs):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} must broadcast to [{wanted}]; got {list(tensor.shape)}")


def _check_scale(
    name: str, scale: Scale, heads: int, device: torch.device, by_token: tuple[int, ...] | None = None
) -> None:
    if isinstance(scale, Tensor):
        check_tensor(name, scale, FLOATS, device)
        if scale.shape not in ((), (1,), (heads,), by_token):
            shapes = f"[] or [{heads}]" + (f" or {list(by_token)}" if by_token else "")
            raise ValueError(f"{name} must be a number, or a tensor of shape {shapes}; got {list(scale.shape)}")


def _check_output(options: Options, q: Tensor, shape: Shape) -> None:
    check_out(options.out, (*q.shape[:-1], shape.value_dim), ELEMENTS, q.device)
    if options.out_dtype is not None:
        check_dtype("out_dtype", options.out_dtype, ELEMENTS)
        if options.out is not None:
            check_dtype("out, as out_dtype is given,", options.out.dtype, (options.out_dtype,))


def _check_masks(options: Options, device: torch.device, **axes: int | None) -> None:
    """`axes` holds the sizes of batch, heads, queries and keys."""
    for name, table, dtypes in ("bias", options.bias, FLOATS), ("mask", options.mask, (torch.bool,)):
        if table is not None:
            _check_broadcast(name, table, dtypes, device, **axes)
    keys = axes.pop("keys")
    if options.packed_mask is not None:
        _check_broadcast("packed_mask", options.packed_mask, (torch.int32,), device, **axes, words=None)
        words = options.packed_mask.shape[-1] if options.packed_mask.ndim else None
        if words is None or (keys is not None and words != -(-keys // 32)):
            raise ValueError(f"packed_mask must end in an axis of one word for each 32 keys; got {words} for {keys}")


def _check_spans(spans: tuple[Tensor, Tensor], q: Tensor) -> None:
    if not isinstance(spans, tuple | list) or len(spans) != 2:
        raise TypeError("key_spans must be a pair of tensors (starts, ends)")
    rows = dict(zip(DENSE[-q.ndim : -2], q.shape, strict=False))
    for bounds in spans:
        _check_broadcast("key_spans", bounds, INDICES, q.device, **rows)


def check_options(options: Options, q: Tensor, k: Tensor, shape: Shape, batch: int) -> None:
    """Check the options that hold tensors or speak of them."""
    device, heads = q.device, shape.heads
    queries, keys = (q.shape[1], k.shape[1]) if q.ndim == len(DENSE) else (None, None)
    _check_output(options, q, shape)
    _check_masks(options, device, batch=batch, heads=heads, queries=queries, keys=keys)
    if options.key_spans is not None:
        _check_spans(options.key_spans, q)
    if isinstance(options.dropout_seed, Tensor):
        check_tensor("dropout_seed", options.dropout_seed, (torch.int64,), device, ())
    check_sinks(options.sinks, heads, device)
    if options.alibi_slopes is not None:
        _check_broadcast("alibi_slopes", options.alibi_slopes, FLOATS, device, batch=batch, heads=heads)
    for name, scale in ("q_scale", options.q_scale), ("out_scale", options.out_scale):
        _check_scale(name, scale, heads, device)
    for name, scale in ("k_scale", options.k_scale), ("v_scale", options.v_scale):
        _check_scale(name, scale, shape.kv_heads, device, k.shape[:-1])
    for name, lengths in ("query_lengths", options.query_lengths), ("key_lengths", options.key_lengths):
        if lengths is not None:
            check_tensor(name, lengths, INDICES, device)
            check_size(name, lengths, (batch,))
    if queries is not None and options.max_query_length is not None and queries > options.max_query_length:
        raise ValueError(f"q has {queries} tokens a request, but max_query_length is {options.max_query_length}")


def check_cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale, v_scale: Scale
) -> None:
    check_tensor("k", k, ELEMENTS, None)
    check_kv(k, v, ELEMENTS, k.device, PACKED)
    check_kv(k_cache, v_cache, (k.dtype,) if k.dtype in EIGHT_BIT else kv_dtypes_for(k.dtype), k.device, PAGED)
    tokens, heads, head_dim = k.shape
    make_shape(heads, heads, head_dim, v.shape[2], k.dtype, None, k_cache.shape[1])
    for name, rows, cache, scale in ("k", k, k_cache, k_scale), ("v", v, v_cache, v_scale):
        check_size(f"{name}_cache", cache, cache.shape[:2] + rows.shape[1:])
        check_writable(f"{name}_cache", cache)
        _check_scale(f"{name}_scale", scale, heads, k.device, cache.shape[:-1] if cache.dtype in EIGHT_BIT else None)
        if isinstance(scale, Tensor) and scale.ndim > 1:
            check_dtype(f"{name}_scale, which this call fills,", scale.dtype, (torch.float32,))
            check_writable(f"{name}_scale", scale)
    check_tensor("slots", slots, INDICES, k.device)
    check_size("slots", slots, (tokens,))


def check_parts(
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
    check_limit("the head size of outputs", shape[-1], MAX_VALUE_DIM)
    check_tensor("lses", lses, FLOATS, device)
    check_size("lses", lses, outputs.shape[:-1])
    check_sinks(sinks, shape[-2], device)
    if offsets is not None:
        check_offsets("input_row_offsets", offsets, device)
        check_size("input_row_offsets", offsets, (shape[0] + 1,))
        rows = out.shape[0] if isinstance(out, Tensor) and out.ndim else max(0, int(offsets[-1]))
        shape = (rows, *shape[2:])
    check_out(out, shape, FLOATS, device)
    return shape
