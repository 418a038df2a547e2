"""Makes the plans' memory count when vLLM sizes its cache, which it may do before it creates the builders."""

import math
from collections import Counter
from collections.abc import Collection, Hashable

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.ubatch_utils import get_num_ubatches

from weft_attn.integrations.vllm._planning import encoders
from weft_attn.integrations.vllm._planning.group import Group, Layer
from weft_attn.integrations.vllm._planning.router import Router


class Reservation:
    """A layer's hold on memory, from vLLM's profiling run until its builder takes the memory over."""

    def __init__(self) -> None:
        self._held: list[object] | None = None

    @property
    def due(self) -> bool:
        """Not after profiling, though vLLM also runs layers without metadata to capture piecewise graphs."""
        return self._held is None

    def make(self, impl: object, config: VllmConfig, device: torch.device, extra_bytes: int = 0) -> None:
        """The first layer of each kind holds a router and `extra_bytes` for each builder that is to come."""
        layers, builders = _led_by(impl, config)
        self._held = [Router(Group(layers, config, config.cache_config.block_size, device)) for _ in range(builders)]
        if builders:
            self._held.append(torch.empty(builders * extra_bytes, dtype=torch.uint8, device=device))

    def make_for_sparse(self, impl: object, config: VllmConfig, device: torch.device, nbytes: int) -> None:
        """Likewise, with no router."""
        self._held = [torch.empty(_led_by(impl, config)[1] * nbytes, dtype=torch.uint8, device=device)]

    def make_for_encoder(self, layer: Layer, config: VllmConfig, device: torch.device) -> None:
        """The first layer of each kind holds a plan for each micro-batch."""
        everything = get_layers_from_vllm_config(config, AttentionLayerBase).values()
        peers = (each for each in everything if not getattr(getattr(each, "impl", None), "has_cache", True))
        first = next((each for each in peers if encoders.kind(each) == encoders.kind(layer)), None)
        builders = get_num_ubatches(config.parallel_config) if first is layer else 0
        self._held = [encoders.make_plan(layer, config, device) for _ in range(builders)]

    def release(self) -> None:
        self._held = []


def _led_by(impl: object, config: VllmConfig) -> tuple[list[Layer], int]:
    """The layers of this one's kind. If it is their first, also the number of builders that they will have."""
    everything = get_layers_from_vllm_config(config, AttentionLayerBase).values()
    kinds = {_kind(layer) for layer in everything if getattr(layer, "impl", None) is impl}
    layers = [layer for layer in everything if _kind(layer) in kinds]
    if not layers or layers[0].impl is not impl:
        return layers, 0
    return layers, math.ceil(len(layers) / _group_size(everything)) * get_num_ubatches(config.parallel_config)


def _retention(layer: Layer) -> Hashable:
    """Layers that differ in this keep their pages for different lengths of time."""
    return layer.get_attn_backend(), getattr(layer, "sliding_window", None)


def _kind(layer: Layer) -> Hashable:
    return _retention(layer), *(getattr(layer, name, None) for name in ("num_heads", "head_size", "kv_cache_dtype"))


def _group_size(layers: Collection[Layer]) -> int:
    """vLLM cuts a hybrid model into groups about as small as its rarest sort of layer. Each has its own builders."""
    counts = Counter(_retention(layer) for layer in layers if not layer.is_draft_layer)
    return min(counts.values(), default=len(layers))
