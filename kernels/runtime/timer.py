"""Kernels time themselves, so that launches replayed from a CUDA graph are measured too.

Program 0 records when a launch begins, and every program raises a shared end time as it finishes. No program knows
that it is the last, so it is the next launch that moves the duration into a ring buffer. Nothing waits for an atomic.
"""

import time
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import cuda, hip
from triton.language.target_info import is_hip

from weft_attn.kernels.runtime.target import COMPILED

# The last two are sums over all launches: their splits, and the bytes that shared prefixes saved them.
LAUNCHES, BEGIN, END, SPLITS, SAVED_BYTES, STATE_SIZE = map(tl.constexpr, range(6))
NANOSECONDS, BYTES, FLOPS, ENTRY_SIZE = map(tl.constexpr, range(4))
RING_SIZE = tl.constexpr(4096)
_AMD_TICK_NS = tl.constexpr(10)


class Timer(NamedTuple):
    """Launch i has the entry `ring[i % RING_SIZE]`, but the duration of the latest is still in `state`."""

    state: Any  # int64 [STATE_SIZE]
    ring: Any  # int64 [RING_SIZE, ENTRY_SIZE]


class Cost(NamedTuple):
    """The minimum that a launch has to do, in float32."""

    bytes: tl.tensor
    flops: tl.tensor


@triton.jit
def _device_clock() -> tl.tensor:
    return hip.memrealtime() * _AMD_TICK_NS if is_hip() else cuda.globaltimer()


def _host_clock() -> tl.tensor:
    return tl.full([], time.perf_counter_ns(), tl.int64)


clock = _device_clock if COMPILED else _host_clock


@triton.jit
def _entry(timer: Timer, launch: tl.tensor) -> tl.tensor:
    return timer.ring + (launch & (RING_SIZE - 1)) * ENTRY_SIZE


@triton.jit
def read_timer(timer: Timer, wanted: tl.tensor) -> tl.tuple:
    """What the last launch left. Program 0 needs it as it begins, but need not wait for it until `count_launch`."""
    state = timer.state
    return tl.load(state + LAUNCHES, wanted), tl.load(state + BEGIN, wanted), tl.load(state + END, wanted)


@triton.jit
def count_launch(timer: Timer, reading: tl.tuple, now: tl.tensor, busy: tl.tensor, cost: Cost) -> None:
    """Count a launch that began at `now`, unless it has no work."""
    launches, begin, end = reading
    # An end after `now` comes from a program of this launch, or of another stream: the sample is lost.
    tl.store(_entry(timer, launches - 1) + NANOSECONDS, tl.where(end <= now, end - begin, -1), busy)
    tl.store(_entry(timer, launches) + BYTES, cost.bytes, busy)
    tl.store(_entry(timer, launches) + FLOPS, cost.flops, busy)
    tl.store(timer.state + BEGIN, now, busy)
    tl.store(timer.state + LAUNCHES, launches + 1, busy)


@triton.jit
def start_timer(timer: Timer, now: tl.tensor, busy: tl.tensor, cost: Cost) -> None:
    """Program 0 calls this, before `stop_timer`."""
    count_launch(timer, read_timer(timer, True), now, busy, cost)


@triton.jit
def count_saved(timer: Timer, saved_bytes: tl.tensor) -> None:
    tl.atomic_add(timer.state + SAVED_BYTES, saved_bytes.to(tl.int64), sem="relaxed")


@triton.jit
def count_split(timer: Timer | None) -> None:
    if timer is not None:
        tl.atomic_add(timer.state + SPLITS, 1, sem="relaxed")


@triton.jit
def stop_timer(timer: Timer | None) -> None:
    if timer is not None:
        tl.atomic_max(timer.state + END, clock(), sem="relaxed")
