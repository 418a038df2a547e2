"""Takes one backend through its trial."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import torch

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._compare.probes import activity, nudge
from weft_attn.integrations.cli._compare.prompts import Prompt, logbook, quote
from weft_attn.integrations.cli._compare.trial import Kernel, Outcome, Reply, Scores, Trial
from weft_attn.integrations.cli._output import one_line

if TYPE_CHECKING:
    from weft_attn.integrations.vllm._cli.engine import Engine as VllmEngine

_BUILT_IN_LENGTHS = {"cuda": (50, 300, 1500, 4000), "cpu": (40,)}
# So many requests share so long a prefix. With one KV head of 64 in FP8, that saves 32 MB, and an H100 asks for 17.
_SHARERS, _SHARED_TOKENS = 64, 4000


class Engine(Protocol):
    """A model in its framework. Only `encode` works outside a `with` block."""

    dtype: torch.dtype
    vocabulary: int
    max_length: int | None
    shares_prefixes: bool

    def encode(self, text: str) -> list[int]: ...

    def __enter__(self) -> "Engine": ...

    def __exit__(self, *_: object) -> None: ...

    def cache_tokens(self) -> int | None: ...

    def answer(self, prompt: list[int], length: int) -> tuple[list[int], list[float]]:
        """The greedy answer from an empty cache, and the seconds until each of its tokens."""

    def score_prompt(self, prompt: list[int]) -> list[float]:
        """The log-probabilities of `prompt[1:]`, from a prefill."""

    def score_answers(self, prompts: list[list[int]], answers: list[list[int]]) -> list[list[float]]:
        """The log-probabilities of the answers, from a decode of each token."""

    def apply(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """`function(model, *arguments)` from each process that holds the model. Cached keys are forgotten."""


@contextmanager
def setting_up(trial: Trial) -> Iterator[None]:
    """Turns what fails before the engine starts into a message."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:  # the hub, the files and the flags each fail with types of their own
        raise CommandError(f"cannot run {trial.model} with {trial.backend}: {one_line(error)}") from error


def measure(trial: Trial) -> Outcome:
    with setting_up(trial):
        engine = _open(trial)
        prompts = _tokenize(trial, engine)
    with engine:
        at_start = engine.apply(activity)
        for prompt in prompts * (trial.device == "cuda"):  # a warm-up
            engine.answer(prompt, trial.new_tokens)
        replies = [Reply(prompt, *engine.answer(prompt, trial.new_tokens)) for prompt in prompts]
        first = _score(engine, prompts, trial.new_tokens)
        kernels = kernels_between(at_start, engine.apply(activity))
        nudged = [_score_nudged(engine, prompts, trial.new_tokens, run) for run in range(1, trial.runs)]
        control = _control(engine, prompts, trial.new_tokens, first) if trial.with_control else None
        dtype = str(engine.dtype).removeprefix("torch.")
        return Outcome(dtype, engine.cache_tokens(), replies, kernels, [first, *nudged], control)


def _score(engine: Engine, prompts: list[list[int]], length: int) -> Scores:
    """The prefills come first, and leave the prompts in the prefix cache."""
    prefills = [engine.score_prompt(prompt) for prompt in prompts]
    decodes = engine.score_answers(prompts, [quote(prompt, 0.5, length) for prompt in prompts])
    if not engine.shares_prefixes:
        return Scores(prefills, decodes, [])
    prefix = max(prompts, key=len)[:_SHARED_TOKENS]
    passages = [quote(prefix, number / _SHARERS, length) for number in range(_SHARERS)]
    shared = engine.score_answers([prefix] * _SHARERS, passages)
    return Scores(prefills, decodes, [score for passage in shared for score in passage])


def _score_nudged(engine: Engine, prompts: list[list[int]], length: int, column: int) -> Scores:
    engine.apply(nudge, column)
    scores = _score(engine, prompts, length)
    engine.apply(nudge, column)
    return scores


def _control(engine: Engine, prompts: list[list[int]], length: int, scores: Scores) -> Scores:
    """A passage's first token keeps its score, since the prompt reaches it without attention too."""
    others = [[(token + 1) % engine.vocabulary for token in prompt] for prompt in prompts]
    decodes = engine.score_answers(others, [quote(prompt, 0.5, length) for prompt in prompts])
    pairs = zip(scores.decodes, decodes, strict=True)
    return replace(scores, decodes=[right[:1] + wrong[1:] for right, wrong in pairs])


def kernels_between(before: list[Any], after: list[Any]) -> list[Kernel]:
    """Summed over the processes."""
    launches: Counter[tuple[str, str]] = Counter()
    saved: Counter[tuple[str, str]] = Counter()
    for sign, processes in (-1, before), (1, after):
        for kernel, tier, count, size in (row for rows in processes for row in rows):
            launches[kernel, tier] += sign * count
            saved[kernel, tier] += sign * size
    return [Kernel(*series, count, saved[series]) for series, count in sorted(launches.items()) if count]


def _open(trial: Trial) -> Engine:
    if trial.framework == "transformers":
        from weft_attn.integrations.transformers._cli.engine import Engine as TransformersEngine

        return TransformersEngine(trial.model, trial.backend, trial.dtype, trial.device)
    return open_vllm(trial)


def open_vllm(trial: Trial) -> "VllmEngine":
    if trial.device == "cpu":
        from weft_attn.integrations.vllm._cli.cpu_platform import install_platform

        install_platform()
    from weft_attn.integrations.vllm._cli.engine import Engine as VllmEngine

    return VllmEngine(trial.model, trial.backend, trial.dtype, trial.flags, trial.runs > 1, trial.kv_cache_dtype)


def room_for_prompt(trial: Trial, engine: Engine) -> int:
    room = (engine.max_length or sys.maxsize) - trial.new_tokens
    if room < 1:
        raise CommandError(f"--max-tokens leaves no room for a prompt in the model's {engine.max_length} positions")
    return room


def _tokenize(trial: Trial, engine: Engine) -> list[list[int]]:
    prompts = trial.prompts
    if prompts is None:
        lengths = sorted({min(length, room_for_prompt(trial, engine)) for length in _BUILT_IN_LENGTHS[trial.device]})
        tokens = engine.encode(logbook(entries=lengths[-1] // 10 + 1))
        prompts = [tokens[:length] for length in lengths]
    return encode_prompts(trial, engine, prompts)


def encode_prompts(trial: Trial, engine: Engine, prompts: Sequence[Prompt]) -> list[list[int]]:
    room = room_for_prompt(trial, engine)
    encoded = [engine.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    for number, tokens in enumerate(encoded, 1):
        if not tokens:
            raise CommandError(f"prompt {number} has no tokens. A model with no tokenizer needs --prompts of token ids")
        if len(tokens) > room:
            raise CommandError(
                f"the {len(tokens):,} tokens of prompt {number} and an answer of {trial.new_tokens} do not fit "
                f"the model's {engine.max_length:,} positions"
            )
        if unknown := [token for token in tokens if not 0 <= token < engine.vocabulary]:
            raise CommandError(
                f"prompt {number} has the token {unknown[0]}, but the model's go from 0 to {engine.vocabulary - 1}"
            )
    return encoded
