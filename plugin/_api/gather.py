"""A gather of rows whose gradients repeat bit for bit."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag


class _Gather(torch.autograd.Function):
    """`index_select` adds up the gradients of a row's copies with atomics, in any order and in the row's own dtype.

    Here the copies of a row are one bag of `embedding_bag`, which sums them first to last, in float32 at least.
    """

    @staticmethod
    def forward(ctx: Any, index: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(index)
        ctx.rows = tensors[0].shape[0]
        return tuple(tensor.index_select(0, index) for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, copies = ctx.saved_tensors[0].sort(stable=True)
        bags = torch.searchsorted(rows, torch.arange(ctx.rows, dtype=rows.dtype, device=rows.device))
        sums = []
        for gradient in gradients:
            table = gradient.reshape(gradient.shape[0], math.prod(gradient.shape[1:]))
            sums.append(embedding_bag(copies, table, bags, mode="sum").view(ctx.rows, *gradient.shape[1:]))
        return None, *sums


def gather_rows(index: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """`tensor[index]` of each tensor. They have equally many rows."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Gather.apply(index, *tensors)
    # Here Dynamo would call `forward` itself, and miscount its arguments.
    return tuple(tensor.index_select(0, index) for tensor in tensors)
