"""What a batch's first layer should give, in plain PyTorch, and how far an output is from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from weft_attn._host.verify import paged_attention, parse_options
from weft_attn.integrations.cli._bench.batch import Batch, OverOwnCache
from weft_attn.integrations.cli._bench.report import Error

_TOLERANCE, _FP8_TOLERANCE = 0.01, 0.1  # of the relative error in any one token
_CHECKED_REQUESTS = 32


class Expected(NamedTuple):
    rows: Tensor | slice
    values: Tensor
    tolerance: float

    def error(self, out: Tensor) -> Error:
        difference = out[self.rows].to(self.values.dtype) - self.values
        return Error(relative=float(difference.norm() / self.values.norm()), largest=float(difference.abs().max()))

    def fault(self, out: Tensor) -> str | None:
        if not out.isfinite().all():
            return "the output is not finite, or not all written"
        errors = (out[self.rows] - self.values).flatten(1).norm(dim=1) / self.values.flatten(1).norm(dim=1)
        worst = float(errors.nan_to_num(math.inf).max())
        return f"a token's relative error is {worst:.2g}, past {self.tolerance}" if worst > self.tolerance else None


def some_tokens(batch: Batch, own: OverOwnCache | None = None) -> Expected:
    """The first, middle and last tokens of requests from all over the batch, in float32. Each is taken as a decode."""
    lengths, ends = batch.lengths, batch.offsets[1:].tolist()
    spread = {place * (len(lengths) - 1) // (_CHECKED_REQUESTS - 1) for place in range(_CHECKED_REQUESTS)}
    requests, rows, keys = [], [], []
    for request in sorted(spread):
        queries, all_keys = lengths[request]
        for later in sorted({0, queries // 2, queries - 1}):  # the request's tokens after this one
            requests.append(request)
            rows.append(ends[request] - 1 - later)
            keys.append(all_keys - later if batch.work.causal else all_keys)
    layout = batch.integers(list(range(len(rows) + 1))), batch.integers(keys), batch.table[requests]
    return _attend(batch, own, batch.integers(rows).long(), layout, torch.float32)


def every_token(batch: Batch, own: OverOwnCache | None = None) -> Expected:
    """In float64."""
    return _attend(batch, own, slice(None), (batch.offsets, batch.key_lengths, batch.table), torch.float64)


def _attend(
    batch: Batch,
    own: OverOwnCache | None,
    rows: Tensor | slice,
    layout: tuple[Tensor, Tensor, Tensor],
    dtype: torch.dtype,
) -> Expected:
    k, v = own.held if own else batch.caches[0]
    values, _ = paged_attention(batch.q[rows], k, v, *layout, parse_options(batch.options), dtype)
    return Expected(rows, values, (own and own.tolerance) or (_FP8_TOLERANCE if batch.work.fp8 else _TOLERANCE))
