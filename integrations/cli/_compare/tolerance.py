"""How far Weft's log-probabilities are from another backend's, and how far rounding alone would take them.

Both backends score the same tokens in several runs, between which a nudge to the weights makes the roundings fall
differently. The noise is how the other backend differs from itself. Averaged over the runs, a difference that rounding
makes shrinks, and one that a fault makes stays.
"""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np

from weft_attn.integrations.cli._compare.trial import Scores

_LASTING = 0.55  # of the noise, for roundings that one backend makes in every run, as of q to FP8
_STANDARD_ERRORS = 3.3  # for a mean over few tokens
_MAX_FACTOR = 4  # of the largest noise of any token
_MEAN_FLOOR, _MAX_FLOOR = 1e-4, 2e-3  # in float32, the order of a sum and a fast exp outweigh the rounding of results


@dataclass(frozen=True)
class Error:
    """Absolute differences of log-probabilities, in nats. NaN on either side counts as infinite."""

    mean: float  # over the tokens, of each one's average over the runs
    max: float  # of any token in any run
    noise: float | None
    tolerance: float
    max_tolerance: float

    @property
    def share(self) -> float:
        """Of the nearer tolerance. Up to 1 passes."""
        if math.isinf(self.max) or (self.mean and not self.tolerance):
            return math.inf
        return max(self.mean and self.mean / self.tolerance, self.max / self.max_tolerance)


def judge(theirs: list[Scores], ours: list[Scores], tolerance: float | None = None) -> list[Error]:
    """For each prompt's prefill and decode in turn, and last for the shared prefix. `ours` may have fewer runs."""
    pairs = zip(_parts(theirs), _parts(ours), strict=True)
    differences = [_difference(expected[: len(ours)], part) for expected, part in pairs]
    if tolerance is not None:
        return [Error(*_sizes(difference), None, tolerance, math.inf) for difference in differences]

    changes = (abs(_difference(part[:-1], part[1:])) for part in _parts(theirs))
    noises = [change[np.isfinite(change)] for change in changes]
    pooled = np.concatenate(noises)
    max_tolerance = _MAX_FACTOR * float(pooled.max(initial=0)) + _MAX_FLOOR
    factor = _LASTING + 1 / math.sqrt(len(ours))

    def error(difference: np.ndarray, noise: np.ndarray) -> Error:
        variance = max(_mean(noise**2), _mean(pooled**2)) / max(difference.shape[1], 1)
        allowed = factor * (_mean(noise) + _STANDARD_ERRORS * math.sqrt(variance)) + _MEAN_FLOOR
        return Error(*_sizes(difference), _mean(noise), allowed, max_tolerance)

    return list(map(error, differences, noises))


def _parts(runs: list[Scores]) -> list[np.ndarray]:
    """Each is [runs, tokens]."""
    by_run = ([*chain(*zip(run.prefills, run.decodes, strict=True)), run.shared] for run in runs)
    return [np.array(part, dtype=np.float64) for part in zip(*by_run, strict=True)]


def _difference(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Tokens that both rule out do not differ."""
    return np.subtract(ours, theirs, where=ours != theirs, out=np.zeros_like(ours))


def _sizes(difference: np.ndarray) -> tuple[float, float]:
    if not np.isfinite(difference).all():
        return math.inf, math.inf
    return _mean(abs(difference.mean(0))), float(abs(difference).max(initial=0))


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else 0.0
