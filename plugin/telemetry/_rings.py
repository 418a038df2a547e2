"""One device's rings of kernel launches, and their copies on the host."""

import math
import time
from collections.abc import Iterator

import numpy as np
import torch

from weft_attn.kernels.runtime import timer
from weft_attn.telemetry._peaks import PEAKS
from weft_attn.telemetry._series import Launches
from weft_attn.telemetry._totals import Series

_SERIES = (
    *(
        Series(kernel, "portable")
        for kernel in ("plan", "prefill", "decode", "sparse", "backward", "combine", "write_cache")
    ),
    *(Series(kernel, "hopper") for kernel in ("prefill", "decode", "sparse", "backward")),
    Series("indexer", "portable"),
)
_SAMPLE = [timer.NANOSECONDS.value, timer.BYTES.value, timer.FLOPS.value]


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Rings:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.peaks = PEAKS.get(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        with torch.inference_mode(False):  # they outlive the caller's mode
            # The rings are copied before the states, so a launch that a reader finds counted has its duration there.
            sizes = (timer.RING_SIZE.value, timer.ENTRY_SIZE.value), (timer.STATE_SIZE.value,)
            self._live = [torch.zeros(len(_SERIES), *size, dtype=torch.int64, device=device) for size in sizes]
            self._copies = self._live
            if device.type == "cuda":
                self._copies = [torch.zeros_like(x, device="cpu", pin_memory=True) for x in self._live]
            self.timers: dict[tuple[str, str], timer.Timer] = {
                series: timer.Timer(state, ring) for series, ring, state in zip(_SERIES, *self._live, strict=True)
            }
        self._rings, self._states = (copy.numpy() for copy in self._copies)
        self._taken = [(0, 0, 0)] * len(_SERIES)  # launches, splits and saved bytes
        self.copied_at = -math.inf

    def copy_out(self) -> None:
        """Start a copy in the current stream, unless a graph is capturing it."""
        if not capturing(self._device):
            self._copy()

    def copy_out_aside(self) -> None:
        """Start a copy from any thread, in the default stream.

        No graph can capture that stream, and CUDA lets it run beside a capture in one of PyTorch's other streams.
        """
        if self._device.type == "cuda" and not torch.version.hip:
            with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.default_stream(self._device)):
                self._copy()

    def flush(self) -> None:
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                torch.cuda.synchronize()
                self.copy_out()
                torch.cuda.synchronize()

    def backlog(self) -> int:
        """The most launches of one series that the copies hold, and that were not taken yet."""
        started = self._states[:, timer.LAUNCHES.value].tolist()
        return max(launches - taken for launches, (taken, _, _) in zip(started, self._taken, strict=True))

    def take(self) -> Iterator[tuple[Series, Launches]]:
        """The launches of each series that have finished and were not taken before."""
        for index, state in enumerate(self._states.tolist()):
            started, last = state[timer.LAUNCHES.value], state[timer.END.value] - state[timer.BEGIN.value]
            splits, saved = state[timer.SPLITS.value], state[timer.SAVED_BYTES.value]
            finished = started - (last < 0)
            taken, splits_taken, saved_taken = self._taken[index]
            if finished > taken:
                self._taken[index] = finished, splits, saved
                slots = np.arange(max(taken, started - timer.RING_SIZE.value), finished) % timer.RING_SIZE.value
                entries = self._rings[index].take(slots, axis=0)
                if finished == started:
                    entries[-1, timer.NANOSECONDS.value] = last
                nanoseconds, moved, flops = entries.T[_SAMPLE]
                samples = np.array([nanoseconds / 1e9, moved, flops]).compress(nanoseconds >= 0, axis=1)
                yield _SERIES[index], Launches(finished - taken, splits - splits_taken, saved - saved_taken, samples)

    def _copy(self) -> None:
        self.copied_at = time.monotonic()
        for copy, live in zip(self._copies, self._live, strict=True):
            copy.copy_(live, non_blocking=True)
