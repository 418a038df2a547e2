"""Takes one cache through its run."""

from typing import TYPE_CHECKING

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._compare.caches.outcome import Load, Outcome, Scores, Speed, Texts, Work
from weft_attn.integrations.cli._compare.caches.prose import PROSE
from weft_attn.integrations.cli._compare.probes import activity, nudge
from weft_attn.integrations.cli._compare.prompts import logbook, quote
from weft_attn.integrations.cli._compare.trial import Trial
from weft_attn.integrations.cli._compare.worker import (
    encode_prompts,
    kernels_between,
    open_vllm,
    room_for_prompt,
    setting_up,
)

if TYPE_CHECKING:
    from weft_attn.integrations.vllm._cli.engine import Engine

_TEXT_TOKENS = {"cuda": 8000, "cpu": 16}
_LARGEST_LOAD = {"cuda": Load(64, 8192), "cpu": Load(2, 28)}
_PASSAGES_AT_ONCE = 256  # each carries all the text before it
_PROMPT_TO_ANSWER = 7  # in the timed batch. The first request decodes all the while that the others are prefilled


def measure(trial: Trial, work: Work | None = None) -> Outcome:
    with setting_up(trial):
        engine = open_vllm(trial)
        texts = work.texts if work else _tokenize(trial, engine)
    with engine:
        at_start = engine.apply(activity)
        runs = [_score(engine, texts, trial.new_tokens)]
        for column in range(1, trial.runs):
            engine.apply(nudge, column)
            runs.append(_score(engine, texts, trial.new_tokens))
            engine.apply(nudge, column)
        kernels = kernels_between(at_start, engine.apply(activity))
        work = work or Work(texts, _choose_load(engine, _LARGEST_LOAD[trial.device]))
        speed = _time(engine, work, trial.new_tokens)
        dtype = str(engine.dtype).removeprefix("torch.")
        return Outcome(dtype, work, engine.cache_tokens(), engine.unquantized_layers, runs, speed, kernels)


def _tokenize(trial: Trial, engine: "Engine") -> Texts:
    if trial.prompts is None:
        length = min(_TEXT_TOKENS[trial.device], room_for_prompt(trial, engine))
        built_in = {"prose": PROSE, "logbook": logbook(entries=length // 10 + 1)}
        texts = {name: encode_prompts(trial, engine, [engine.encode(text)[:length]]) for name, text in built_in.items()}
    else:
        texts = {"prompts": encode_prompts(trial, engine, trial.prompts)}
    if any(max(map(len, prompts)) < 2 for prompts in texts.values()):
        raise CommandError("there is no token to score: a prompt needs two or more, since nothing predicts its first")
    return texts


def _score(engine: "Engine", texts: Texts, length: int) -> Scores:
    """By decoding passages of `length`, each after all the text before it. A prefill need not read the cache."""
    scores: Scores = {name: [] for name in texts}
    for name, prompts in texts.items():
        cuts = [(prompt, start) for prompt in prompts for start in range(1, len(prompt), length)]
        for first in range(0, len(cuts), _PASSAGES_AT_ONCE):
            batch = cuts[first : first + _PASSAGES_AT_ONCE]
            contexts = [prompt[:start] for prompt, start in batch]
            passages = [prompt[start : start + length] for prompt, start in batch]
            scores[name] += (score for passage in engine.score_answers(contexts, passages) for score in passage)
    return scores


def _choose_load(engine: "Engine", largest: Load) -> Load:
    """As much of `largest` as runs at once in this cache, with a tenth to spare so that no request is preempted."""
    capacity = engine.cache_tokens() or 0
    positions = min(filter(None, (engine.max_length, capacity)))
    tokens = min(largest.prompt_tokens, positions * _PROMPT_TO_ANSWER // (_PROMPT_TO_ANSWER + 1))
    fitting = int(0.9 * capacity) // (tokens + _answer_limit(tokens))
    return Load(max(1, min(largest.requests, engine.max_requests, fitting)), tokens)


def _answer_limit(prompt_tokens: int) -> int:
    return max(1, prompt_tokens // _PROMPT_TO_ANSWER)


def _time(engine: "Engine", work: Work, length: int) -> Speed:
    """The decode is timed from the step that ends the last prefill. A figure is None if the batch never got so far."""
    requests, tokens = work.load.requests, work.load.prompt_tokens
    text = [token for prompts in work.texts.values() for prompt in prompts for token in prompt]
    prompts = [quote(text, number / requests, tokens) for number in range(requests)]
    steps = engine.answer_together(prompts, length, _answer_limit(tokens))
    decoding = [(seconds, sum(counts)) for seconds, counts in steps if all(counts)]
    if not decoding:
        return Speed(None, None)
    (start, before), (end, after) = decoding[0], decoding[-1]
    return Speed(requests * tokens / start, (after - before) / (end - start) if after > before else None)
