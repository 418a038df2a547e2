"""The public calls as `torch.library` ops, for `torch.compile` and other tracers. Other calls skip them.

Each op runs its eager function, checks included. Their schemas are private.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from weft_attn._api import eager
from weft_attn._api.autograd import refuse_transforms
from weft_attn._api.flat import FIELDS, SCHEMA, flatten, join_scale, restore
from weft_attn._api.plan import PLANS
from weft_attn._arguments.options import FIXED_OPTIONS, Options, parse_options
from weft_attn._arguments.sparse import value_dim
from weft_attn._arguments.tensors import check_size
from weft_attn._base.shape import ELEMENTS
from weft_attn._base.values import check_dtype
from weft_attn._dispatch import backward
from weft_attn._reference import dropout

_OPTIONS = len(FIELDS)  # they follow q, k, v and the index tensors
_PAGING = "Tensor input_row_offsets, Tensor cached_lengths, Tensor page_table, "
_LISTS = "Tensor indices, Tensor? counts, Tensor? q_rotary, "


def attend(op: Any, arguments: tuple[Any, ...], options: Options) -> Any:
    """Call one of the attention ops as its public function was called."""
    q, given = arguments[0], options.out
    seed = dropout.seed_tensor(options.dropout_seed, q.device) if options.dropout_p else None
    dtype = options.out_dtype
    if given is not None:  # the op never sees it
        check_size("out", given, (*q.shape[:-1], value_dim(arguments[1], arguments[2], options.kv_dtype)))
        check_dtype("out", given.dtype, ELEMENTS if dtype is None else (dtype,))
        dtype = given.dtype
    out, lse = op(*arguments, *flatten(options._replace(dropout_seed=seed, out_dtype=dtype)))
    out = out if given is None else given.copy_(out)
    return (out, lse) if options.return_lse else out


def _named(values: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(FIELDS, values[-_OPTIONS:], strict=True))


def _paged(*arguments: Any) -> Any:
    return eager.paged_attention(arguments[:-1], None, arguments[-1])


def _planned(*arguments: Any) -> Any:
    *tensors, plan, keywords = arguments
    free = {name: value for name, value in keywords.items() if name not in FIXED_OPTIONS}
    return eager.paged_attention(tuple(tensors), PLANS[plan], free)


def _run(function: Callable[..., Any], *values: Any) -> tuple[Tensor, Tensor]:
    out, lse = function(*values[:-_OPTIONS], restore(values[-_OPTIONS:]) | {"return_lse": True})
    return out, lse.contiguous()


def _attention_op(name: str, function: Callable[..., Any], layout: str = "", v_kind: str = "Tensor") -> Any:
    def run(*values: Any) -> tuple[Tensor, Tensor]:
        return _run(function, *values)

    def fake(q: Tensor, k: Tensor, v: Tensor | None, *values: Any) -> tuple[Tensor, Tensor]:
        named = _named(values)
        out = q.new_empty((*q.shape[:-1], value_dim(k, v, named["kv_dtype"])), dtype=named["out_dtype"] or q.dtype)
        return out, q.new_empty(q.shape[:-1], dtype=torch.float32)

    schema = f"(Tensor q, Tensor k, {v_kind} v, {layout}{SCHEMA}) -> (Tensor, Tensor)"
    op = torch.library.custom_op(f"weft::_{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


attention = _attention_op("attention", eager.attention)
ragged_attention = _attention_op("ragged_attention", eager.ragged_attention, "Tensor offsets, Tensor key_offsets, ")
paged_attention = _attention_op("paged_attention", _paged, _PAGING)
planned_attention = _attention_op("planned_attention", _planned, f"{_PAGING}SymInt plan, ")
planned_attention.register_effect(EffectType.ORDERED)
sparse_attention = _attention_op("sparse_attention", eager.sparse_attention, _LISTS, "Tensor?")


def _gradients(
    arguments: list[Tensor], results: list[Tensor], upstream: list[Tensor], of_bias: bool, *values: Any
) -> list[Tensor]:
    pairs = backward.Results(*results), backward.Results(*upstream)
    return backward.gradients(tuple(arguments), parse_options(restore(values), with_lengths=True), *pairs, of_bias)


attention_backward = torch.library.custom_op(
    "weft::_attention_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor[] arguments, Tensor[] results, Tensor[] upstream, bool of_bias, {SCHEMA}) -> Tensor[]",
)


@attention_backward.register_fake
def _(arguments: list[Tensor], results: object, upstream: object, of_bias: bool, *values: Any) -> list[Tensor]:
    inputs = *arguments[:3], _named(values)["sinks"], _named(values)["bias"] if of_bias else None
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor is not None]


def _needs_dispatcher(values: tuple[Any, ...]) -> bool:
    """Whether a tracer or a mode has to see an op, or a tensor is more than its memory."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack():
        return True
    tensors = [x for x in values if isinstance(x, Tensor)]
    is_plain = (type(x) in (Tensor, torch.nn.Parameter) and not (x.is_neg() or x._is_zerotensor()) for x in tensors)
    return torch.overrides.has_torch_function(tensors) or not all(is_plain)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.scalars = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*output, *(value if isinstance(value, Tensor) else None for value in inputs))


def _pull_back(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    refuse_transforms(*upstream)
    out, lse, *tensors = ctx.saved_tensors
    values = tuple(scalar if tensor is None else tensor for tensor, scalar in zip(tensors, ctx.scalars, strict=True))
    wanted, arguments = _named(ctx.needs_input_grad), list(values[:-_OPTIONS])
    for name, is_wanted in wanted.items():
        if is_wanted and name not in ("sinks", "bias"):
            raise NotImplementedError(f"Weft computes no gradient of {name}: detach it")
    gradients = attention_backward if torch.is_grad_enabled() or _needs_dispatcher(upstream) else _gradients
    found = gradients(arguments, [out, lse], list(upstream), wanted["bias"], *values[-_OPTIONS:])
    of_options = {"sinks": found[3] if wanted["sinks"] else None, "bias": found[-1] if wanted["bias"] else None}
    return *found[:3], *(None for _ in arguments[3:]), *map(of_options.get, FIELDS)


attention.register_autograd(_pull_back, setup_context=_save)
ragged_attention.register_autograd(_pull_back, setup_context=_save)


def with_gradients(op: Any, function: Callable[..., Any]) -> Callable[[tuple[Any, ...], Options], Any]:
    """`attend` for an eager call. It skips the op if it can, whose wrappers take the host milliseconds."""

    class WeftAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Any) -> tuple[Tensor, Tensor]:
            _save(ctx, values, results := _run(function, *values))
            return results

        backward = staticmethod(_pull_back)

    def differentiable(*values: Any) -> tuple[Tensor, Tensor]:
        return op(*values) if _needs_dispatcher(values) else WeftAttention.apply(*values)

    return functools.partial(attend, differentiable)


@torch.library.custom_op("weft::_write_cache", mutates_args=("k_cache", "v_cache", "k_scale", "v_scale"))
def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    k_scale: Tensor | None, k_number: float | None, v_scale: Tensor | None, v_number: float | None,
    kv_dtype: str | None,
) -> None:  # fmt: skip
    scales = join_scale(k_scale, k_number), join_scale(v_scale, v_number)
    eager.write_cache(k, v, k_cache, v_cache, slots, *scales, kv_dtype)


@torch.library.custom_op("weft::_combine", mutates_args=())
def combine(
    outputs: Tensor, lses: Tensor, sinks: Tensor | None, offsets: Tensor | None, like: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`like` lends the result its shape and dtype."""
    out, lse = eager.combine(outputs, lses, sinks, offsets, None if like is None else like.new_empty(like.shape))
    return out, lse.contiguous()


@combine.register_fake
def _(
    outputs: Tensor, lses: Tensor, sinks: object, offsets: Tensor | None, like: Tensor | None
) -> tuple[Tensor, Tensor]:
    if like is None:
        like = outputs[0]
        if offsets is not None:
            like = like.new_empty((torch.library.get_ctx().new_dynamic_size(), *like.shape[2:]))
    return like.new_empty(like.shape), like.new_empty(like.shape[:-1], dtype=torch.float32)
