"""Calls outside compiled code. Each finds its prepared call, or is checked and runs the kernels or the reference."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from weft_attn._api.autograd import needs_gradients, refuse_backward, refuse_transforms
from weft_attn._api.plan import Plan
from weft_attn._arguments import checks, contents, memory
from weft_attn._arguments.options import FIXED_OPTIONS, Options, Scale, parse_options
from weft_attn._arguments.sparse import SparseTensors, check_sparse, value_dim
from weft_attn._arguments.tensors import check_size
from weft_attn._base.chip import Chip, chip_for
from weft_attn._base.shape import Shape, parse_format
from weft_attn._base.values import parse_scale
from weft_attn._dispatch import keys, problems
from weft_attn._dispatch.attention import AttentionCall
from weft_attn._dispatch.cache_write import CacheWrite
from weft_attn._dispatch.combine import Combine
from weft_attn._dispatch.dense import DenseCall
from weft_attn._dispatch.planned import Launches, PlannedCall, capacity_of
from weft_attn._dispatch.prepared import PreparedCalls
from weft_attn._dispatch.sparse import SparseCall
from weft_attn._reference import attention as reference
from weft_attn._reference import dropout, sparse, verify
from weft_attn.kernels.planner.schedule import Capacity
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import in_dry_run
from weft_attn.kernels.tiles.formats import cache_formats
from weft_attn.telemetry import _recorder

dense_calls, packed_calls, calls_by_request, sparse_calls, cache_writes = (PreparedCalls() for _ in range(5))


def attention(q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Any], with_gradients: Any = None) -> Any:
    """`with_gradients` takes the tensors and options of a call that needs them from the kernels."""
    if call := dense_calls.get(key := keys.dense(q, k, v, given)):
        return call(q, k, v, given)
    shape, options = checks.check_qkv(q, k, v, checks.DENSE), parse_options(given, with_lengths=True)
    checks.check_options(options, q, k, shape, q.shape[0])
    if needs_gradients(q, k, v, *options):
        return with_gradients((q, k, v), options)
    if contents.should_check(q):
        contents.check_options(options, q.shape[1], k.shape[1])
    return _attend(dense_calls, key, DenseCall, reference.attention, (q, k, v), shape, options)


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor | None, given: Mapping[str, Any],
    with_gradients: Any = None, plan: Any = None,
) -> Any:  # fmt: skip
    """`plan` is a `RaggedPlan` that holds this batch."""
    layout = offsets, offsets if key_offsets is None else key_offsets
    calls = packed_calls if plan is None else plan._calls
    if call := calls.get(key := keys.ragged(q, k, v, offsets, key_offsets, given)):
        if plan is not None:
            cast(PlannedCall, call).buffers = plan._buffers  # its batches share their prepared calls
        return call(q, k, v, given, *layout)
    shape, options = checks.check_qkv(q, k, v, checks.PACKED), parse_options(given, with_lengths=True)
    requests = checks.check_offsets("input_row_offsets", offsets, q.device)
    checks.check_same_rows(q, k, key_offsets)
    checks.check_offsets("key_row_offsets", layout[1], q.device)
    check_size("key_row_offsets", layout[1], (requests + 1,))
    checks.check_options(options, q, k, shape, requests)
    if needs_gradients(q, k, v, *options):
        return with_gradients((q, k, v, *layout), options)
    if contents.should_check(q):
        contents.check_offsets("input_row_offsets", offsets, len(q))
        contents.check_offsets("key_row_offsets", layout[1], len(k))
        contents.check_query_lengths(offsets, options.max_query_length)
        contents.check_options(options, offsets.diff(), layout[1].diff())
    prepare = functools.partial(_prepare_planned, plan, tensors := (q, k, v, *layout))
    return _attend(calls, key, prepare, reference.ragged_attention, tensors, shape, options)


def paged_attention(tensors: tuple[Tensor, ...], plan: Plan | None, given: Mapping[str, Any]) -> Any:
    q, k_cache, v_cache, *layout = tensors
    if isinstance(plan, Plan):
        plan._follow(tensors[3:])
        calls, key = plan._calls, keys.paged(tensors, plan._capacity, given)
    else:
        calls, key = packed_calls, keys.unplanned(tensors, given) if plan is None else None
    if call := calls.get(key):
        return call(q, k_cache, v_cache, given, *layout)
    shape, options = check_paged(tensors, plan, given)
    prepare = functools.partial(_prepare_planned, plan, tensors)
    return _attend(calls, key, prepare, reference.paged_attention, tensors, shape, options)


def sparse_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None, indices: Tensor, counts: Tensor | None, q_rotary: Tensor | None,
    given: Mapping[str, Any],
) -> Any:  # fmt: skip
    layout = indices, counts, q_rotary
    if call := sparse_calls.get(key := keys.sparse(q, k_cache, v_cache, *layout, given)):
        return call(q, k_cache, k_cache if v_cache is None else v_cache, given, *layout)
    tensors, shape, options = check_sparse(q, k_cache, v_cache, *layout, given)
    refuse_transforms(*tensors, *options)
    if contents.should_check(indices):
        contents.check_lists(indices, counts)
        contents.check_options(options, 0, 0)
    return _attend(sparse_calls, key, SparseCall, sparse.sparse_attention, tensors, shape, options)


def _prepare_planned(
    plan: Any, tensors: tuple[Tensor, ...], problem: Problem, shape: Shape, chip: Chip, options: Options
) -> PlannedCall:
    if plan is not None:
        if shape != plan._launches.shape:
            raise ValueError(f"the plan is for {plan._launches.shape}, but the call has {shape}")
        return PlannedCall(plan._launches, plan._buffers, problem, options)
    requests, tokens, room = capacity_of(tensors[0], tensors[1], tensors[3], tensors[5] if shape.page_size else None)
    capacity = Capacity(*map(keys.size_class, (requests, tokens, room)))
    return PlannedCall(Launches(shape, chip, options, capacity, unplanned=True), None, problem, options)


def check_paged(arguments: tuple[Tensor, ...], plan: Plan | None, keywords: Mapping[str, Any]) -> tuple[Shape, Options]:
    if not isinstance(plan, Plan | None):
        raise TypeError(f"plan must be a Plan or None; got {type(plan).__name__}")
    q, k_cache, v_cache, offsets, key_lengths, page_table = arguments
    options = parse_options(keywords) if plan is None else plan._call_options(keywords)
    shape = checks.check_qkv(q, k_cache, v_cache, checks.PAGED, options.kv_dtype)
    requests = checks.check_paging(offsets, key_lengths, page_table, k_cache.shape[1], q.device)
    if plan is not None:
        plan._admit(q, page_table, shape, requests)
    checks.check_options(options, q, k_cache, shape, requests)
    refuse_transforms(q, k_cache, v_cache, *options)
    if contents.should_check(offsets):
        contents.check_offsets("input_row_offsets", offsets, len(q))
        contents.check_key_lengths(key_lengths, page_table, k_cache.shape[1])
        contents.check_pages(offsets, key_lengths, page_table, k_cache, options)
        contents.check_query_lengths(offsets, options.max_query_length)
        contents.check_options(options, offsets.diff(), key_lengths)
    return shape, options


def make_plan(arguments: tuple[Tensor, ...], options: Options) -> Plan:
    q, k, v, offsets, key_lengths, page_table = arguments
    fixed = {name: getattr(options, name) for name in FIXED_OPTIONS}
    fixed["kv_dtype"] = options.kv_dtype or k.dtype
    plan = Plan(
        heads=q.shape[1], kv_heads=k.shape[2], head_dim=q.shape[2], value_dim=value_dim(k, v, options.kv_dtype),
        page_size=k.shape[1], dtype=q.dtype, device=q.device, max_requests=len(key_lengths), max_tokens=len(q),
        max_pages=page_table.shape[1], **fixed,
    )  # fmt: skip
    plan.update(offsets, key_lengths, page_table)
    return plan


def _attend(
    calls: PreparedCalls, key: Hashable, prepare: Callable[..., AttentionCall], exact: verify.Reference,
    arguments: tuple[Any, ...], shape: Shape, options: Options,
) -> Any:  # fmt: skip
    """Run checked arguments through the kernels or the reference, whichever serves their device."""
    q, k, v = arguments[:3]
    q_rotary = arguments.q_rotary if isinstance(arguments, SparseTensors) else None
    size, dtype = (*q.shape[:-1], shape.value_dim), options.output_dtype(q)
    chip = chip_for(q.device, q.dtype, k.dtype, dtype, options.partial_dtype)
    if chip is not None and 0 not in size:
        memory.check_plain(q=q, k=k, v=v, q_rotary=q_rotary, **options._asdict())
        seeded = options
        if options.dropout_p and not isinstance(options.dropout_seed, Tensor):  # each such call makes its seed
            key, seeded = None, options._replace(dropout_seed=dropout.seed_tensor(options.dropout_seed, q.device))
        out = torch.empty(size, dtype=dtype, device="meta") if options.out is None else options.out
        lse = torch.empty(size[:-1], dtype=torch.float32, device="meta")
        call = prepare(problems.attention((q, k, v, out, lse), shape, chip, seeded, q_rotary), shape, chip, seeded)
        result = call(q, k, v, seeded._asdict(), *arguments[3:])
        calls.keep(key, call, q, k, v, q_rotary, *options)
        out, lse = result if options.return_lse else (result, lse)
        if verify.enabled() and not in_dry_run():
            verify.check(arguments, options, exact, out)
    else:
        out = q.new_empty(size, dtype=dtype) if options.out is None else options.out
        lse = q.new_empty(size[:-1], dtype=torch.float32)
    if chip is None:
        with _recorder.time_reference(), torch.autocast("cpu", enabled=False):
            real, lse = exact(*arguments, options, torch.float32)
            out.copy_(reference.stored(real, options.out_scale, dtype))
    else:
        refuse_backward((out, lse), (q, k, v, q_rotary, *options))
    return (out, lse) if options.return_lse else out


def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale, v_scale: Scale,
    kv_dtype: str | None,
) -> None:  # fmt: skip
    key = keys.cache_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, kv_dtype)
    if prepared := cache_writes.get(key):
        prepared(k, v, k_cache, v_cache, slots, k_scale, v_scale)
        return
    k_scale, v_scale = parse_scale("k_scale", k_scale), parse_scale("v_scale", v_scale)
    kv_dtype = None if kv_dtype is None else parse_format("kv_dtype", kv_dtype)
    checks.check_cache_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, kv_dtype)
    formats = cache_formats(kv_dtype or k_cache.dtype)
    operands = k, v, k_cache, v_cache, k_scale, v_scale
    refuse_transforms(*operands)
    if contents.should_check(slots):
        contents.check_slots(slots, k_cache)
        contents.check_scale("k_scale", k_scale)
        contents.check_scale("v_scale", v_scale)
    if chip_for(k.device, k.dtype) is None:
        if all(type(x) is Tensor for x in operands[:4]) and not keys.is_transformed():  # others have no addresses
            memory.check_cache_write(*operands)
        with _recorder.time_reference():
            reference.write_cache(k, k_cache, slots, k_scale, formats[0])
            reference.write_cache(v, v_cache, slots, v_scale, formats[1])
    elif k.shape[0]:
        memory.check_plain(k=k, v=v, k_cache=k_cache, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)
        call = CacheWrite(k.device, *formats)
        refuse_backward(call(k, v, k_cache, v_cache, slots, k_scale, v_scale), operands)
        cache_writes.keep(key, call, *operands)


def combine(
    outputs: Tensor, lses: Tensor, sinks: Tensor | None, offsets: Tensor | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    shape = checks.check_splits(outputs, lses, sinks, offsets, out)
    refuse_transforms(outputs, lses, sinks, out)
    if offsets is not None and contents.should_check(offsets):
        contents.check_offsets("input_row_offsets", offsets, shape[0])
        contents.check_query_lengths(offsets, outputs.shape[2], "the token axis of outputs")
    given, out = out, outputs.new_empty(shape) if out is None else out
    if chip_for(out.device, outputs.dtype, out.dtype) is None:
        with _recorder.time_reference():
            if offsets is not None:
                outputs = reference.pack_rows(outputs, offsets, len(out), 0.0)
                lses = reference.pack_rows(lses, offsets, len(out), -math.inf)
            merged, lse = reference.combine(outputs, lses, sinks, torch.float32)
            return out.copy_(merged), lse
    lse = out.new_empty(shape[:-1], dtype=torch.float32)
    if out.numel():
        memory.check_plain(outputs=outputs, lses=lses, sinks=sinks, out=given)
        if given is not None:
            memory.check_apart("out", out, {"outputs": outputs, "lses": lses, "sinks": sinks})
        Combine(out.device)(outputs, lses, sinks, offsets, out, lse)
    refuse_backward((out, lse), (outputs, lses, sinks, out))
    return out, lse
