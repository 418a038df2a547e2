"""Sequences packed by `cu_seq_lens_q` and `cu_seq_lens_k`, whose offsets count the rows of the whole batch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """The offsets of `weft_attn.ragged_attention`."""

    queries: Tensor
    keys: Tensor

    def spans(self, batch: int, queries: int, keys: int) -> Tensor:
        """The keys of each query's own sequence, as `Visibility` has them."""
        rows = torch.arange(batch * queries, device=self.queries.device).view(batch, queries)
        end = torch.searchsorted(self.queries, rows, right=True)
        return (self.keys[torch.stack((end - 1, end))] - rows // queries * keys).clamp(0, keys)


def read_packing(cu_seq_lens_q: Tensor | None, cu_seq_lens_k: Tensor | None, q: Tensor, k: Tensor) -> Packing:
    """Models hand their keywords to every layer, so offsets may reach one that attends to other tokens."""
    return Packing(
        read_offsets("cu_seq_lens_q", cu_seq_lens_q, q.shape[0] * q.shape[2], q.device),
        read_offsets("cu_seq_lens_k", cu_seq_lens_k, k.shape[0] * k.shape[2], k.device),
    )


def read_offsets(
    name: str, offsets: Tensor | None, rows: int, device: torch.device, counted: str = "tokens that the layer has"
) -> Tensor:
    if not isinstance(offsets, Tensor):
        raise TypeError(f"packing by offsets needs `{name}` as a tensor; got {type(offsets).__name__}")
    if offsets.ndim != 1 or offsets.shape[0] < 2:
        raise ValueError(f"`{name}` must have shape [sequences + 1]; got {list(offsets.shape)}")
    offsets = offsets.to(device)
    covers = (offsets[0] == 0) & (offsets[-1] == rows)
    torch._assert_async(covers, f"`{name}` must run from 0 to the number of {counted}")
    return offsets
