"""What the plans of a group of layers must provide for, read from vLLM's layers and configuration."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
from vllm.v1.attention.backend import AttentionType, max_decode_query_len

import weft_attn
from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.vllm._planning.shards import Shard

Layer = Any  # vLLM's Attention or MLAAttention, or a model's own stand-in for one


class Mask(Enum):
    CAUSAL = auto()
    BIDIRECTIONAL = auto()
    SPANS = auto()  # causality that differs by request, or keys that are sharded
    IMAGES = auto()  # spans too, widened to the image that a row lies in


class Group:
    """Layers of one shape. Their windows differ if vLLM runs without its hybrid cache manager."""

    def __init__(
        self, layers: Sequence[Layer], config: VllmConfig, page_size: int, device: torch.device, sharded: bool = True
    ) -> None:
        self.layers, self.device = layers, device
        impl = layers[0].impl
        self.shard = Shard()
        if sharded:
            self.shard = Shard(impl.dcp_rank, impl.dcp_world_size, config.parallel_config.cp_kv_cache_interleave_size)
        self.shape = impl.cache_shape(layers[0])._replace(heads=impl.num_heads * self.shard.ranks, page_size=page_size)
        self.windows = list(dict.fromkeys(layer.impl.sliding_window for layer in layers))
        self.takes_images: bool = config.model_config.is_mm_prefix_lm
        self.batch_invariant: bool = batch_invariant()
        self.decode_length: int = max(max_decode_query_len(config), 1 + config.num_speculative_tokens)  # or a canvas
        limits = [layer.impl.max_query_length for layer in layers]
        self.max_query_length: int | None = None if None in limits else max(self.decode_length, *limits)
        self.max_tokens: int = config.scheduler_config.max_num_batched_tokens
        self.max_requests: int = config.scheduler_config.max_num_seqs
        if chunk := getattr(layers[0], "attention_chunk_size", None):
            # Chunked local attention reaches us as one request for each chunk that a query touches.
            self.max_requests = 2 * self.max_requests + self.max_tokens // chunk
        self.masks = list(dict.fromkeys(mask for layer in layers for mask in self._masks(layer, config)))

    def plan(self, causal: bool, window: int | None, decoding: bool) -> weft_attn.Plan:
        return weft_attn.Plan(
            **self.shape._asdict(),
            device=self.device,
            max_requests=self.max_requests,
            max_tokens=self.max_tokens,
            causal=causal,
            window=None if window is None else (window - 1, 0 if causal else window - 1),
            max_query_length=self.decode_length if decoding else self.max_query_length,
            batch_invariant=self.batch_invariant,
            auto_update=False,  # the router updates it each step
        )

    def _masks(self, layer: Layer, config: VllmConfig) -> list[Mask]:
        """Those that the layer's steps are known to bring."""
        if config.model_config.is_diffusion:
            masks = [Mask.SPANS]
        elif layer.impl.attn_type == AttentionType.ENCODER_DECODER or isinstance(layer, PrefillPrefixLMAttention):
            masks = [Mask.BIDIRECTIONAL]
        else:
            masks = [Mask.CAUSAL, Mask.BIDIRECTIONAL] if layer.impl.may_be_non_causal(layer) else [Mask.CAUSAL]
        if self.shard.ranks > 1:
            masks.append(Mask.SPANS)
        if self.takes_images and getattr(layer, "use_mm_prefix", False):
            masks.append(Mask.IMAGES)
        return masks
