"""Attention in other libraries' layouts, without the views that would cost a decode much of its host time."""

from typing import Any

import torch
from torch import Tensor

from weft_attn._api import eager
from weft_attn._api.functions import attention, paged_attention
from weft_attn._arguments.autocast import autocast
from weft_attn._dispatch import keys
from weft_attn._dispatch.by_request import by_request, unflatten
from weft_attn._dispatch.dense import DenseCall
from weft_attn._dispatch.planned import PlannedCall
from weft_attn._host.offsets import even_offsets


def attention_by_head(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """`attention` for [batch, heads, tokens, dim] inputs, as `scaled_dot_product_attention` has them.

    The caller has seen to autocast, and gives no `out`.
    """
    key = None
    if not torch.compiler.is_compiling() and keys.leaves_keys_open(q.shape[2], options):
        if call := eager.dense_calls.get(key := keys.dense(q, k, v, options, token_axis=2)):
            return call(q, k, v, options)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    result = attention(q, k, v, **options)
    if key and isinstance(call := eager.dense_calls.get(keys.dense(q, k, v, options)), DenseCall):
        eager.dense_calls[key] = call.heads_first()
    return result


def paged_attention_by_request(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, key_lengths: Tensor, page_table: Tensor, options: dict[str, Any]
) -> Any:
    """`paged_attention` for a q of [batch, tokens, heads, dim], as FlashAttention has it. The caller gives no `out`."""
    (q,), (batch, tokens, _, _) = autocast(q, cache=k_cache), q.shape
    layout, key = (even_offsets(batch, tokens, q), key_lengths, page_table), None
    if not torch.compiler.is_compiling():
        key = keys.by_request(q, k_cache, v_cache, key_lengths, page_table, options)
        if call := eager.calls_by_request.get(key):
            return call(q, k_cache, v_cache, options, *layout)
    tensors = q.flatten(0, 1), k_cache, v_cache, *layout
    result = unflatten(paged_attention(*tensors, **options), q)
    if key and isinstance(call := eager.packed_calls.get(keys.unplanned(tensors, options)), PlannedCall):
        out = result if isinstance(result, Tensor) else result[0]
        eager.calls_by_request.keep(key, by_request(call, q, k_cache, layout, out), q)
    return result
