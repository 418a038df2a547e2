"""The public functions. Each goes to its op when compiled, and else to `eager`."""

from typing import Any, Unpack

from torch import Tensor
from torch.compiler import is_compiling

from weft_attn._api import eager, ops
from weft_attn._api.flat import split_scale
from weft_attn._api.plan import Plan, check_agreement
from weft_attn._arguments.autocast import autocast
from weft_attn._arguments.checks import check_same_rows
from weft_attn._arguments.options import FIXED_OPTIONS, Keywords, Options, Scale, lists_options, parse_options
from weft_attn._arguments.sparse import Query, split_query

_Attended = Tensor | Any  # the output, or with `return_lse` the pair (output, log-sum-exp)
_dense_op = ops.with_gradients(ops.attention, eager.attention)
_ragged_op = ops.with_gradients(ops.ragged_attention, eager.ragged_attention)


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
    given = _with_lengths(options, query_lengths, key_lengths)
    if is_compiling():
        return ops.attend(ops.attention, (q, k, v), Options(**given))
    return eager.attention(q, k, v, given, _dense_op)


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
    given = _with_lengths(options, query_lengths, key_lengths)
    if is_compiling():
        check_same_rows(q, k, key_row_offsets)
        key_offsets = input_row_offsets if key_row_offsets is None else key_row_offsets
        return ops.attend(ops.ragged_attention, (q, k, v, input_row_offsets, key_offsets), Options(**given))
    return eager.ragged_attention(q, k, v, input_row_offsets, key_row_offsets, given, _ragged_op)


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
    tensors = autocast(q, cache=k_cache)[0], k_cache, v_cache, input_row_offsets, key_lengths, page_table
    if is_compiling():
        return _trace_paged(tensors, plan, options)
    return eager.paged_attention(tensors, plan, options)


def _trace_paged(tensors: tuple[Tensor, ...], plan: Plan | None, keywords: Keywords) -> _Attended:
    if plan is None:
        return ops.attend(ops.paged_attention, tensors, Options(**keywords))
    options = Options(**plan._keywords | keywords)
    fixed = {name: getattr(options, name) for name in FIXED_OPTIONS}
    if any(fixed[name] != value for name, value in plan._keywords.items()):
        check_agreement(parse_options(fixed), parse_options(plan._keywords))  # they may only be spelt differently
    if not plan._handle:
        return ops.attend(ops.paged_attention, tensors, options)
    return ops.attend(ops.planned_attention, (*tensors, plan._handle), options)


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
    tensors = autocast(q, cache=k_cache)[0], k_cache, v_cache, input_row_offsets, key_lengths, page_table
    return eager.make_plan(
        tensors, Options(**options) if is_compiling() else eager.check_paged(tensors, None, options)[1]
    )


def sparse_attention(
    q: Query, k_cache: Tensor, v_cache: Tensor | None, indices: Tensor, counts: Tensor | None = None, *,
    scale: float | None = None, sinks: Tensor | None = None, k_scale: Scale = None, v_scale: Scale = None,
    num_splits: int | None = None, return_lse: bool = False, out: Tensor | None = None,
) -> _Attended:  # fmt: skip
    """Attention in which each token brings its own list of keys, for all its heads.

    q is [tokens, heads, dim], or a pair of tensors that hold its first and last columns. The caches are
    [rows, kv_heads, dim]. Without `v_cache`, V is K's first 512 columns, under K's scale. A uint8 `k_cache` is
    `fp8_ds_mla`. `indices` is [tokens, width]: each entry is a row of the caches, and any other number, such as -1,
    is no key. With `counts`, [tokens], only so many first entries of each list are read.
    """
    q, q_rotary = autocast(*split_query(q), cache=k_cache)
    v_scale = k_scale if v_cache is None and v_scale is None else v_scale
    given: Any = {
        "scale": scale, "sinks": sinks, "k_scale": k_scale, "v_scale": v_scale, "num_splits": num_splits,
        "return_lse": return_lse, "out": out,
    }  # fmt: skip
    if is_compiling():
        return ops.attend(ops.sparse_attention, (q, k_cache, v_cache, indices, counts, q_rotary), Options(**given))
    return eager.sparse_attention(q, k_cache, v_cache, indices, counts, q_rotary, given)


def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale = None, v_scale: Scale = None,
    *, kv_dtype: str | None = None,
) -> None:  # fmt: skip
    """Store [tokens, kv_heads, dim] keys and values. A token's slot is `page * page_size + place`; -1 skips it.

    Values are divided by their scale: a number, or a tensor of shape [] or [kv_heads]. For an 8-bit cache, a scale of
    shape [pages, page_size, kv_heads] is filled instead, so that each token and head uses the full range.
    `kv_dtype` names the format of caches from `make_cache`.
    """
    k, v = autocast(k, v, cache=k_cache)
    if is_compiling():
        return ops.write_cache(k, v, k_cache, v_cache, slots, *split_scale(k_scale), *split_scale(v_scale), kv_dtype)
    eager.write_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale, kv_dtype)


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
    if is_compiling():
        merged, lse = ops.combine(outputs, lses, sinks, input_row_offsets, out)
        return merged if out is None else out.copy_(merged), lse
    return eager.combine(outputs, lses, sinks, input_row_offsets, out)


def _with_lengths(options: Keywords, query_lengths: Tensor | None, key_lengths: Tensor | None) -> Any:
    if query_lengths is None and key_lengths is None:
        return options
    return {**options, "query_lengths": query_lengths, "key_lengths": key_lengths}
