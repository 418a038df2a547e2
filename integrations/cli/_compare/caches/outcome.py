"""What one cache's run gives."""

from dataclasses import dataclass

from weft_attn.integrations.cli._compare.trial import Kernel

Texts = dict[str, list[list[int]]]  # the prompts that are reported together, by name
Scores = dict[str, list[float]]  # the log-probability of each of their tokens but a prompt's first


@dataclass(frozen=True)
class Load:
    """The batch that is timed."""

    requests: int
    prompt_tokens: int  # of each


@dataclass(frozen=True)
class Work:
    """The first run chooses it, and the others repeat it."""

    texts: Texts
    load: Load


@dataclass(frozen=True)
class Speed:
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None


@dataclass(frozen=True)
class Outcome:
    dtype: str  # the model's
    work: Work
    cache_tokens: int | None
    unquantized_layers: list[str]
    runs: list[Scores]  # in each after the first, some weights are off by their last bit
    speed: Speed
    kernels: list[Kernel]
