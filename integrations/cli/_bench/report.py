"""What a run measured, and what follows from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Literal

Mode = Literal["speed", "sweep", "accuracy"]
SuiteName = Literal["core", "wide", "sparse", "4bit"]

TITLES = {
    "weft": "Weft",
    "fa3": "FA3",
    "fa4": "FA4",
    "triton": "vLLM Triton",
    "turboquant": "TurboQuant",
    "flashmla": "FlashMLA",
    "flashinfer": "FlashInfer",
    "cudnn": "cuDNN",
}
TIE = 0.03  # a speed-up so near 1 is neither a win nor a loss


def standing(speed_up: float) -> Literal["win", "tie", "loss"]:
    """By the figure as it is shown."""
    lead = round(round(speed_up, 2) - 1, 2)
    return "tie" if abs(lead) <= TIE else "win" if lead > 0 else "loss"


@dataclass(frozen=True)
class Error:
    relative: float  # the root mean square of the error, over that of the output
    largest: float  # in any element


@dataclass(frozen=True)
class Result:
    status: Literal["ok", "wrong", "failed", "skipped"]
    reason: str | None = None
    microseconds: float | None = None
    error: Error | None = None


@dataclass(frozen=True)
class Row:
    name: str
    requests: int
    max_keys: int
    page_size: int
    flops: int
    bytes: int
    limit_microseconds: float | None
    skipped: str | None = None  # why nothing ran
    results: dict[str, Result] = field(default_factory=dict)
    rounding: Error | None = None  # of the exact output to its dtype, which no kernel can beat
    suite: SuiteName | None = None  # only the timed workloads of a suite have one

    @property
    def times(self) -> dict[str, float]:
        return {name: result.microseconds for name, result in self.results.items() if result.microseconds}

    @property
    def passed(self) -> bool:
        return bool(self.skipped) or self.results["weft"].status in ("ok", "skipped")

    @property
    def best_peer(self) -> str | None:
        return min((name for name in self.times if name != "weft"), key=self.times.__getitem__, default=None)

    @property
    def speed_up(self) -> float | None:
        return self.speed_up_over(self.best_peer) if self.best_peer else None

    @property
    def share_of_limit(self) -> float | None:
        ours = self.times.get("weft")
        return self.limit_microseconds / ours if self.limit_microseconds and ours else None

    def speed_up_over(self, peer: str) -> float | None:
        return self.times[peer] / self.times["weft"] if {peer, "weft"} <= self.times.keys() else None


@dataclass(frozen=True)
class Mean:
    speed_up: float
    rows: int


@dataclass(frozen=True)
class Report:
    mode: Mode
    device: str
    software: dict[str, str]
    model: str | None
    layers: list[str]  # a description of each kind that the model has
    absent: dict[str, str]  # why each of these peers cannot run
    rows: list[Row]

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)

    @property
    def implementations(self) -> list[str]:
        return [name for name in TITLES if any(name in row.results for row in self.rows)]

    @property
    def page_size(self) -> int | None:
        """If all rows have the same."""
        first, *others = {row.page_size for row in self.rows}
        return None if others else first

    @property
    def suites(self) -> dict[SuiteName, "Report"]:
        """The rows of each suite, as a report of their own."""
        names = dict.fromkeys(row.suite for row in self.rows if row.suite)
        return {name: replace(self, rows=[row for row in self.rows if row.suite == name]) for name in names}

    @property
    def geometric_means(self) -> dict[str, Mean]:
        """Of Weft's speed-ups over each peer and over the `best`, on the rows that both ran."""
        peers = (name for name in self.implementations if name != "weft")
        means = {peer: _mean(row.speed_up_over(peer) for row in self.rows) for peer in peers}
        means["best"] = _mean(row.speed_up for row in self.rows)
        return {name: mean for name, mean in means.items() if mean}


def _mean(speed_ups: Iterable[float | None]) -> Mean | None:
    known = [speed_up for speed_up in speed_ups if speed_up]
    return Mean(geometric_mean(known), len(known)) if known else None
