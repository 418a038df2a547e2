"""A layer's tokens as a ragged batch, in which each request's keys begin with its sequence's first."""

from typing import Any, NamedTuple

from torch import Tensor

import weft_attn
from weft_attn._host.gather import gather_rows


class Ragged(NamedTuple):
    """Rows count through the whole batch. Without a list of them, they stay in their order."""

    offsets: Tensor
    key_offsets: Tensor
    causal: bool | str
    window: tuple[int | None, int | None] | None
    rows: Tensor | None = None  # no query twice. One that is left out, or that no request owns, gives zero
    key_rows: Tensor | None = None


def attend_ragged(q: Tensor, k: Tensor, v: Tensor, batch: Ragged, options: dict[str, Any]) -> Any:
    """From `[batch, heads, tokens, dim]` tensors to `[batch, queries, heads, value_dim]`, and its LSE if asked."""
    shape = q.shape[0], q.shape[2]
    offsets, key_offsets = batch.offsets.to(q.device), batch.key_offsets.to(q.device)
    rows = None if batch.rows is None else batch.rows.to(q.device)
    q, k, v = (operand.transpose(1, 2).flatten(0, 1) for operand in (q, k, v))
    if rows is not None:
        q = q.index_select(0, rows)
    if batch.key_rows is not None:
        k, v = gather_rows(batch.key_rows.to(k.device), k, v)
    options = {"causal": batch.causal, "window": batch.window, **options}
    result = weft_attn.ragged_attention(q, k, v, offsets, key_offsets, **options)

    def restore(packed: Tensor) -> Tensor:
        if rows is not None:
            packed = packed.new_zeros(shape[0] * shape[1], *packed.shape[1:]).index_copy_(0, rows, packed)
        return packed.unflatten(0, shape)

    return restore(result) if isinstance(result, Tensor) else [restore(part) for part in result]
