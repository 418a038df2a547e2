"""`attention_chunk` and `cache_leftpad` as `key_spans`."""

import torch
from torch import Tensor

from weft_attn._host.checks import DENSE, PACKED
from weft_attn.integrations._checks import check_axes, check_index
from weft_attn.integrations._flash.packing import Packing

Spans = tuple[Tensor, Tensor]


def _chunks(diagonal: Tensor, attention_chunk: int) -> Spans:
    """A query sees the chunk that holds the key on its diagonal."""
    if not isinstance(attention_chunk, int) or attention_chunk < 0:
        raise ValueError(f"attention_chunk must be a number of keys, or 0 for none; got {attention_chunk!r}")
    starts = diagonal - diagonal % attention_chunk
    return starts, starts + attention_chunk


def dense_spans(q: Tensor, k: Tensor, attention_chunk: int) -> Spans:
    check_axes("q", q, DENSE)
    check_axes("k", k, DENSE)
    keys = k.shape[1]
    return _chunks(torch.arange(keys - q.shape[1], keys, device=q.device), attention_chunk)


def ragged_spans(
    q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, seqused_q: Tensor | None, seqused_k: Tensor | None,
    attention_chunk: int,
) -> Spans:  # fmt: skip
    def lengths(letter: str, offsets: Tensor, used: Tensor | None) -> Tensor:
        check_index(f"cu_seqlens_{letter}", offsets, ("batch + 1",), q, cu_seqlens_q.shape[0])
        if used is None:
            return offsets.diff()
        check_index(f"seqused_{letter}", used, ("batch",), q, offsets.shape[0] - 1)
        return used

    check_axes("q", q, PACKED)
    check_axes("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
    queries, keys = lengths("q", cu_seqlens_q, seqused_q), lengths("k", cu_seqlens_k, seqused_k)
    return packed_spans(Packing(cu_seqlens_q, q.shape[0]), queries, keys, attention_chunk, None)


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
