"""The values that telemetry reports."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from weft_attn.telemetry._peaks import Peaks

BUCKETS = (*(float(f"{step}e{power}") for power in range(-6, 0) for step in (1, 2, 3, 5, 7)), 1.0)[1:]
"""Upper bounds of the latency histograms, in seconds: five a decade, from 2 µs to 1 s."""

Phase = Literal["warmup", "serving"]
Outcome = Literal["match", "mismatch", "skipped"]


class Series(NamedTuple):
    kernel: str  # plan, prefill, decode, sparse, indexer, backward, combine, write_cache or reference
    tier: str  # portable, hopper or pytorch


@dataclass(frozen=True)
class Histogram:
    counts: tuple[int, ...] = (0,) * (len(BUCKETS) + 1)  # in each bucket, not cumulative, then above the last
    seconds: float = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.seconds / self.count


class Measured(NamedTuple):
    """Launches whose duration is known, and the work that they did in that time."""

    latency: Histogram
    bytes: float
    flops: float


class Activity(NamedTuple):
    launches: int  # measured or not
    split_parts: int
    sizes: dict[str, Measured]  # by size class
    saved_bytes: int = 0  # of keys and values not read again, because requests share a prefix


class Compilations(NamedTuple):
    launches: int = 0  # that had to compile their kernel, or load it from Triton's cache
    seconds: float = 0.0


class Layers(NamedTuple):
    served: int
    total: int


@dataclass(frozen=True)
class Snapshot:
    latencies: dict[Series, Histogram] = field(default_factory=dict)  # over all sizes
    dropped: int = 0  # launches whose duration was lost
    fallbacks: dict[str, int] = field(default_factory=dict)  # calls that left the Hopper kernel, by reason
    activity: dict[Series, Activity] = field(default_factory=dict)
    compilations: dict[tuple[str, Phase], Compilations] = field(default_factory=dict)  # by Triton function and phase
    ready: bool = False
    layers: Layers | None = None  # known only to an integration
    scratch_bytes: int = 0
    peaks: Peaks | None = None  # of one GPU, if all that were used are of one known model
    verifications: dict[Outcome, int] = field(default_factory=dict)  # calls that were due under WEFT_VERIFY
