"""Keeps the process's telemetry: hands timers to launches, and adds up what they measured."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from weft_attn._base.settings import flag
from weft_attn.telemetry._contained import contained
from weft_attn.telemetry._series import Launches, SeriesTotals
from weft_attn.telemetry._totals import Compilations, Layers, Outcome, Phase, Series, Snapshot

if TYPE_CHECKING:  # reading the totals, as an API server does, needs neither torch nor Triton
    import torch

    from weft_attn.kernels.runtime.timer import Timer
    from weft_attn.telemetry._rings import Rings

_DRAIN_SECONDS = 0.05
_IDLE_SECONDS = 1.0
_MAX_BACKLOG = 1024  # launches: a quarter of a ring

_log = logging.getLogger("weft_attn")
_lock = threading.Lock()
_rings: dict["torch.device", "Rings"] = {}
_untimed: set["torch.device"] = set()  # whose rings could not be made
_inherited: list["Rings"] = []  # from before a fork: freeing pinned memory calls CUDA, which a child must not
_totals: defaultdict[Series, SeriesTotals] = defaultdict(SeriesTotals)
_fallbacks: Counter[str] = Counter()
_verifications: Counter[Outcome] = Counter()
_compilations: dict[tuple[str, Phase], Compilations] = {}
_scratch: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_listeners: list[Callable[[], object]] = []
_called = False
_ready = False
_layers: Layers | None = None


@functools.cache
def enabled() -> bool:
    """False under WEFT_METRICS=0, which is read once: kernels are then compiled without their timers."""
    return flag("WEFT_METRICS", True)


def snapshot() -> Snapshot:
    """The totals since the process started or was forked. It makes no CUDA call, so any thread may ask at any time.

    Durations reach the host with later calls of Weft, so those of the last 50 ms of work may be missing.
    """
    with _lock:
        for rings in _rings.values():
            _harvest(rings)
        peaks = {rings.peaks for rings in _rings.values()}
        return Snapshot(
            latencies={series: latency for series, totals in _totals.items() if (latency := totals.latency()).count},
            dropped=sum(totals.dropped() for totals in _totals.values()),
            fallbacks=dict(_fallbacks),
            activity={series: totals.activity() for series, totals in _totals.items()},
            compilations=dict(_compilations),
            ready=_ready,
            layers=_layers,
            scratch_bytes=sum(_scratch.values()),
            peaks=peaks.pop() if len(peaks) == 1 else None,
            verifications=dict(_verifications),
        )


def flush() -> None:
    """Wait for the GPU, so that the next snapshot holds every launch so far."""
    for rings in list(_rings.values()):
        rings.flush()


def catch_up() -> None:
    """Fetch, for a later snapshot, the launches that no call has come to copy out. It never waits."""
    for rings in list(_rings.values()):
        if time.monotonic() - rings.copied_at > _IDLE_SECONDS:
            with contained("copy its timings from the device"):
                rings.copy_out_aside()


def at_first_call(listener: Callable[[], object]) -> None:
    """Call `listener` once this process has something to report, and likewise in each process forked from it."""
    if listener not in _listeners:
        _listeners.append(listener)
        if _called:
            _tell(listener)


def mark_ready() -> None:
    """Say that warm-up is over: from now on, a compilation keeps a request waiting."""
    global _ready
    _ready = True


def set_layers(served: int, total: int) -> None:
    """Say how many of the model's `total` attention layers run on Weft."""
    global _layers
    if not 0 <= served <= total:
        raise ValueError(f"served must be from 0 to total; got served={served} and total={total}")
    _layers = Layers(served, total)


def timer(device: "torch.device", kernel: str, tier: str = "portable") -> "Timer | None":
    if device not in _rings and not (enabled() and _start_recording(device)):
        return None
    return _rings[device].timers[kernel, tier]


def drain(device: "torch.device") -> None:
    """Every so often, start a copy of a device's rings. It never waits, and leaves adding up to readers if it can.

    Weft's own calls do this. A program that only replays CUDA graphs calls it once a step, so that no sample is lost.
    """
    rings = _rings.get(device)
    if rings is not None and time.monotonic() - rings.copied_at > _DRAIN_SECONDS:
        with contained("copy its timings from the device"):
            if rings.backlog() > _MAX_BACKLOG:
                with _lock:
                    _harvest(rings)
            rings.copy_out()


def count_fallback(reason: str) -> int:
    with _lock:
        _fallbacks[reason] += 1
        return _fallbacks[reason]


def count_verification(outcome: Outcome) -> None:
    with _lock:
        _verifications[outcome] += 1


def count_compilation(kernel: str, seconds: float) -> None:
    key: tuple[str, Phase] = kernel, "serving" if _ready else "warmup"
    with _lock:
        before = _compilations.get(key, Compilations())
        _compilations[key] = Compilations(before.launches + 1, before.seconds + seconds)
    if _ready:
        _log.warning("Requests waited %.1f s for Weft to compile a variant of %s that warm-up missed", seconds, kernel)


def track_scratch(owner: object, nbytes: int) -> None:
    """Count `nbytes` as scratch memory for as long as `owner` lives."""
    with _lock:
        _scratch[owner] = nbytes


@contextlib.contextmanager
def time_reference() -> Iterator[None]:
    start = time.perf_counter()
    yield
    if enabled():
        sample = np.array([[time.perf_counter() - start], [0], [0]])
        with contained("count a call"), _lock:
            _totals[Series("reference", "pytorch")].add(Launches(1, 0, 0, sample))
        _note_call()


def _start_recording(device: "torch.device") -> bool:
    from weft_attn.kernels.runtime.launch import compile_listeners
    from weft_attn.telemetry._rings import Rings, capturing

    with _lock:
        if count_compilation not in compile_listeners:
            compile_listeners.append(count_compilation)
        # A graph would own the rings, and zero them at each replay.
        if device not in _rings and device not in _untimed and not capturing(device):
            with contained(f"time its kernels on {device}"):
                _rings[device] = Rings(device)
            if device not in _rings:
                _untimed.add(device)
    _note_call()
    return device in _rings


def _note_call() -> None:
    global _called
    if not _called:
        _called = True
        for listener in _listeners:
            _tell(listener)


def _tell(listener: Callable[[], object]) -> None:
    with contained("publish its metrics"):
        listener()


def _harvest(rings: "Rings") -> None:
    for series, launches in rings.take():
        _totals[series].add(launches)


def _start_afresh() -> None:
    """The totals are the parent's to report, and the thread that may have held the lock is not in the child."""
    global _lock, _called
    _lock, _called = threading.Lock(), False
    _inherited.extend(_rings.values())
    for totals in _rings, _totals, _fallbacks, _verifications, _compilations, _scratch:
        totals.clear()


os.register_at_fork(after_in_child=_start_afresh)
