"""Adds up the launches of one series, by size class."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from weft_attn.telemetry._totals import BUCKETS, Activity, Histogram, Measured

SIZES = {"unknown": 0.0, "small": 1e7, "medium": 1e8, "large": 1e9, "huge": np.inf}
"""The most that a launch of each class moves, in bytes, or computes, in units of `_FLOPS_PER_BYTE`."""

_FLOPS_PER_BYTE = 300  # about what an H100 computes while it moves a byte, so that a class is a range of times
_SIZE_BOUNDS, _BUCKET_BOUNDS = np.array([*SIZES.values()]), np.array(BUCKETS)


class Launches(NamedTuple):
    total: int
    split_parts: int
    saved_bytes: int
    samples: npt.NDArray[np.float64]  # [3, those that were measured]: seconds, bytes and FLOPs


class SeriesTotals:
    def __init__(self) -> None:
        self._launches = self._split_parts = self._saved_bytes = 0
        self._counts = np.zeros((len(SIZES), len(BUCKETS) + 1), np.int64)
        self._sums = np.zeros((3, len(SIZES)))  # in floats: a GPU does 2**63 FLOPs in a few hours

    def add(self, launches: Launches) -> None:
        seconds, moved, flops = launches.samples
        sizes = _SIZE_BOUNDS.searchsorted(np.maximum(moved, flops / _FLOPS_PER_BYTE))
        cells = sizes * self._counts.shape[1] + _BUCKET_BOUNDS.searchsorted(seconds)
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)
        self._sums += [np.bincount(sizes, values, len(SIZES)) for values in launches.samples]
        self._launches += launches.total
        self._split_parts += launches.split_parts
        self._saved_bytes += launches.saved_bytes

    def dropped(self) -> int:
        return self._launches - int(self._counts.sum())

    def latency(self) -> Histogram:
        return Histogram(tuple(self._counts.sum(0).tolist()), float(self._sums[0].sum()))

    def activity(self) -> Activity:
        sizes = {
            size: Measured(Histogram(tuple(counts), seconds), moved, flops)
            for size, counts, seconds, moved, flops in zip(
                SIZES, self._counts.tolist(), *self._sums.tolist(), strict=True
            )
            if any(counts)
        }
        return Activity(self._launches, self._split_parts, sizes, self._saved_bytes)
