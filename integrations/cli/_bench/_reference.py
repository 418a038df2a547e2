"""What a batch's first layer should give, in plain PyTorch, and how far an output is from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from weft_attn._options import parse_options
from weft_attn._reference import paged_attention
from weft_attn.integrations.cli._bench._batch import Batch
from weft_attn.integrations.cli._bench._report import Error

_TOLERANCE, _FP8_TOLERANCE = 0.01, 0.1  # of the relative error in any one token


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


def two_tokens(batch: Batch) -> Expected:
    """The last of the first request and the last of all, in float32."""
    requests = [0, -1]
    rows = batch.offsets[1:][requests].long() - 1
    layout = batch.integers([0, 1, 2]), batch.key_lengths[requests], batch.table[requests]
    return _attend(batch, rows, layout, torch.float32)


def every_token(batch: Batch) -> Expected:
    """In float64."""
    return _attend(batch, slice(None), (batch.offsets, batch.key_lengths, batch.table), torch.float64)


def _attend(batch: Batch, rows: Tensor | slice, layout: tuple[Tensor, Tensor, Tensor], dtype: torch.dtype) -> Expected:
    values, _ = paged_attention(batch.q[rows], *batch.caches[0], *layout, parse_options(batch.options), dtype)
    return Expected(rows, values, _FP8_TOLERANCE if batch.work.fp8 else _TOLERANCE)
