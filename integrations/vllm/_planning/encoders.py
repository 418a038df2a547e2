"""Encoder layers have no cache and no route. Those of one shape and window share a plan for their ragged batch."""

from collections.abc import Sequence

import torch
from vllm.config import VllmConfig

from weft_attn._host.kernels import Shape
from weft_attn._host.ragged_plan import RaggedPlan
from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.vllm._planning.group import Layer


def kind(layer: Layer) -> tuple[Shape, int | None]:
    return layer.impl.cache_shape(layer)._replace(page_size=None), layer.impl.sliding_window


def make_plan(layer: Layer, config: VllmConfig, device: torch.device) -> RaggedPlan:
    (shape, window), limits = kind(layer), config.scheduler_config
    return RaggedPlan(
        shape, device, limits.max_num_seqs, limits.max_num_batched_tokens,
        window=None if window is None else (window - 1, window - 1), batch_invariant=batch_invariant(),
    )  # fmt: skip


def make_plans(layers: Sequence[Layer], config: VllmConfig, device: torch.device) -> dict[str, RaggedPlan]:
    """By the layers' names."""
    examples = {kind(layer): layer for layer in layers}
    plans = {each: make_plan(layer, config, device) for each, layer in examples.items()}
    return {layer.layer_name: plans[kind(layer)] for layer in layers}
