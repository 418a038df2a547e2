"""Kernels write behind autograd's back. These see to it that no derivative is lost or wrong in silence."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from weft_attn._base.chip import chip_for
from weft_attn._dispatch.keys import is_transformed


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError("Of Weft's functions, only attention and ragged_attention have a backward pass")


def refuse_backward(results: Iterable[Tensor | None], inputs: Iterable[object]) -> None:
    """Tie the results to their inputs in place: a forward pass over trainable weights works, and backward raises."""
    if torch.is_grad_enabled() and (trainable := [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]):
        for result in results:
            if result is not None and result.is_floating_point():
                _NoBackward.apply(result, *trainable)


def refuse_transforms(first: Tensor, *others: object) -> None:
    """The reference is plain PyTorch, and needs no refusal."""
    if not is_transformed() or chip_for(first.device) is None:
        return
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("Weft's kernels do not run under torch.func transforms, such as vmap, grad and jvp")
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in (first, *others)):
        raise NotImplementedError("Weft's kernels have no forward-mode derivative, but an input has a tangent")


def needs_gradients(first: Tensor, *others: object) -> bool:
    """From the backward kernels, that is. The derivatives that those cannot give are refused."""
    refuse_transforms(first, *others)
    trainable = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (first, *others))
    return trainable and chip_for(first.device) is not None
