"""Makes repeated calls cheap. Checks, configs and Triton's dispatch take the host longer than a decode takes the GPU.

A call that keeps coming is recorded (`_record.py`) with its sizes, strides and addresses as symbols. The replay tests
each condition that the checks and launchers tested, then launches. If one differs, the call runs in full, so errors
and other kernels come from the one code that knows them.
"""

import logging
import os
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from triton import knobs

from weft_attn._arguments import contents
from weft_attn._base.chip import chip_for
from weft_attn._base.settings import SETTINGS
from weft_attn._base.tape import Unrecordable, recording
from weft_attn._dispatch.record import MISS, record
from weft_attn._reference import verify
from weft_attn.telemetry._rings import capturing

_FAMILIES = 64
_REPLAYS = 12  # in a family
# Calls run in full before a recording, which costs as much as twenty. Each doubles the wait, in case none ever pays.
_FIRST_WAIT, _LONGEST_WAIT = 3, 255

_log = logging.getLogger("weft_attn")
# os.environ takes a microsecond to say that a name is not set.
_environment = os.environ._data.get  # type: ignore[attr-defined]
_SETTINGS = tuple(map(os.environ.encodekey, SETTINGS))


class _Family:
    """The replays for one set of settings and option names, the last used first. Threads may lose each other's."""

    def __init__(self) -> None:
        self.replays: tuple[Callable[..., Any], ...] = ()
        self.misses, self.wait = 0, _FIRST_WAIT


class Replays:
    """Of one function, whose first argument is a tensor on the device that it uses."""

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], names: Any = ()) -> Any:
        """`function(*arguments)`. It may depend on nothing else that changes, except settings and `torch.no_grad`."""
        hook = knobs.runtime.launch_enter_hook
        if getattr(hook, "calls", hook) or is_transformed():  # a profiler wants to hear of each launch
            return function(*arguments)
        key = torch.is_grad_enabled(), *map(_environment, _SETTINGS), *names
        if (family := self._families.get(key)) is not None:
            replays = family.replays
            for replay in replays:
                if (result := replay(*arguments)) is not MISS:
                    if replay is not replays[0]:
                        family.replays = replay, *(other for other in replays if other is not replay)
                    return result
        result = function(*arguments)
        if recording.get() is None and _may_record(arguments[0]):
            self._missed(key, function, arguments)
        return result

    def _missed(self, key: Hashable, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if key not in self._families and len(self._families) >= _FAMILIES:
            self._families.clear()
        family = self._families.setdefault(key, _Family())
        family.misses += 1
        if family.misses >= family.wait:
            family.misses, family.wait = 0, min(2 * family.wait + 1, _LONGEST_WAIT)
            try:
                family.replays = record(function, arguments, arguments[0].device), *family.replays[: _REPLAYS - 1]
            except Unrecordable as reason:
                _log.debug("Weft cannot replay a call, and runs it in full, because %s", str(reason))
            except Exception as error:  # the call itself has succeeded
                _log.warning("Weft failed to record a call, which costs the host time: %s", repr(error))


def is_transformed() -> bool:
    """Under torch.func or forward-mode AD, a tensor carries more than its memory holds."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _may_record(tensor: Tensor) -> bool:
    """Not on ROCm, where Triton picks a kernel by the size of storages too, nor in a graph, which may lack timers."""
    chip = chip_for(tensor.device)
    if chip is None or chip.backend != "cuda" or capturing(tensor.device):
        return False
    return not (contents.should_check(tensor) or verify.enabled())
