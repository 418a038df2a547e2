"""What dense and sparse MLA layers share: they write the latent to the cache, and expand it for a dense prefill."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl

import weft_attn
from weft_attn._host.compiling import in_dry_run
from weft_attn._host.kernels import MAX_MLA_QUERIES, Shape, make_shape
from weft_attn._host.ragged_plan import RaggedPlan
from weft_attn.integrations.vllm import _contract
from weft_attn.integrations.vllm._mla.keys import PrefillKeys, locate_keys, widest_word
from weft_attn.integrations.vllm._mla.prefill import WeftMLAPrefill
from weft_attn.integrations.vllm._planning.group import Layer
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata

# For DeepSeek's sizes, expanding the context takes more arithmetic than it saves up to about 170 queries.
MAX_MQA_QUERIES = min(170, MAX_MLA_QUERIES)
SIZES = "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim"
_PLANNED_CHUNKS = 8  # of context in a step. With more, each layer plans the last of these and the rest


class LatentImpl(MLACommonBaseImpl):
    supports_pcp = False
    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    never_expands: bool
    _config: VllmConfig
    _dtype: torch.dtype
    _element: torch.dtype | None  # of the cache, unless it is the model's own

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # says that k_scale is 1
        **unknown: object,
    ) -> None:
        _contract.check_arguments(unknown)
        if not kv_cache.numel():
            return
        if self._element == torch.uint8:  # fp8_ds_mla's rows, which vLLM's own writer packs
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale, skip_scale)
            return
        slots = slot_mapping.flatten()
        latent = kv_c_normed[: len(slots), None]
        # The writer takes two parts: the latent and its rotary key, or else the latent's halves.
        parts = (latent, k_pe[: len(slots)].flatten(1)[:, None]) if self.qk_rope_head_dim else latent.chunk(2, -1)
        caches = self._pages(kv_cache).split([part.shape[-1] for part in parts], dim=-1)
        scale = None if self._element is None else k_scale
        weft_attn.write_cache(parts[0], parts[1], caches[0], caches[1], slots, scale, scale)

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
        **unknown: object,
    ) -> None:
        """vLLM attends to the new tokens and to the context apart, and merges. One pass saves half the launches."""
        _contract.check_arguments(unknown)
        cache, keys = kv_c_and_k_pe_cache, attn_metadata.prefill_keys
        if keys is None or output_scale is not None:
            super().forward_mha(q, kv_c_normed, k_pe, cache, attn_metadata, k_scale, output, output_scale)
            return
        (k, v), prefill = self._expand(keys, cache), attn_metadata.prefill
        out = output.view(-1, self.num_heads, self.v_head_dim)
        prefill.prefill_backend.plan.attend(q, k, v, prefill.query_start_loc, keys.offsets, scale=self.scale, out=out)

    def make_prefill_plans(self, device: torch.device) -> tuple[RaggedPlan, RaggedPlan]:
        """For the new tokens, and for the chunks of their context."""
        limits, shape = self._config.scheduler_config, self._expanded_shape()
        requests, tokens = limits.max_num_seqs, limits.max_num_batched_tokens
        prefills = min(requests, 1 + tokens // MAX_MQA_QUERIES)  # queues grow with them. A chunk with more plans itself
        return (
            RaggedPlan(shape, device, requests, tokens, causal=True),
            RaggedPlan(shape, device, prefills, tokens, batches=_PLANNED_CHUNKS),
        )

    def other_prefill(self, layer: Layer) -> str | None:
        is_ours = self.never_expands or isinstance(layer.prefill_backend, WeftMLAPrefill)
        return None if is_ours else layer.prefill_backend.get_name()

    def may_prefill_in_one_pass(self, layer: Layer) -> bool:
        """The cache has to hold every key, unrounded. LoRA picks a row's adapter by its place among the new tokens."""
        is_exact = self._element is None and self.dcp_world_size == 1
        return is_exact and self._config.lora_config is None and self.other_prefill(layer) is None

    def _warm_up_writer_and_prefill(self, layer: Layer, step: WeftMetadata) -> None:
        def zeros(*size: int) -> Tensor:
            return layer.kv_cache.new_zeros(step.num_actual_tokens, *size, dtype=self._dtype)

        cache, latent, k_pe = layer.kv_cache, zeros(self.kv_lora_rank), zeros(1, self.qk_rope_head_dim)
        self.do_kv_cache_update(latent, k_pe, cache, step.slot_mapping, self.kv_cache_dtype, layer._k_scale)
        if isinstance(layer.prefill_backend, WeftMLAPrefill) and not self.never_expands:
            q, v = zeros(self.num_heads, self.qk_head_dim), zeros(self.num_heads, self.v_head_dim)
            layer.prefill_backend.warm_up(q, q, v, step.query_start_loc)
            if self.may_prefill_in_one_pass(layer) and not in_dry_run():  # CUDA loads torch's kernels at first use
                self._expand(locate_keys([cache.shape[1]], step.block_table, cache.shape[1]), cache)

    def _expanded_shape(self) -> Shape:
        return make_shape(self.num_heads, self.num_heads, self.qk_head_dim, self.v_head_dim, self._dtype, None, None)

    def _expand(self, keys: PrefillKeys, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values."""
        latent, k_pe = keys.gather(cache).split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        expanded = self.kv_b_proj(latent)[0].view(len(latent), self.num_heads, -1)
        k_nope, v = expanded.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        return self._concat_k_nope_k_pe(k_nope, k_pe[:, None]), v

    def _concat_k_nope_k_pe(self, k_nope: Tensor, k_pe: Tensor) -> Tensor:
        """vLLM's two copies, which join each head's key to the rotary one, take half as long in words of 16 bytes."""
        k_pe = k_pe.to(k_nope.dtype)
        word = k_nope.dtype if self._use_flashinfer_concat_mla_k else widest_word(k_nope, k_pe)
        keys: Tensor = super()._concat_k_nope_k_pe(k_nope.view(word), k_pe.view(word))
        return keys.view(k_nope.dtype)

    def _pages(self, kv_cache: Tensor) -> Tensor:
        """`[pages, page_size, width]`, with its one head."""
        return (kv_cache if self._element is None else kv_cache.view(self._element))[:, :, None]
