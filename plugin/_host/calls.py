"""Attention in the layout of `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor

from weft_attn._api import eager
from weft_attn._api.functions import attention
from weft_attn._dispatch import keys
from weft_attn._dispatch.dense import DenseCall


def attention_by_head(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """`attention` for [batch, heads, tokens, dim] inputs. A decode makes no views, which cost it a fifth more.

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
