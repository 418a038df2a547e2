"""Prepare, then launch. Checks, heuristics and Triton's dispatch take the host longer than a decode takes the GPU.

So they run once for each key (`keys.py`), and leave a `PreparedCall`. Every call, the first too, then goes through its
`launch`, which does only what depends on addresses and on the sizes that vary. It keeps no tensor of a call.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from weft_attn._arguments import contents
from weft_attn._base.chip import Chip
from weft_attn._reference import verify
from weft_attn.telemetry import _recorder
from weft_attn.telemetry._rings import capturing

_MAX_CALLS = 1024


class PreparedCall:
    launch: Callable[..., Any]

    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index

    def __call__(self, *arguments: Any) -> Any:
        """Triton launches on the current device, which need not be the tensors'."""
        if self._index is not None and self._index != torch._C._cuda_getDevice():
            with torch.cuda.device(self._index):
                return self(*arguments)
        result = self.launch(*arguments)
        _recorder.drain(self.device)
        return result


class PreparedCalls(dict[Hashable, PreparedCall]):
    def keep(self, key: Hashable, call: PreparedCall, *arguments: Any) -> None:
        """Unless more has to happen at each such call than a launch.

        In a graph, a call may lack its timers. On ROCm, Triton picks a kernel by the size of storages too.
        """
        if key is None or Chip.of(call.device).backend != "cuda" or capturing(call.device):
            return
        if contents.should_check(arguments[0]) or verify.enabled():
            return
        if torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments):
            return
        if len(self) >= _MAX_CALLS:
            self.clear()
        self[key] = call
