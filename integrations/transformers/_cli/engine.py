"""A model under one attention implementation, as `weft-attn compare` drives it."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self
from unittest.mock import Mock

import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
)

from weft_attn.integrations.transformers._cli.generation import NewTokens

_SCORED_AT_ONCE = 256  # float32 logits of a whole prompt can take gigabytes


class Engine:
    shares_prefixes = False

    def __init__(self, model: str, implementation: str, dtype: str, device: str) -> None:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
        self.vocabulary: int = config.vocab_size
        self.max_length: int | None = getattr(config, "max_position_embeddings", None)
        self._name = model
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            model, attn_implementation=implementation, dtype=dtype, trust_remote_code=False
        )
        loaded.generation_config = GenerationConfig()  # greedy, with no penalties and no end token
        self._model = loaded.to(device).requires_grad_(False)
        self.dtype: torch.dtype = loaded.dtype
        if implementation == "weft" and not self._calls_weft():
            raise ValueError("it does not attend through transformers' AttentionInterface, so Weft would not run")

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        del self._model

    def cache_tokens(self) -> None:
        """The cache grows as needed, and has no capacity."""

    def answer(self, prompt: list[int], length: int) -> tuple[list[int], list[float]]:
        start, seconds = time.perf_counter(), []
        tokens = self._generate(prompt, length, streamer=NewTokens(lambda: seconds.append(time.perf_counter() - start)))
        return tokens, seconds

    def score_prompt(self, prompt: list[int]) -> list[float]:
        tokens = torch.tensor(prompt, device=self._model.device)
        logits = self._model(tokens[None], use_cache=False).logits[0, :-1]
        parts = zip(logits.split(_SCORED_AT_ONCE), tokens[1:, None].split(_SCORED_AT_ONCE), strict=True)
        return torch.cat([part.float().log_softmax(-1).gather(1, chosen)[:, 0] for part, chosen in parts]).tolist()

    def score_answers(self, prompts: list[list[int]], answers: list[list[int]]) -> list[list[float]]:
        processors = [_ForcedTokens(answer) for answer in answers]
        for prompt, processor in zip(prompts, processors, strict=True):
            self._generate(prompt, len(processor.tokens), logits_processor=LogitsProcessorList([processor]))
        return [processor.logprobs for processor in processors]

    def apply(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        return [function(self._model, *arguments)]

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)

    def _calls_weft(self) -> bool:
        attend = AttentionInterface()["weft"]
        AttentionInterface.register("weft", spy := Mock(wraps=attend))
        try:
            self.score_prompt([0, 0])
        finally:
            AttentionInterface.register("weft", attend)
        return spy.called

    def _generate(self, prompt: list[int], length: int, **hooks: object) -> list[int]:
        tokens = torch.tensor([prompt], device=self._model.device)
        output = self._model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=length, **hooks)
        return output[0, len(prompt) :].tolist()


class _ForcedTokens(LogitsProcessor):
    """Teacher forcing: makes the model say the given tokens, and notes how likely it found each."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.logprobs: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        token = self.tokens[len(self.logprobs)]
        self.logprobs.append(scores[0].log_softmax(-1)[token].item())
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token] = 0
        return forced
