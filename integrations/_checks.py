"""Checks of other libraries' arguments, which Weft's own functions never see, or see under another name."""

import torch
from torch import Tensor

from weft_attn._host.checks import INDICES, should_check


def check_axes(name: str, tensor: object, axes: tuple[str, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {list(tensor.shape)}")


def check_index(name: str, tensor: Tensor, axes: tuple[str, ...], like: Tensor, size: int | None = None) -> None:
    """`size` is that of its first axis, and `like` a tensor on its device."""
    check_axes(name, tensor, axes)
    if tensor.dtype not in INDICES:
        raise TypeError(f"{name} must have dtype torch.int32 or torch.int64; got {tensor.dtype}")
    if size is not None and tensor.shape[0] != size:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but {axes[0]} is {size}")
    if tensor.get_device() != like.get_device():
        raise ValueError(f"{name} is on {tensor.device}, but must be on {like.device} with the other tensors")


def check_range(name: str, values: Tensor, highest: int, why: str) -> None:
    """As in Weft's own functions, contents are read on the CPU, and on a GPU only under WEFT_CHECK=1."""
    if torch.compiler.is_compiling() or not should_check(values):
        return
    if len(outside := values[(values < 0) | (values > highest)]):
        raise ValueError(f"{name} must lie between 0 and {highest}, {why}; got {int(outside[0])}")


def unstack(name: str, stacked: Tensor, parts: int, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the q, k and v, or the k and v, that lie along the axis before the heads."""
    axes = *axes[:-2], str(parts), *axes[-2:]
    check_axes(name, stacked, axes)
    if stacked.shape[-3] != parts:
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {list(stacked.shape)}")
    return stacked.unbind(-3)
