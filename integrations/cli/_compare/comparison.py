"""How Weft's outcome differs from another backend's. The field names are those of `compare --json`."""

from dataclasses import dataclass
from statistics import fmean

from weft_attn.integrations.cli._compare.tolerance import Error, judge
from weft_attn.integrations.cli._compare.trial import Kernel, Outcome, Reply


@dataclass(frozen=True)
class Agreement:
    prompt_tokens: int
    prefill_error: Error
    decode_error: Error
    first_differing_token: int | None  # counted from 1


@dataclass(frozen=True)
class Performance:
    backend: str
    time_to_first_token_seconds: float
    time_between_tokens_seconds: float
    cache_tokens: int | None


@dataclass(frozen=True)
class Comparison:
    passed: bool
    dtype: str
    tolerance: float  # of `error`
    error: float  # the largest mean
    share_of_tolerance: float  # the largest, so that many good prompts cannot hide a bad one
    prompts: list[Agreement]
    shared_prefix_error: Error | None
    kernels: list[Kernel]
    against: Performance
    weft: Performance


def compare(names: tuple[str, str], theirs: Outcome, ours: Outcome, tolerance: float | None) -> Comparison:
    errors = judge(theirs.runs, ours.runs, tolerance)
    *by_prompt, shared = errors
    prompts = [
        Agreement(len(reply.prompt), prefill, decode, _first_difference(expected, reply))
        for expected, reply, prefill, decode in zip(
            theirs.replies, ours.replies, by_prompt[::2], by_prompt[1::2], strict=True
        )
    ]
    largest, share = max(errors, key=lambda error: error.mean), max(error.share for error in errors)
    return Comparison(
        passed=share <= 1,
        dtype=ours.dtype,
        tolerance=largest.tolerance,
        error=largest.mean,
        share_of_tolerance=share,
        prompts=prompts,
        shared_prefix_error=shared if ours.runs[0].shared else None,
        kernels=ours.kernels,
        against=_performance(names[0], theirs),
        weft=_performance(names[1], ours),
    )


def _first_difference(theirs: Reply, ours: Reply) -> int | None:
    pairs = enumerate(zip(theirs.answer, ours.answer, strict=True), 1)
    return next((number for number, (expected, token) in pairs if token != expected), None)


def _performance(backend: str, outcome: Outcome) -> Performance:
    times = [reply.seconds for reply in outcome.replies]
    first = fmean(seconds[0] for seconds in times)
    between = fmean((seconds[-1] - seconds[0]) / (len(seconds) - 1) for seconds in times)
    return Performance(backend, first, between, outcome.cache_tokens)
