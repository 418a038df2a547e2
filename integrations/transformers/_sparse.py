"""Attention to the keys that an indexer chose for each query, in memory that is linear in the length."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import weft_attn
from weft_attn._host.calls import attention_by_head
from weft_attn.integrations.transformers._masks.visibility import as_table, marked

CHUNK = 1024  # the queries that have a mask at one time
_SPARSE_OPTIONS = {"scale", "sinks"}


def attend_to_chosen(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, options: dict[str, Any]) -> Tensor:
    """For `[batch, heads, tokens, dim]` tensors, and the keys' numbers as `[batch, queries, choices]`.

    transformers expands MLA's latents for each head, so a gathered row serves one query of one head, while the dense
    kernel reads it once for a whole tile of queries. Gathering thus reads less only while all queries together choose
    fewer keys than there are, as in a decode. It also has no backward pass, and takes few options.
    """
    inputs = q, k, v, options.get("sinks")
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    queries, choices = chosen.shape[1:]
    if queries * choices < k.shape[2] and not trains and all(name in _SPARSE_OPTIONS for name in options):
        return _gathered(q, k, v, chosen, options)
    if queries <= CHUNK:
        return _masked(q, k, v, chosen, options)
    chunks = zip(q.split(CHUNK, 2), chosen.split(CHUNK, 1), strict=True)
    if trains:  # saved for the backward pass, the chunks' masks would add up to a full one
        parts = [checkpoint(_masked, rows, k, v, keys, options, use_reentrant=False) for rows, keys in chunks]
    else:
        parts = [_masked(rows, k, v, keys, options) for rows, keys in chunks]
    return torch.cat(parts, 1)


def _gathered(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, options: dict[str, Any]) -> Tensor:
    """A call for each sequence: with heads outside tokens in memory, the batch's keys are no single run of rows."""
    sequences = zip(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), chosen, strict=True)
    return torch.stack([weft_attn.sparse_attention(*sequence, **options) for sequence in sequences])


def _masked(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, options: dict[str, Any]) -> Tensor:
    bits = as_table(weft_attn.pack_mask(marked(chosen[:, None], k.shape[2])))
    return attention_by_head(q, k, v, {"packed_mask": bits, **options})
