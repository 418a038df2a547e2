"""The gradients of `attention` and `ragged_attention`, from the backward kernels or, for CPU tensors, the reference."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import OutOfResources

from weft_attn._arguments.options import Options, features
from weft_attn._base import settings
from weft_attn._base.chip import Chip, chip_for
from weft_attn._base.shape import FLOATS, Shape, make_shape
from weft_attn._dispatch import attention, keys, problems
from weft_attn._heuristics.backward import configure
from weft_attn._heuristics.chooser import select_backward
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.portable import table_bytes
from weft_attn._heuristics.registry import BACKWARD, HOPPER_BACKWARD
from weft_attn._reference import attention as reference
from weft_attn.kernels.backward import Backward
from weft_attn.kernels.portable.backward import launch as portable
from weft_attn.kernels.runtime.launch import CompileError
from weft_attn.kernels.steps.statistics import Upstream
from weft_attn.kernels.tiles.batch import Layout
from weft_attn.kernels.tiles.views import Table, narrowest_tile, view
from weft_attn.telemetry import _recorder

_MAX_KEYS = 256
_hopper_launches: dict[keys.Key, Callable[[Backward], None]] = {}


class Results(NamedTuple):
    """The two results of a call, or their gradients."""

    out: Tensor
    lse: Tensor


def gradients(
    arguments: tuple[Tensor, ...], options: Options, results: Results, upstream: Results, of_bias: bool
) -> list[Tensor]:
    """Those of q, k and v, then of the sinks if there are any, then of the bias if asked for. All are contiguous."""
    q, k = arguments[:2]
    if any(tensor.dtype not in FLOATS for tensor in (q, k, results.out)):
        raise NotImplementedError("Weft has no backward pass through 8-bit tensors")
    if missing := sorted(features(options) - BACKWARD):
        raise NotImplementedError(f"Weft's backward pass takes no {', '.join(missing)}")
    if (chip := chip_for(q.device, q.dtype)) is None:
        return _from_reference(arguments, options, upstream, of_bias)
    return _from_kernels(arguments, options, results, upstream, of_bias, chip)


def _from_reference(arguments: tuple[Tensor, ...], options: Options, upstream: Results, of_bias: bool) -> list[Tensor]:
    attend: Any = reference.ragged_attention if arguments[3:] else reference.attention
    names = ["sinks"] * (options.sinks is not None) + ["bias"] * of_bias

    def forward(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        given = options._replace(**dict(zip(names, others, strict=True)))  # type: ignore[arg-type]
        real, lse = attend(q, k, v, *arguments[3:], given, torch.float32)
        return reference.stored(real, options.out_scale, upstream.out.dtype), lse

    with _recorder.time_reference(), torch.autocast("cpu", enabled=False):
        pull_back = torch.func.vjp(forward, *arguments[:3], *(getattr(options, name) for name in names))[1]
        return [gradient.contiguous() for gradient in pull_back(tuple(upstream))]


def _from_kernels(
    arguments: tuple[Tensor, ...], options: Options, results: Results, upstream: Results, of_bias: bool, chip: Chip
) -> list[Tensor]:
    q, k, v, *offsets = arguments
    shape = make_shape(q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1], q.dtype, None, None)
    row_offsets, key_offsets = map(problems.contiguous, offsets or (None, None))
    layout = Layout(row_offsets, key_offsets, *problems.lengths(options))
    requests = len(offsets[0]) - 1 if offsets else len(q)
    has_work = bool(requests and q.numel() and k.numel())
    whole = has_work and all(index is None for index in layout)  # else some rows belong to no program
    found = [(x.new_empty if whole else x.new_zeros)(x.shape) for x in (q, k, v)]
    deltas, bias, d_bias = upstream.lse.neg().contiguous(), options.bias if of_bias else None, None
    if has_work:
        rows = functools.partial(view, narrowest=narrowest_tile(shape.head_dim, shape.value_dim))
        norms = None if options.bias is None else _row_statistics(torch.empty_like(deltas))
        problem = problems.attention((q, k, v, *results), shape, chip, options)
        with torch.cuda.device(q.get_device()):
            d_out = rows(_packed(upstream.out.to(q.dtype)))
            huge = q.new_zeros(requests, dtype=torch.bool)
            given = Upstream(d_out, _row_statistics(deltas), _row_statistics(torch.empty_like(deltas)), norms, huge)
            call = Backward(problem, given, layout, requests, rows(found[0]), rows(found[1]), rows(found[2]))
            key = keys.backward((*arguments, *results), options._asdict())
            try:
                on_hopper = _launch_hopper(call, key, shape, chip, options)
            except (CompileError, OutOfResources) as error:  # its first kernel may have changed the deltas by now
                attention._failures[HOPPER_BACKWARD.module, shape] = str(error)
                return _from_kernels(arguments, options, results, upstream, of_bias, chip)
            if not on_hopper:
                d_bias = _launch_portable(call, shape, chip, bias)
            _recorder.drain(q.device)
    if options.sinks is not None:
        weights = (options.sinks - results.lse).exp().masked_fill(results.lse.isneginf(), 0)
        found.append(-(weights * deltas).sum_to_size(shape.heads).to(options.sinks.dtype))
    if bias is not None:
        found.append(bias.new_zeros(bias.shape) if d_bias is None else d_bias.to(bias.dtype).contiguous())
    return found


def _launch_hopper(call: Backward, key: keys.Key, shape: Shape, chip: Chip, options: Options) -> bool:
    """Whether the Hopper kernels take the call. Triton's dispatch would take the host as long as they take the GPU."""
    timer = _recorder.timer(call.d_q.base.device, "backward", "hopper")
    key = key and (key, timer is None)
    if (launch := _hopper_launches.get(key)) is None:
        constraints = Constraints(portable=settings.tier() == "portable", features=features(options))
        failure = attention._failures.get((HOPPER_BACKWARD.module, shape))
        queries = call.d_q.base.shape[:-2].numel() // call.requests
        takes, fallback = select_backward(shape, chip, constraints, queries, call.problem, failure)
        if fallback:
            attention.report_fallback("backward", fallback)
        if not takes:
            return False
        config = HOPPER_BACKWARD.configure(shape, chip, queries)
        launch = attention._load(HOPPER_BACKWARD.module)(call, config, chip.processors)
    launch(call._replace(timer=timer))
    if len(_hopper_launches) >= _MAX_KEYS:
        _hopper_launches.clear()
    if key is not None:
        _hopper_launches[key] = launch
    return True


def _launch_portable(call: Backward, shape: Shape, chip: Chip, bias: Tensor | None) -> Tensor | None:
    """Returns the gradient of `bias`."""
    by_queries, by_keys = configure(shape, chip, table_bytes(call.problem))
    call = call._replace(timer=_recorder.timer(call.d_q.base.device, "backward"))
    portable.queries(call, by_queries)
    portable.keys(call, by_keys)
    return None if bias is None else portable.bias(call, bias, by_queries)


def _packed(tensor: Tensor) -> Tensor:
    """Contiguous as TMA needs it: at an aligned address, and with proper strides on axes of size 1 too."""
    flat = tensor.contiguous().view(-1)
    return (flat.clone() if flat.data_ptr() % 16 else flat).view(tensor.shape)


def _row_statistics(tensor: Tensor) -> Table:
    return Table(tensor, (0, *tensor.stride())[-3:])
