"""Greedy generation from a named model, for the command line."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

from weft_attn.integrations._errors import CommandError, blamed_on


class Prompt:
    """A prompt for one model, which each attention implementation can answer in turn."""

    def __init__(self, model: str, text: str, max_new_tokens: int) -> None:
        with blamed_on(f"cannot load {model}"):
            config = AutoConfig.from_pretrained(model, trust_remote_code=False)
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        self._model = model
        self._max_new_tokens = max_new_tokens
        self._tokens = self._encode(text)
        if not self._tokens:
            raise CommandError(f"the tokenizer of {model} finds no tokens in the prompt")
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        if limit and len(self._tokens) + max_new_tokens > limit:
            raise CommandError(
                f"the prompt's {len(self._tokens)} tokens and an answer of {max_new_tokens} do not fit "
                f"the {limit} positions of {model}"
            )

    def load(self, implementation: str, device: str) -> torch.nn.Module:
        """The model in float32. In half precision, rounding alone makes two right implementations diverge."""
        with blamed_on(f"cannot load {self._model} with attn_implementation={implementation!r}"):
            model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(
                self._model, attn_implementation=implementation, dtype=torch.float32, trust_remote_code=False
            )
            return model.to(device)

    def answer(self, model: Any, on_token: Callable[[], None] = lambda: None) -> list[int]:
        """The tokens that a model from `load` adds to the prompt."""
        tokens = torch.tensor([self._tokens], device=model.device)
        with blamed_on(f"cannot run {self._model}", (NotImplementedError, ValueError, torch.OutOfMemoryError)):
            output = model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=self._max_new_tokens,
                do_sample=False,
                num_beams=1,
                disable_compile=True,
                return_dict_in_generate=True,
                streamer=NewTokens(on_token),
            )
        return output.sequences[0, len(self._tokens) :].tolist()

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _encode(self, text: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode(text)
        chat = [{"role": "user", "content": text}]
        return self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


class NewTokens(BaseStreamer):
    """Calls a function after each generated token."""

    def __init__(self, on_token: Callable[[], None]) -> None:
        self._on_token = on_token
        self._past_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self._past_prompt:
            self._on_token()
        self._past_prompt = True

    def end(self) -> None:
        self._past_prompt = False
