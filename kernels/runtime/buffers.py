"""Named tuples of buffers, as addresses. Given a tensor, Triton's launcher asks the driver about it at each launch."""

from functools import lru_cache, partial
from typing import Any

import torch

_ALIGNMENT = 256

Pointer = torch.Tensor | int  # a tensor at a kernel's first launch, and after that its address


class Addresses(tuple[Any, ...]):
    """It stands for a named tuple of tensors, which a kernel's first launch needs."""

    tensors: Any


def addresses(buffers: Any) -> Any:
    if buffers is None:
        return None
    found = Addresses([buffer.data_ptr() for buffer in buffers])
    found.tensors = buffers
    return found


class Workspace:
    """Lays out buffers in one allocation, which takes the host a tenth of the time of theirs."""

    def __init__(self, parts: list[Any]) -> None:
        """Each part is a named tuple of groups. A group is a named tuple of meta tensors, or None."""
        self._parts, self.nbytes = parts, 0
        self._offsets = [[group and list(map(self._place, group)) for group in part] for part in parts]
        self._at = lru_cache(maxsize=16)(partial(_addresses_from, self._offsets))  # allocators return the same blocks

    def _place(self, buffer: torch.Tensor) -> int:
        offset, self.nbytes = self.nbytes, self.nbytes + -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
        return offset

    def addresses(self, memory: torch.Tensor) -> list[Any]:
        """The parts within `nbytes` bytes, as plain tuples of addresses. A first launch needs `views` instead."""
        return self._at(memory.data_ptr())

    def views(self, memory: torch.Tensor) -> list[Any]:
        return list(map(partial(_view, memory), self._parts, self._offsets))


def _addresses_from(offsets: list[Any], start: int) -> list[Any]:
    return [tuple([group and tuple(map(start.__add__, group)) for group in part]) for part in offsets]


def _view(memory: torch.Tensor, like: Any, offset: Any) -> Any:
    if isinstance(like, torch.Tensor):
        return memory[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
    return like and like._make(map(partial(_view, memory), like, offset))
