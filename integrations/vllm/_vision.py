"""Takes over the layers of vision encoders, where Weft is faster than vLLM's own choice.

vLLM never asks the selected backend for these layers. Its registry of custom ops could replace their class, but has to
be filled before any backend is known, and then no other plugin can. So Weft joins the step that follows the loading of
weights, and does that only in a process that has asked for its backend.
"""

import functools
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import weft_attn
from weft_attn._host.kernels import Shape, explain, make_shape, runs_kernels
from weft_attn._host.offsets import even_offsets
from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.vllm._planning import warm_up
from weft_attn.integrations.vllm._versions import NAME

_HEAD_SIZES = 64, 72, 80

_reasons: WeakKeyDictionary[MMEncoderAttention, str | None] = WeakKeyDictionary()  # why each layer stays with vLLM


@functools.cache
def install() -> None:
    after_loading = MMEncoderAttention.process_weights_after_loading

    @functools.wraps(after_loading)
    def offer_to_weft(layer: MMEncoderAttention, *arguments: Any, **keywords: Any) -> None:
        after_loading(layer, *arguments, **keywords)
        config = get_current_vllm_config_or_none()
        if config and config.attention_config.backend is AttentionBackendEnum[NAME] and layer not in _reasons:
            _consider(layer, config)

    MMEncoderAttention.process_weights_after_loading = offer_to_weft


def count_layers() -> tuple[int, Counter[str]]:
    """Those on Weft, and the others by the reason."""
    reasons = list(_reasons.values())
    return reasons.count(None), Counter(filter(None, reasons))


def _consider(layer: MMEncoderAttention, config: VllmConfig) -> None:
    _reasons[layer] = _reason_to_leave(layer, config)
    if _reasons[layer] is None:
        layer._forward_method = attention = EncoderAttention(layer, config)
        warm_up.add(attention)


def _reason_to_leave(layer: MMEncoderAttention, config: VllmConfig) -> str | None:
    multimodal = config.model_config.multimodal_config
    if type(layer) is not MMEncoderAttention:
        return f"the model or a plugin gives them the class {type(layer).__name__}"
    if multimodal and multimodal.mm_encoder_attn_backend is not None:
        return "the model or --mm-encoder-attn-backend names their backend"
    if layer.fp8_enabled or layer.attn_backend is AttentionBackendEnum.FLASHINFER:  # whose offsets count elements
        return "they run in FP8 or on FlashInfer"
    if batch_invariant():
        return "batch-invariant mode is on"
    if layer.head_size not in _HEAD_SIZES:
        return f"Weft is not known to be faster at head size {layer.head_size}"
    if not _gets_hopper_kernel(_shape(layer), config.device_config.device):
        return "this GPU, dtype or setting rules out Weft's Hopper kernel"
    return None


def _shape(layer: MMEncoderAttention) -> Shape:
    dim, dtype = layer.head_size, layer.dtype
    return make_shape(layer.num_heads, layer.num_kv_heads, dim, dim, dtype, dtype, None)


def _gets_hopper_kernel(shape: Shape, device: torch.device) -> bool:
    return runs_kernels(device) and explain(shape, weft_attn.Chip.of(device), "prefill").tier == "hopper"


class EncoderAttention:
    """A layer's forward pass. Every batch runs as a ragged one, whose kernels do not depend on its sizes."""

    def __init__(self, layer: MMEncoderAttention, config: VllmConfig) -> None:
        self._shape, self._scale, self._device = _shape(layer), layer.scale, config.device_config.device
        self._in_graphs = config.compilation_config.cudagraph_mm_encoder

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | None = None, sequence_lengths: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Inputs are [batch, tokens, heads, dim], or have the last two axes merged."""
        heads, kv_heads = self._shape.heads, self._shape.kv_heads
        q, k, v = self._packed(query, heads), self._packed(key, kv_heads), self._packed(value, kv_heads)
        if cu_seqlens is None:
            items, queries, keys = *query.shape[:2], key.shape[1]
            offsets = even_offsets(items, queries, query)
            key_offsets = offsets if keys == queries else even_offsets(items, keys, query)
        elif self._in_graphs:
            offsets = key_offsets = cu_seqlens.cummax(0).values  # vLLM pads some of a graph's offsets with zeros
        else:
            offsets = key_offsets = cu_seqlens
        out: Tensor = weft_attn.ragged_attention(q, k, v, offsets, key_offsets, scale=self._scale)
        return out.view(query.shape)

    def run_empty_steps(self) -> None:
        shape, zeros = self._shape, functools.partial(torch.zeros, device=self._device)
        sizes = ((1, warm_up.ROWS, heads, shape.head_dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
        q, k, v = (zeros(size, dtype=shape.dtype) for size in sizes)
        self(q, k, v, zeros(2, dtype=torch.int32))

    def _packed(self, x: Tensor, heads: int) -> Tensor:
        """Triton compiles in which strides 16 divides. A slice of a fused projection is like warm-up's in that."""
        dim = self._shape.head_dim
        x = x.reshape(-1, heads, dim)
        is_warm = x.stride()[1:] == (dim, 1) and (x.stride(0) - heads * dim) % 16 == 0
        return x if is_warm else x.clone(memory_format=torch.contiguous_format)
