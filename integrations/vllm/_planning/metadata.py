"""What the builder hands to the layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadata

import weft_attn
from weft_attn._host.ragged_plan import RaggedPlan
from weft_attn.integrations.vllm._contract import Frozen
from weft_attn.integrations.vllm._planning.group import Layer

Images: TypeAlias = list[tuple[int, int, int]]  # (request, first position, last position)


class Route(ABC):
    decoding: bool  # it takes decode and speculative requests alone

    @abstractmethod
    def update(self, step: "WeftMetadata") -> None:
        """Plan a step. Unless it has images, a graph can capture this."""

    @abstractmethod
    def select(self, layer: Layer, query: Tensor) -> tuple[weft_attn.Plan, tuple[Tensor, Tensor] | None]:
        """A layer's plan, and its key spans."""


@dataclass
class WeftMetadata(Frozen, AttentionMetadata):
    """One step. vLLM subclasses this, and reads and assigns fields by the names that its own backends use."""

    assignable = frozenset(
        {"key_lengths", "sharded", "images", "route", "mm_prefix_range", "encoder_plans"}  # by the builder
        | {"slot_mapping", "make_virtual_batches_block_table", "logits_indices_padded", "num_logits_indices"}  # by vLLM
    )

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    causal: bool | Tensor
    key_lengths: Tensor  # of the keys in this rank's cache: `seq_lens`, unless the context is sharded
    sharded: bool = False
    images: Images | None = None
    route: Route | None = None  # encoders have none
    encoder_plans: dict[str, RaggedPlan] | None = None  # by layer
    # If set, it replaces `route` in layers with `use_mm_prefix`. vLLM 0.35's Gemma 4 opts out by clearing this name.
    mm_prefix_range: Route | None = None
