"""`attention_chunk` and `cache_leftpad` as `key_spans`."""

import torch
from torch import Tensor

from weft_attn.integrations._flash.packing import Packing

Spans = tuple[Tensor, Tensor]


def _chunks(diagonal: Tensor, attention_chunk: int) -> Spans:
    """A query sees the chunk that holds the key on its diagonal."""
    if not isinstance(attention_chunk, int) or attention_chunk < 0:
        raise ValueError(f"attention_chunk must be a number of keys, or 0 for none; got {attention_chunk!r}")
    starts = diagonal - diagonal % attention_chunk
    return starts, starts + attention_chunk


def dense_spans(q: Tensor, k: Tensor, attention_chunk: int) -> Spans:
    keys = k.shape[1]
    return _chunks(torch.arange(keys - q.shape[1], keys, device=q.device), attention_chunk)


def packed_spans(
    queries: Packing, query_lengths: Tensor | int, key_lengths: Tensor, attention_chunk: int, leftpad: Tensor | None
) -> Spans:
    """Chunks begin where the left padding ends."""
    if leftpad is None:
        return _chunks(queries.count_from(key_lengths - query_lengths), attention_chunk)
    first = queries.spread(leftpad)
    if not attention_chunk:
        return first, queries.spread(key_lengths)
    starts, ends = _chunks(queries.count_from(key_lengths - query_lengths) - first, attention_chunk)
    return first + starts.clamp(min=0), first + ends
