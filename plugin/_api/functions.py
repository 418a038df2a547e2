"""The public functions: check the arguments, then run the kernels or, for CPU tensors, the reference."""

import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.compiler import is_compiling

from weft_attn._api import ops
from weft_attn._api.autograd import mark_written, refuse_backward, refuse_transforms
from weft_attn._api.flat import split_scale
from weft_attn._api.plan import Plan, check_agreement
from weft_attn._arguments import checks, contents, memory
from weft_attn._arguments.autocast import autocast
from weft_attn._arguments.options import FIXED_OPTIONS, Keywords, Options, Scale, lists_options, parse_options
from weft_attn._arguments.tensors import check_size
from weft_attn._base.chip import Chip, chip_for
from weft_attn._base.shape import EIGHT_BIT, Shape
from weft_attn._base.values import parse_scale
from weft_attn._dispatch import dense, problems
from weft_attn._dispatch.planned import SubBatches
from weft_attn._dispatch.replay import Replays
from weft_attn._reference import attention as _reference
from weft_attn._reference import verify
from weft_attn.kernels.planner.schedule import Capacity
from weft_attn.kernels.problem import Problem
from weft_attn.telemetry import _recorder

_Attended = Tensor | Any  # the output, or with `return_lse` the pair (output, log-sum-exp)

_dense_calls, _ragged_calls, _cache_writes = Replays(), Replays(), Replays()


@lists_options
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    **options: Unpack[Keywords],
) -> _Attended:
    """Attention over a dense batch.

    q is [batch, queries, heads, dim], k is [batch, keys, kv_heads, dim] and v is [batch, keys, kv_heads, value_dim],
    with any strides. Returns [batch, queries, heads, value_dim], and with `return_lse` its log-sum-exp too.
    `query_lengths` and `key_lengths` give the true lengths of requests that are padded at their end.
    """
    q, k, v = autocast(q, k, v)
    if is_compiling():
        given = Options(query_lengths=query_lengths, key_lengths=key_lengths, **options)
        return ops.attend(ops.attention, (q, k, v), given)
    return _dense_calls.call(_attention, (q, k, v, query_lengths, key_lengths, options), options)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None, options: Keywords
) -> _Attended:
    lengths = Options(query_lengths=query_lengths, key_lengths=key_lengths)
    shape, parsed = checks.check_qkv(q, k, v, checks.DENSE), parse_options(options, lengths)
    checks.check_options(parsed, q, k, shape, q.shape[0])
    refuse_transforms(q, k, v, *parsed)
    if _needs_gradients(q, k, v, parsed):
        return ops.attend(ops.attention, (q, k, v), parsed)
    if contents.should_check(q):
        contents.check_options(parsed, q.shape[1], k.shape[1])
    return _attend(
        (q, k, v),
        shape,
        parsed,
        _reference.attention,
        lambda problem, chip: dense.dense(problem, shape, chip, parsed),
    )


@lists_options
def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    input_row_offsets: Tensor,
    key_row_offsets: Tensor | None = None,
    *,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    **options: Unpack[Keywords],
) -> _Attended:
    """Attention over requests packed end to end, as [tokens, heads, dim].

    Request b owns the rows of q from `input_row_offsets[b]` up to `input_row_offsets[b + 1]`, and those of k and v
    that `key_row_offsets` gives likewise; by default the same ones. `query_lengths` and `key_lengths` give the true
    lengths of requests that do not fill their rows.
    """
    q, k, v = autocast(q, k, v)
    if is_compiling():
        checks.check_same_rows(q, k, key_row_offsets)
        given = Options(query_lengths=query_lengths, key_lengths=key_lengths, **options)
        key_offsets = input_row_offsets if key_row_offsets is None else key_row_offsets
        return ops.attend(ops.ragged_attention, (q, k, v, input_row_offsets, key_offsets), given)
    arguments = q, k, v, input_row_offsets, key_row_offsets, query_lengths, key_lengths, options
    return _ragged_calls.call(_ragged_attention, arguments, options)


def _ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_row_offsets: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    options: Keywords,
) -> _Attended:
    lengths = Options(query_lengths=query_lengths, key_lengths=key_lengths)
    key_offsets = offsets if key_row_offsets is None else key_row_offsets
    shape, parsed = checks.check_qkv(q, k, v, checks.PACKED), parse_options(options, lengths)
    requests = checks.check_offsets("input_row_offsets", offsets, q.device)
    checks.check_same_rows(q, k, key_row_offsets)
    checks.check_offsets("key_row_offsets", key_offsets, q.device)
    check_size("key_row_offsets", key_offsets, (requests + 1,))
    checks.check_options(parsed, q, k, shape, requests)
    refuse_transforms(q, k, v, *parsed)
    if _needs_gradients(q, k, v, parsed):
        return ops.attend(ops.ragged_attention, (q, k, v, offsets, key_offsets), parsed)
    if contents.should_check(q):
        contents.check_offsets("input_row_offsets", offsets, len(q))
        contents.check_offsets("key_row_offsets", key_offsets, len(k))
        contents.check_query_lengths(offsets, parsed.max_query_length)
        contents.check_options(parsed, offsets.diff(), key_offsets.diff())

    def launch(problem: Problem, chip: Chip) -> None:
        sub_batches = SubBatches(shape, chip, q, Capacity(requests, q.shape[0], k.shape[0]), parsed)
        sub_batches.plan(offsets, key_offsets)
        sub_batches.run(problem, None, parsed)

    return _attend((q, k, v, offsets, key_offsets), shape, parsed, _reference.ragged_attention, launch)


@lists_options
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    input_row_offsets: Tensor,
    key_lengths: Tensor,
    page_table: Tensor,
    plan: Plan | None = None,
    **options: Unpack[Keywords],
) -> _Attended:
    """Attention over a paged cache, for any mix of prefill, chunked prefill, decode and speculative requests.

    q is [tokens, heads, dim], divided by `input_row_offsets`. The caches are [pages, page_size, kv_heads, dim] with
    any strides. Request b has `key_lengths[b]` keys, its new tokens included, in the pages `page_table[b]`.
    Update a `plan` with these offsets, lengths and pages first; without one, the call makes its own.
    """
    layout = input_row_offsets, key_lengths, page_table
    tensors = autocast(q, cache=k_cache)[0], k_cache, v_cache, *layout
    if is_compiling():
        return _trace_paged(tensors, plan, options)
    if isinstance(plan, Plan):
        plan._prepare(layout)
        return plan._calls.call(functools.partial(_paged_attention, plan), (*tensors, options), options)
    return _paged_attention(plan, *tensors, options)


def _trace_paged(tensors: tuple[Tensor, ...], plan: Plan | None, keywords: Keywords) -> _Attended:
    if plan is None:
        return ops.attend(ops.paged_attention, tensors, Options(**keywords))
    options = Options(**plan._keywords | keywords)
    check_agreement(options, Options(**plan._keywords))
    if not plan._handle:
        return ops.attend(ops.paged_attention, tensors, options)
    return ops.attend(ops.planned_attention, (*tensors, plan._handle), options)


def _paged_attention(
    plan: Plan | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    offsets: Tensor,
    key_lengths: Tensor,
    page_table: Tensor,
    options: Keywords,
) -> _Attended:
    layout = offsets, key_lengths, page_table
    shape, parsed = _check_paged(q, k_cache, v_cache, *layout, plan, options)

    def launch(problem: Problem, chip: Chip) -> None:
        (plan or _make_plan(q, k_cache, v_cache, *layout, parsed))._run(problem, page_table, parsed)

    return _attend((q, k_cache, v_cache, *layout), shape, parsed, _reference.paged_attention, launch)


@lists_options
def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    input_row_offsets: Tensor,
    key_lengths: Tensor,
    page_table: Tensor,
    **options: Unpack[Keywords],
) -> Plan:
    """Build a `Plan` with room for this `paged_attention` batch, and update it with the batch."""
    layout = input_row_offsets, key_lengths, page_table
    tensors = autocast(q, cache=k_cache)[0], k_cache, v_cache, *layout
    return _make_plan(*tensors, Options(**options) if is_compiling() else _check_paged(*tensors, None, options)[1])


def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale = None, v_scale: Scale = None
) -> None:
    """Store [tokens, kv_heads, dim] keys and values. A token's slot is `page * page_size + place`; -1 skips it.

    Values are divided by their scale: a number, or a tensor of shape [] or [kv_heads]. For an 8-bit cache, a scale of
    shape [pages, page_size, kv_heads] is filled instead, so that each token and head uses the full range.
    """
    k, v = autocast(k, v, cache=k_cache)
    if is_compiling():
        return ops.write_cache(k, v, k_cache, v_cache, slots, *split_scale(k_scale), *split_scale(v_scale))
    _cache_writes.call(_write_cache, (k, v, k_cache, v_cache, slots, k_scale, v_scale))


def _write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale, v_scale: Scale
) -> None:
    k_scale, v_scale = parse_scale("k_scale", k_scale), parse_scale("v_scale", v_scale)
    checks.check_cache_write(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    refuse_transforms(k, v, k_cache, v_cache, k_scale, v_scale)
    if contents.should_check(slots):
        contents.check_slots(slots, k_cache)
        contents.check_scale("k_scale", k_scale)
        contents.check_scale("v_scale", v_scale)
    if (chip := chip_for(k.device, k.dtype)) is None:
        with _recorder.time_reference():
            v = v.clone()  # it may lie in K's cache
            _reference.write_cache(k, k_cache, slots, k_scale)
            _reference.write_cache(v, v_cache, slots, v_scale)
    elif k.shape[0]:
        written = memory.check_cache_write(k, v, k_cache, v_cache, k_scale, v_scale)
        dense.write_cache(problems.copy(k, k_cache, k_scale), problems.copy(v, v_cache, v_scale), slots, chip)
        mark_written(*written)
        refuse_backward(written, (k, v, k_cache, v_cache, k_scale, v_scale))


def combine(
    outputs: Tensor,
    lses: Tensor,
    sinks: Tensor | None = None,
    input_row_offsets: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge results that were computed over disjoint keys, into (output, log-sum-exp).

    `outputs` is [parts, batch, tokens, heads, dim], where batch and tokens may be absent, and `lses` holds their
    natural-log log-sum-exps, without the sinks. A part whose LSE is -inf is empty, whatever its output holds.
    With `input_row_offsets`, each request's real tokens are packed into [rows, heads, dim]. The row count is `out`'s;
    without `out` it is the last offset, which costs a wait for the GPU.
    """
    offsets = input_row_offsets
    if is_compiling():
        merged, lse = ops.combine(outputs, lses, sinks, offsets, out)
        return merged if out is None else out.copy_(merged), lse
    shape = checks.check_parts(outputs, lses, sinks, offsets, out)
    refuse_transforms(outputs, lses, sinks, out)
    if offsets is not None and contents.should_check(offsets):
        contents.check_offsets("input_row_offsets", offsets, shape[0])
        contents.check_query_lengths(offsets, outputs.shape[2], "the token axis of outputs")
    out = outputs.new_empty(shape) if out is None else out
    if chip_for(out.device, outputs.dtype, out.dtype) is None:
        with _recorder.time_reference():
            if offsets is not None:
                outputs = _reference.pack_rows(outputs, offsets, len(out), 0.0)
                lses = _reference.pack_rows(lses, offsets, len(out), -math.inf)
            merged, lse = _reference.combine(outputs, lses, sinks, torch.float32)
            return out.copy_(merged), lse
    lse = out.new_empty(shape[:-1], dtype=torch.float32)
    if out.numel():
        memory.check_combine(outputs, lses, sinks, out)
        dense.combine(outputs, lses, sinks, offsets, out, lse)
        mark_written(out)
    refuse_backward((out, lse), (outputs, lses, sinks, out))
    return out, lse


def _needs_gradients(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """From the kernels, that is: the reference is plain PyTorch."""
    return (
        torch.is_grad_enabled()
        and any(isinstance(value, Tensor) and value.requires_grad for value in (q, k, v, *options))
        and chip_for(q.device) is not None
    )


def _check_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    offsets: Tensor,
    key_lengths: Tensor,
    page_table: Tensor,
    plan: Plan | None,
    keywords: Keywords,
) -> tuple[Shape, Options]:
    if not isinstance(plan, Plan | None):
        raise TypeError(f"plan must be a Plan or None; got {type(plan).__name__}")
    shape = checks.check_qkv(q, k_cache, v_cache, checks.PAGED)
    requests = checks.check_paging(offsets, key_lengths, page_table, k_cache.shape[1], q.device)
    options = parse_options(keywords) if plan is None else plan._admit(q, page_table, shape, requests, keywords)
    checks.check_options(options, q, k_cache, shape, requests)
    refuse_transforms(q, k_cache, v_cache, *options)
    if contents.should_check(offsets):
        contents.check_offsets("input_row_offsets", offsets, len(q))
        contents.check_key_lengths(key_lengths, page_table, k_cache.shape[1])
        contents.check_pages(offsets, key_lengths, page_table, k_cache, options)
        contents.check_query_lengths(offsets, options.max_query_length)
        contents.check_options(options, offsets.diff(), key_lengths)
    return shape, options


def _make_plan(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_lengths: Tensor, page_table: Tensor, options: Options
) -> Plan:
    plan = Plan(
        heads=q.shape[1],
        kv_heads=k.shape[2],
        head_dim=q.shape[2],
        value_dim=v.shape[3],
        page_size=k.shape[1],
        dtype=q.dtype,
        kv_dtype=k.dtype,
        device=q.device,
        max_requests=len(key_lengths),
        max_tokens=len(q),
        max_pages=page_table.shape[1],
        **{name: getattr(options, name) for name in FIXED_OPTIONS},
    )
    plan.update(offsets, key_lengths, page_table)
    return plan


def _attend(
    arguments: tuple[Tensor, ...],
    shape: Shape,
    options: Options,
    reference: Callable[..., tuple[Tensor, Tensor]],
    launch: Callable[[Problem, Chip], None],
) -> _Attended:
    """Run checked arguments through the kernels or the reference, whichever serves their device."""
    q, k, v = arguments[:3]
    out = options.out
    if out is None:
        if options.out_dtype is None and q.dtype in EIGHT_BIT:
            raise TypeError(f"q has dtype {q.dtype}, so out or out_dtype must say which dtype the output has")
        out = q.new_empty((*q.shape[:-1], shape.value_dim), dtype=options.out_dtype or q.dtype)
    lse = None
    if (chip := chip_for(q.device, q.dtype, k.dtype, out.dtype, options.partial_dtype)) is None:
        with _recorder.time_reference(), torch.autocast("cpu", enabled=False):
            real, lse = reference(*arguments, options, torch.float32)
            out.copy_(_reference.stored(real, options.out_scale, out.dtype))
    else:
        if options.return_lse:
            lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        if out.numel():
            memory.check_attention(q, k, v, options)
            launch(problems.attention(q, k, v, out, lse, shape, chip, options), chip)
            if options.out is not None:
                mark_written(out)
        if verify.enabled():
            verify.check(arguments, options, reference, out)
        refuse_backward((out, lse), (q, k, v, *options))
    return (out, lse) if options.return_lse else out
