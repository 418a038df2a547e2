"""Named tuples of buffers, as addresses. Given a tensor, Triton's launcher asks the driver about it at each launch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_ALIGNMENT = 256


class Addresses(tuple[Any, ...]):
    """It stands for a named tuple of tensors, which `tensors()` gives when a kernel has to be compiled for them."""

    tensors: Callable[[], Any]


def addresses(buffers: Any) -> Any:
    if buffers is None:
        return None
    found = Addresses([buffer.data_ptr() for buffer in buffers])
    found.tensors = lambda: buffers
    return found


class Workspace:
    """Lays out named tuples of meta tensors in one allocation, which takes the host a tenth of the time of theirs."""

    def __init__(self, groups: list[Any]) -> None:
        self._groups, self._offsets, self.nbytes = groups, [], 0
        for group in groups:
            self._offsets.append([self._place(buffer) for buffer in group or ()])

    def _place(self, buffer: torch.Tensor) -> int:
        offset, self.nbytes = self.nbytes, self.nbytes + -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
        return offset

    def carve(self, memory: torch.Tensor) -> list[Any]:
        """The groups within `nbytes` bytes."""
        start, found = memory.data_ptr(), []
        for group, offsets in zip(self._groups, self._offsets, strict=True):
            found.append(each := group and Addresses([start + offset for offset in offsets]))
            if each:
                each.tensors = functools.partial(_views, memory, group, offsets)
        return found


def _views(memory: torch.Tensor, group: Any, offsets: list[int]) -> Any:
    return group._make(
        memory[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
        for like, offset in zip(group, offsets, strict=True)
    )
