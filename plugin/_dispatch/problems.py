"""Translates checked arguments into the tuples that kernels take."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from weft_attn._arguments.options import Options, Scale
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._reference import dropout
from weft_attn.kernels.problem import Operands, Problem
from weft_attn.kernels.steps.cache import Cache
from weft_attn.kernels.steps.cost import Rates
from weft_attn.kernels.steps.dropout import Dropout
from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.steps.masks import Masking
from weft_attn.kernels.steps.scores import OPTIONS, Scoring, make_scoring
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import Lengths
from weft_attn.kernels.tiles.views import Table, constant, narrowest_tile, table, view


def _on_host(scale: Scale) -> float:
    return scale if isinstance(scale, float) else 1.0


def on_device(scale: Scale) -> Table | None:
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


def _has_byte_pairs(v: Tensor) -> bool:
    *strides, last = v.stride()
    return last == 1 and all(x % 2 == 0 for x in (*strides, v.shape[-1], v.data_ptr()))


def holds_tensors(value: object) -> bool:
    return any(map(holds_tensors, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)


def _by_row(bounds: Tensor, out: Tensor) -> Table:
    """Unlike `table`, this keeps the stride of a single row, so that a batch of one compiles no kernel of its own."""
    shape, strides, rows = (1, 1, *bounds.shape), (0, 0, *bounds.stride()), (0, *out.shape)
    return Table(bounds, (strides[-2] * (shape[-2] == rows[-4]), strides[-1] * (shape[-1] == rows[-3]), 0))


def _cache_scales(options: Options, out: Tensor, shape: Shape) -> tuple[Table | None, Table | None]:
    return on_device(options.k_scale), on_device(options.v_scale)


def _epilogue(options: Options, out: Tensor, shape: Shape) -> tuple[Tensor | None, float | None, Table | None, None]:
    """The fields of `Result` after its views."""
    gain = _on_host(options.v_scale) / _on_host(options.out_scale) / (1 - options.dropout_p)
    return contiguous(options.sinks), None if gain == 1 else gain, on_device(options.out_scale), None


def _scoring(options: Options, out: Tensor, shape: Shape) -> Scoring:
    scale = options.scale_for(shape.head_dim) * _on_host(options.q_scale) * _on_host(options.k_scale)
    claimed = {name: getattr(options, name) for name in OPTIONS}
    return make_scoring(scale, on_device(options.q_scale), options.bias is not None, **claimed)


def _masking(options: Options, out: Tensor, shape: Shape) -> Masking:
    spans = options.key_spans
    starts, ends = (None, None) if spans is None else (_by_row(spans[0], out), _by_row(spans[1], out))
    tables = table(options.mask, 4), table(options.packed_mask, 4), table(options.bias, 4)
    return Masking(band(options), starts, ends, *tables, constant(any(tables)))


def _dropout(options: Options, out: Tensor, shape: Shape) -> Dropout | None:
    """Its seed is a tensor by now."""
    return Dropout(options.dropout_seed, dropout.threshold(options.dropout_p)) if options.dropout_p else None


_PARTS: tuple[Callable[..., Any], ...] = _cache_scales, _epilogue, _scoring, _masking, _dropout


def attention(
    operands: Operands, shape: Shape, chip: Chip, options: Options, q_rotary: Tensor | None = None
) -> Problem:
    q, k, v, out, lse = operands
    (k_scale, v_scale), epilogue, scoring, masking, dropping = (make(options, out, shape) for make in _PARTS)
    narrowest = narrowest_tile(shape.head_dim, shape.value_dim)
    q_view, k_view, v_view = (
        view(x, narrowest, chip.converts_fp8, stored)
        for x, stored in zip((q, k, v), (None, *shape.formats), strict=True)
    )
    is_shared = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and shape.bits > 4
    latent = is_shared and shape.value_dim == shape.key_columns[0]
    paired = not latent and shape.bits == 8 and shape.value_columns >= 32 and _has_byte_pairs(v)
    page_size = shape.page_size and constant(shape.page_size)
    cache = Cache(k_view, v_view, k_scale, v_scale, page_size, constant(latent), constant(paired))
    result = Result(view(out, narrowest), None if lse is None else view(lse[..., None]), *epilogue)

    token_bytes = shape.heads * (shape.head_dim * q.itemsize + shape.value_dim * out.itemsize)
    key_bytes = shape.kv_heads * k.itemsize * (k.shape[-1] + (0 if latent else v.shape[-1]))
    pair_flops = 2 * shape.heads * (shape.head_dim + shape.value_dim)
    rates = Rates(*(float(rate * (len(q) if q.ndim == 4 else 1)) for rate in (token_bytes, key_bytes, pair_flops)))
    return Problem(
        q_view, cache, result, scoring, masking, rates, dropping, None if q_rotary is None else view(q_rotary)
    )


def binder(problem: Problem, shape: Shape) -> Callable[..., tuple[Any, ...]]:
    """Gives a problem the tensors of another call with its key, in the form that Triton's launcher reads fastest.

    Its `axes` puts the strides of K and V, where they vary, in the order of a view's.
    """
    q, (k, v, k_scale, v_scale, *cache), (out, lse, *epilogue), scoring, masking, rates, dropping, *_ = problem
    q_view, k_view, v_view, out_view, lse_view = (tuple(each or ())[1:] for each in (q, k, v, out, lse))
    k_constants, v_constants, constants = k_view[1:], v_view[1:], tuple(cache)
    parts = [(k_scale, v_scale), tuple(epilogue), scoring, masking, dropping]
    makers = [(index, make) for index, make in enumerate(_PARTS) if holds_tensors(parts[index])]
    fixed: list[Any] = [None if holds_tensors(part) else _unnamed(part) for part in parts]

    def bind(operands: Operands, options: Options, axes: Callable[[Any], Any] | None) -> tuple[Any, ...]:
        (q, k, v, out, lse), parts = operands, fixed
        if makers:
            parts = fixed.copy()
            for index, make in makers:
                parts[index] = make(options, out, shape)
        scales, epilogue, scoring, masking, dropping = parts
        if axes:
            cache = (k.data_ptr(), axes(k.stride())) + k_constants, (v.data_ptr(), axes(v.stride())) + v_constants
        else:
            cache = (k.data_ptr(),) + k_view, (v.data_ptr(),) + v_view
        result = (out.data_ptr(),) + out_view, None if lse is None else (lse.data_ptr(),) + lse_view
        queries = (q.data_ptr(),) + q_view
        return queries, cache + scales + constants, result + epilogue, scoring, masking, rates, dropping, None, None

    return bind


def _unnamed(value: Any) -> Any:
    return tuple(map(_unnamed, value)) if isinstance(value, tuple) else value
