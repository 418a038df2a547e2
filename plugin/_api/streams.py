"""Orders the uses of buffers that more than one CUDA stream may touch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.runtime import driver


class StreamOrder:
    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._buffers, self._device = buffers, buffers[0].device
        self._last = torch.cuda.current_stream(self._device)

    def join(self) -> None:
        """Make the current stream wait for the one that used the buffers last.

        A graph cannot wait for work outside it, and need not: its capture begins with a synchronisation.
        """
        if driver.active.get_current_stream(self._device.index) == self._last.cuda_stream:
            return
        current = torch.cuda.current_stream(self._device)
        if _is_capturing(current) == _is_capturing(self._last):
            current.wait_stream(self._last)
        for buffer in self._buffers:
            buffer.record_stream(current)
        self._last = current


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
