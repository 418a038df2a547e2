"""Orders the uses of memory that more than one CUDA stream may touch."""

import torch
from torch import Tensor
from triton.runtime import driver


class StreamOrder:
    def __init__(self, memory: Tensor) -> None:
        self._memory, self._device = memory, memory.device
        self._last = torch.cuda.current_stream(self._device)

    def join(self) -> None:
        """Make the current stream wait for the one that used the memory last.

        A graph cannot wait for work outside it, and need not: its capture begins with a synchronisation.
        """
        if driver.active.get_current_stream(self._device.index) == self._last.cuda_stream:
            return
        current = torch.cuda.current_stream(self._device)
        if _is_capturing(current) == _is_capturing(self._last):
            current.wait_stream(self._last)
        self._memory.record_stream(current)
        self._last = current


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
