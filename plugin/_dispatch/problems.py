"""Translates checked arguments into the tuples that kernels take."""

import functools
import math

import torch
from torch import Tensor

from weft_attn._arguments.options import Options, Scale
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._reference import dropout as _dropout
from weft_attn.kernels.portable.write_cache import Copy
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import Cache
from weft_attn.kernels.steps.cost import Rates
from weft_attn.kernels.steps.dropout import Dropout
from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.steps.masks import Masking
from weft_attn.kernels.steps.scores import OPTIONS, make_scoring
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Lengths
from weft_attn.kernels.tiles.views import Table, constant, narrowest_tile, table, view


def _on_host(scale: Scale) -> float:
    return scale if isinstance(scale, float) else 1.0


def _on_device(scale: Scale) -> Table | None:
    """By head, or by (outer, token, head)."""
    return table(scale, 3 if scale.ndim > 1 else 1) if isinstance(scale, Tensor) else None


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def band(options: Options) -> Band:
    left, right = options.reach
    leading = options.leading_keys if options.leading_keys and left is not None else None
    return Band(left, right, leading, constant(options.causal == "top_left"))


def lengths(options: Options) -> Lengths:
    return Lengths(contiguous(options.query_lengths), contiguous(options.key_lengths))


def result(out: Tensor, lse: Tensor | None, options: Options, narrowest: int = 16) -> Result:
    gain = _on_host(options.v_scale) / _on_host(options.out_scale) / (1 - options.dropout_p)
    lses = None if lse is None else view(lse[..., None])
    scales = None if gain == 1 else gain, _on_device(options.out_scale)
    return Result(view(out, narrowest), lses, contiguous(options.sinks), *scales)


def _has_byte_pairs(v: Tensor) -> bool:
    *strides, last = v.stride()
    return v.itemsize == 1 and last == 1 and all(x % 2 == 0 for x in (*strides, v.shape[-1], v.data_ptr()))


def _cache(k: Tensor, v: Tensor, shape: Shape, narrowest: int, chip: Chip, options: Options) -> Cache:
    latent = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and shape.value_dim == shape.key_columns[0]
    views = view(k, narrowest, chip.converts_fp8), view(v, narrowest, chip.converts_fp8)
    scales = _on_device(options.k_scale), _on_device(options.v_scale)
    paired = not latent and shape.value_columns >= 32 and _has_byte_pairs(v)
    return Cache(*views, *scales, shape.page_size and constant(shape.page_size), constant(latent), constant(paired))


def _by_row(bounds: Tensor, q: Tensor) -> Table:
    """Unlike `table`, this keeps the stride of a single row, so that a batch of one compiles no kernel of its own."""
    axes = zip(reversed(bounds.shape), reversed(bounds.stride()), reversed(q.shape[:-2]), strict=False)
    token, request, *_ = *(stride if size == rows else 0 for size, stride, rows in axes), 0, 0
    return Table(bounds, (request, token, 0))


def _masking(options: Options, q: Tensor) -> Masking:
    starts, ends = (None, None) if options.key_spans is None else (_by_row(x, q) for x in options.key_spans)
    tables = table(options.mask, 4), table(options.packed_mask, 4), table(options.bias, 4)
    return Masking(band(options), starts, ends, *tables, constant(any(tables)))


@functools.lru_cache(maxsize=256)
def _rates(shape: Shape, out_dtype: torch.dtype, latent: bool, copies: int) -> Rates:
    token_bytes = shape.heads * (shape.head_dim * shape.dtype.itemsize + shape.value_dim * out_dtype.itemsize)
    key_bytes = shape.kv_heads * (shape.head_dim + (0 if latent else shape.value_dim)) * shape.kv_dtype.itemsize
    pair_flops = 2 * shape.heads * (shape.head_dim + shape.value_dim)
    return Rates(*(float(copies * rate) for rate in (token_bytes, key_bytes, pair_flops)))


def attention(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, shape: Shape, chip: Chip, options: Options
) -> Problem:
    scale = math.prod((options.scale_for(shape.head_dim), _on_host(options.q_scale), _on_host(options.k_scale)))
    dropout = None
    if options.dropout_p:
        dropout = Dropout(_dropout.seed_tensor(options.dropout_seed, q.device), _dropout.threshold(options.dropout_p))
    narrowest = narrowest_tile(shape.head_dim, shape.value_dim)
    cache, claimed = _cache(k, v, shape, narrowest, chip, options), {x: getattr(options, x) for x in OPTIONS}
    return Problem(
        view(q, narrowest, chip.converts_fp8),
        cache,
        result(out, lse, options, narrowest),
        make_scoring(scale, _on_device(options.q_scale), options.bias is not None, **claimed),
        _masking(options, q),
        _rates(shape, out.dtype, cache.latent.value, q.shape[0] if q.ndim == 4 else 1),
        dropout,
    )


def copy(rows: Tensor, cache: Tensor, scale: Scale) -> Copy:
    return Copy(view(rows), view(cache), scale if isinstance(scale, float) else None, _on_device(scale))
