"""How each cache's outcome differs from the unquantised one's. The field names are those of the JSON."""

import math
from dataclasses import dataclass

import numpy as np

from weft_attn.integrations.cli._compare.caches.outcome import Outcome, Scores
from weft_attn.integrations.cli._compare.trial import Kernel


@dataclass(frozen=True)
class Loss:
    """On one text. A log-probability that is not finite makes the figures so too."""

    tokens: int
    perplexity: float
    perplexity_change: float  # as a share of the baseline's
    standard_error: float  # of that
    mean_error: float  # of the absolute differences of log-probabilities, in nats
    max_error: float


@dataclass(frozen=True)
class Cache:
    kv_cache_dtype: str
    loss: dict[str, Loss]
    cache_tokens: int | None
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None
    unquantized_layers: list[str]
    kernels: list[Kernel]

    def passes(self, tolerance: float | None) -> bool:
        errors = (loss.mean_error for loss in self.loss.values())
        return all(math.isfinite(error) and (tolerance is None or error <= tolerance) for error in errors)


def describe(name: str, outcome: Outcome, baseline: Outcome) -> Cache:
    return Cache(
        kv_cache_dtype=name,
        loss=losses(baseline.runs[0], outcome.runs[0]),
        cache_tokens=outcome.cache_tokens,
        prefill_tokens_per_second=outcome.speed.prefill_tokens_per_second,
        decode_tokens_per_second=outcome.speed.decode_tokens_per_second,
        unquantized_layers=outcome.unquantized_layers,
        kernels=outcome.kernels,
    )


def losses(expected: Scores, scores: Scores) -> dict[str, Loss]:
    return {name: _loss(np.array(expected[name]), np.array(scores[name])) for name in expected}


@np.errstate(all="ignore")
def _loss(expected: np.ndarray, scores: np.ndarray) -> Loss:
    drops = expected - scores
    ratio = np.exp(drops.mean())
    spread = drops.std(ddof=1) / math.sqrt(len(drops)) if len(drops) > 1 else math.nan
    figures = np.exp(-scores.mean()), ratio - 1, ratio * spread, abs(drops).mean(), abs(drops).max()
    return Loss(len(scores), *map(float, figures))
