"""Weft's packed calls, whose errors here also give FlashAttention's names of the arguments."""

from typing import Any

from torch import Tensor

import weft_attn
from weft_attn._host.calls import paged_attention_by_request
from weft_attn.integrations._flash.options import Options

_NAMES = {
    "input_row_offsets": "cu_seqlens_q",
    "key_row_offsets": "cu_seqlens_k",
    "max_query_length": "max_seqlen_q, rounded up to a power of two",
    "query_lengths": "seqused_q",
    "key_lengths": "seqused_k, or cache_seqlens with the new tokens",
}


def ragged(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, options: Options) -> Any:
    if key_offsets is None:  # Weft would take those of q
        raise TypeError("cu_seqlens_k must be a tensor; for keys that are not packed, use flash_attn_with_kvcache")
    try:
        return weft_attn.ragged_attention(q, k, v, offsets, key_offsets, **options)
    except (TypeError, ValueError) as error:
        _explain(error)
        raise


def paged(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Tensor, table: Tensor, options: Options) -> Any:
    try:
        return weft_attn.paged_attention(q, k, v, offsets, lengths, table, **options)
    except (TypeError, ValueError) as error:
        _explain(error)
        raise


def paged_by_request(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor, options: Options) -> Any:
    try:
        return paged_attention_by_request(q, k, v, lengths, table, options)
    except (TypeError, ValueError) as error:
        _explain(error)
        raise


def _explain(error: Exception) -> None:
    for ours, theirs in _NAMES.items():
        if ours in str(error):
            error.add_note(f"Weft's {ours} is FlashAttention's {theirs}")
