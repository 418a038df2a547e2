"""A vLLM engine under one attention backend, as `weft-attn compare` drives it."""

import difflib
import itertools
import pkgutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from weft_attn.integrations.vllm._cli.cpu_platform import adapt_flags
from weft_attn.integrations.vllm._cli.diagnosis import plugin_problem
from weft_attn.integrations.vllm._cli.flags import AS_A_SERVER, configure, parse_flags

_SHARED_WEIGHTS = ("ipc_cache", "model_share")  # formats that map the weights of another process
_GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}


class Engine:
    """It is configured when made, so that mistakes show early, and runs within a `with` block."""

    def __init__(
        self, model: str, backend: str, dtype: str, flags: Sequence[str], nudged: bool, cache_dtype: str | None = None
    ) -> None:
        if problem := plugin_problem():
            raise ValueError(problem)
        self._config = _configure(model, backend, dtype, flags, nudged, cache_dtype)
        self._requests = itertools.count()
        self._salt = time.time_ns()  # keeps requests from the keys of other weights and backends, wherever cached
        self.dtype: torch.dtype = self._config.model_config.dtype
        self.vocabulary: int = self._config.model_config.get_vocab_size()
        self.max_length: int | None = self._config.model_config.max_model_len
        self.shares_prefixes: bool = self._config.cache_config.enable_prefix_caching and not current_platform.is_cpu()
        self.max_requests: int = self._config.scheduler_config.max_num_seqs
        self.unquantized_layers: list[str] = list(self._config.cache_config.kv_cache_dtype_skip_layers)

    def encode(self, text: str) -> list[int]:
        if (tokenizer := cached_tokenizer_from_config(self._config.model_config)) is None:
            raise ValueError("with --skip-tokenizer-init, --prompts must give token ids")
        return tokenizer.encode(text)

    def __enter__(self) -> "Engine":
        self._engine = LLMEngine.from_vllm_config(self._config, AS_A_SERVER, disable_log_stats=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.engine_core.shutdown()

    def cache_tokens(self) -> int | None:
        return self._config.cache_config.kv_cache_size_tokens

    def answer(self, prompt: list[int], length: int) -> tuple[list[int], list[float]]:
        sampling = SamplingParams(
            max_tokens=length, skip_reading_prefix_cache=True, output_kind=RequestOutputKind.DELTA, **_GREEDY
        )
        start, tokens, seconds = time.perf_counter(), [], []
        for output in self._run([(prompt, sampling)]):
            tokens += output.outputs[0].token_ids
            seconds += [time.perf_counter() - start] * len(output.outputs[0].token_ids)
        return tokens, seconds

    def answer_together(self, prompts: list[list[int]], length: int, limit: int) -> list[tuple[float, list[int]]]:
        """After each step, the seconds so far and the tokens that each request has. Nothing is shared or cached.

        It ends once every request has `length` tokens, or once one has `limit`.
        """
        sampling = SamplingParams(
            max_tokens=limit, skip_reading_prefix_cache=True, output_kind=RequestOutputKind.DELTA, **_GREEDY
        )
        start, steps, counts = time.perf_counter(), [], Counter[str]()
        names = self._add((prompt, sampling) for prompt in prompts)
        while min(counts[name] for name in names) < length:
            if outputs := self._engine.step():
                counts.update({output.request_id: len(output.outputs[0].token_ids) for output in outputs})
                steps.append((time.perf_counter() - start, [counts[name] for name in names]))
            if any(output.finished for output in outputs):
                break
        self._engine.abort_request(names)
        return steps

    def score_prompt(self, prompt: list[int]) -> list[float]:
        (output,) = self._finish([(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0, **_GREEDY))])
        return _logprobs(prompt[1:], output.prompt_logprobs[1:])

    def score_answers(self, prompts: list[list[int]], answers: list[list[int]]) -> list[list[float]]:
        """All at once and with the prefix cache, so that batches mix as they do in a server."""
        samplings = (
            SamplingParams(max_tokens=len(answer), logprobs=0, trace_decode_token_ids=answer, **_GREEDY)
            for answer in answers
        )
        outputs = self._finish(zip(prompts, samplings, strict=True))
        return [_logprobs(answer, output.outputs[0].logprobs) for answer, output in zip(answers, outputs, strict=True)]

    def apply(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        name = f"{function.__module__}:{function.__name__}"
        self._salt += 1
        return self._engine.collective_rpc(WorkerExtension.weft_apply.__name__, args=(name, *arguments))

    def _add(self, requests: Iterable[tuple[list[int], SamplingParams]]) -> list[str]:
        names = []
        for prompt, sampling in requests:
            names.append(str(next(self._requests)))
            tokens = {"type": "token", "prompt_token_ids": prompt, "cache_salt": str(self._salt)}
            self._engine.add_request(names[-1], tokens, sampling)
        return names

    def _run(self, requests: Iterable[tuple[list[int], SamplingParams]]) -> Iterator[Any]:
        self._add(requests)
        while self._engine.has_unfinished_requests():
            yield from self._engine.step()

    def _finish(self, requests: Iterable[tuple[list[int], SamplingParams]]) -> list[Any]:
        finished = (output for output in self._run(requests) if output.finished)
        return sorted(finished, key=lambda output: int(output.request_id))


class WorkerExtension:
    """vLLM mixes this into its workers. It sends them no functions, so one goes by its name."""

    def weft_apply(self: Any, function: str, *arguments: object) -> Any:
        return pkgutil.resolve_name(function)(self.get_model(), *arguments)


def _configure(model: str, backend: str, dtype: str, flags: Sequence[str], nudged: bool, cache: str | None) -> Any:
    parsed = parse_flags(model, [f"--dtype={dtype}", *flags])
    if parsed.attention_backend is not None or parsed.attention_config.backend is not None:
        reason = "every cache runs on Weft" if cache else "give it to --against"
        raise ValueError(f"leave the attention backend out of vLLM's flags: {reason}")
    if cache and parsed.kv_cache_dtype != "auto":
        raise ValueError("leave --kv-cache-dtype out of vLLM's flags: name every cache before the --")
    if parsed.data_parallel_size > 1:
        raise ValueError("one replica is enough to compare: leave out --data-parallel-size")
    if nudged and parsed.load_format in _SHARED_WEIGHTS:
        raise ValueError(f"measuring noise changes weights, which --load-format {parsed.load_format} shares: omit it")
    if backend not in (backends := ["AUTO", *AttentionBackendEnum.__members__]):
        nearest = difflib.get_close_matches(backend, backends, cutoff=0)
        raise ValueError(f"vLLM has no such backend; the nearest are {', '.join(nearest)}")
    parsed.attention_backend, parsed.enable_trace_replay = backend, True
    parsed.worker_extension_cls = f"{__name__}.{WorkerExtension.__name__}"
    parsed.logprobs_mode, parsed.stream_interval = "raw_logprobs", 1
    if current_platform.is_cpu():
        adapt_flags(parsed)
    if cache:
        parsed.kv_cache_dtype = _unquantized(parsed) if cache == "auto" else cache
    config = configure(parsed)
    if config.model_config.runner_type != "generate":
        raise ValueError("it is not a model that generates text")
    if current_platform.is_cpu() and hasattr(config.model_config.hf_text_config, "index_topk"):
        raise ValueError("vLLM's own backends for sparse attention all need a GPU: compare this model on one")
    return config


def _unquantized(parsed: Any) -> str:
    """The model's dtype by its name, since under "auto" a checkpoint can ask for a quantised cache."""
    dtype = EngineArgs.from_cli_args(parsed).create_model_config().dtype
    return {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(dtype, "auto")  # vLLM has no name for float32


def _logprobs(tokens: list[int], candidates: Iterable[Any]) -> list[float]:
    return [scored[token].logprob for token, scored in zip(tokens, candidates, strict=True)]
