"""The runner for MLA layers. A request's `k` is its latent, and its `v` is its rotary key."""

import math
from dataclasses import replace
from unittest import mock

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor import parameter
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.prefill.selector import get_mla_prefill_backend
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from .runner import DEVICE, ELEMENTS, REQUESTS, SCALE, Runner, assert_textbook, encode, textbook_attention

HEADS, NOPE, VALUE = 2, 32, 16


def deepseek(rank=512, rope=64):
    sizes = {"kv_lora_rank": rank, "qk_rope_head_dim": rope, "qk_nope_head_dim": NOPE, "v_head_dim": VALUE}
    return {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", **sizes}


def choose_prefill_as_on_a_gpu(config):
    with mock.patch.object(current_platform, "is_cpu", lambda: False):
        return get_mla_prefill_backend(config)


def make_mla_layer(config, **options):
    sizes, dtype = config.model_config.hf_text_config, config.model_config.dtype
    rank, rope = sizes.kv_lora_rank, sizes.qk_rope_head_dim
    with (
        DEVICE,
        set_default_torch_dtype(dtype),
        mock.patch.object(parameter, "get_tensor_model_parallel_rank", lambda: 0),
        mock.patch.object(parameter, "get_tensor_model_parallel_world_size", lambda: 1),
        mock.patch.object(mla_attention, "get_mla_prefill_backend", choose_prefill_as_on_a_gpu),
    ):
        expand = ColumnParallelLinear(rank, HEADS * (NOPE + VALUE), bias=False, disable_tp=True)
        expand.weight.normal_(std=rank**-0.5)
        layer = mla_attention.MLAAttention(
            HEADS, SCALE, NOPE, rope, VALUE, None, rank, expand,
            cache_config=config.cache_config, prefix="layers.0.attn", **options,
        )  # fmt: skip
    expand.quant_method.process_weights_after_loading(expand)
    layer.process_weights_after_loading()
    layer._options = {"per_layer_sliding_window": options.get("sliding_window", math.inf)}
    return layer


def textbook_mla(layer, request):
    """Expand the latent into every head's keys and values, and attend to those."""
    latent, rotary = request.k, request.v
    expanded = (latent[:, 0] @ layer.kv_b_proj.weight.T.to(latent)).unflatten(1, (HEADS, -1))
    k = torch.cat([expanded[..., :NOPE], rotary.expand(-1, HEADS, -1)], dim=-1)
    return textbook_attention(layer, replace(request, k=k, v=expanded[..., NOPE:]))


class MLARunner(Runner):
    def make_spec(self):
        layer = self.layers[0]
        dtype = torch.uint8 if layer.kv_cache_dtype in ELEMENTS else self.dtype
        return MLAAttentionSpec(block_size=self.page, num_kv_heads=1, head_size=layer.head_size, dtype=dtype)

    def draw(self, tokens):
        layer = self.layers[0]
        q = torch.randn(tokens, HEADS, layer.qk_head_dim, device=DEVICE).to(self.dtype)
        latent = torch.randn(tokens, 1, layer.head_size, device=DEVICE).to(self.dtype)
        latent, stored = encode(layer, latent, layer._k_scale)
        return (q, *latent.split([layer.kv_lora_rank, layer.qk_rope_head_dim], dim=-1)), stored

    def prepare(self, shapes, *arguments, **keywords):
        """Only full graphs pad their requests, and those take no prefill."""
        batch = super().prepare(shapes, *arguments, **keywords)
        if batch.common.max_query_len > self.builder.reorder_batch_threshold and len(shapes) < REQUESTS:
            batch.common = batch.common.unpadded(sum(new for new, _ in shapes), len(shapes))
        batch.common.dcp_local_seq_lens = torch.full_like(batch.common.seq_lens, -1)  # Weft derives its own
        return batch

    def forward(self, layer, batch, metadata):
        q, latent, rotary = batch.inputs
        with set_forward_context(metadata, self.config, slot_mapping={layer.layer_name: batch.common.slot_mapping}):
            output = layer(q.unflatten(1, (HEADS, -1)), latent, rotary[:, None], (len(q), HEADS * VALUE))
        return output.unflatten(1, (HEADS, VALUE))

    def check(self, batch, metadata):
        (layer,) = self.layers
        assert_textbook(self.forward(layer, batch, metadata), layer, batch.requests, textbook_mla)
