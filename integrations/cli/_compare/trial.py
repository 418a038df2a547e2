"""One backend's turn in a comparison: what it is asked, and what it gives."""

from dataclasses import dataclass
from typing import Literal

from weft_attn.integrations.cli._compare.prompts import Prompt


@dataclass(frozen=True)
class Trial:
    framework: Literal["transformers", "vLLM"]
    backend: str
    model: str
    dtype: str
    device: str
    flags: list[str]  # vLLM's
    prompts: list[Prompt] | None  # None for the built-in ones
    new_tokens: int
    runs: int = 1  # of the scores. In each after the first, other weights are off by their last bit
    with_control: bool = False
    kv_cache_dtype: str | None = None  # None leaves it to the flags, and "auto" is the model's dtype


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    answer: list[int]
    seconds: list[float]  # from the request to each token of the answer


@dataclass(frozen=True)
class Scores:
    """Log-probabilities of tokens that depend on the prompts alone, and so are the same for every backend."""

    prefills: list[list[float]]  # of each prompt's tokens after its first
    decodes: list[list[float]]  # of a passage that is quoted after each prompt
    shared: list[float]  # of the passages that a batch quotes after one prefix, if the framework can share it


@dataclass(frozen=True)
class Kernel:
    kernel: str
    tier: str
    launches: int
    shared_prefix_saved_bytes: int


@dataclass(frozen=True)
class Outcome:
    dtype: str
    cache_tokens: int | None
    replies: list[Reply]
    kernels: list[Kernel]  # Weft's that ran after start-up
    runs: list[Scores]
    control: Scores | None = None  # the first run, but its decodes attended to other prompts, so it must differ
