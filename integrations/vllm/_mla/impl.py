"""One MLA layer. vLLM does the projections; Weft writes the latent to the cache and attends to it."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType

import weft_attn
from weft_attn._host import verify
from weft_attn._host.kernels import Shape, make_shape
from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.vllm import _contract
from weft_attn.integrations.vllm._cache import FORMATS
from weft_attn.integrations.vllm._mla.builder import WeftMLAMetadata, WeftMLAMetadataBuilder
from weft_attn.integrations.vllm._mla.latent import MAX_MQA_QUERIES, SIZES, LatentImpl
from weft_attn.integrations.vllm._mla.prefill import select_prefill
from weft_attn.integrations.vllm._planning.group import Layer
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._planning.scratch import Reservation
from weft_attn.integrations.vllm._refusals import BLOCK_MULTIPLE, cache_refusal, refusal, refuse

_FP8 = torch.float8_e4m3fn
_MAX_16_BIT_HEADS = 32  # over an FP8 cache, so few heads are as fast with queries in 16 bits


class WeftMLAImpl(LatentImpl, MLACommonImpl[WeftMLAMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        sliding_window: int | None,
        kv_cache_dtype: str,
        attn_type: str,
        kv_b_proj: torch.nn.Module,
        **arguments: Any,
    ) -> None:
        sizes = {name: arguments.pop(name) for name in SIZES}
        self._config, self._dtype = get_current_vllm_config(), torch.get_default_dtype()
        _contract.check_arguments(arguments)
        refuse(cache_refusal(kv_cache_dtype, self._dtype, head_size, mla=True))
        if attn_type != AttentionType.DECODER:
            refuse(refusal(f"the attn_type {attn_type} with MLA"))
        unset = dict.fromkeys(("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name"))
        super().__init__(
            num_heads, head_size, scale, num_kv_heads,
            kv_cache_dtype=kv_cache_dtype, attn_type=attn_type, kv_b_proj=kv_b_proj, **sizes, **unset,
        )  # fmt: skip
        self.attn_type = attn_type
        self.sliding_window = sliding_window
        # vLLM's prefill knows no window, and cuts a context wherever the rest of the batch leaves room.
        self.never_expands = sliding_window is not None or batch_invariant()
        self.max_query_length = None if self.never_expands else MAX_MQA_QUERIES  # of a request that reads the latent
        self.reservation = Reservation()
        self._element = FORMATS[kv_cache_dtype].element
        self.supports_quant_query_input = self._gains_by_fp8_queries()
        self._q_dtype = _FP8 if self.supports_quant_query_input else self._dtype
        self._attributes = _contract.attributes(self)
        select_prefill(self._config)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: WeftMLAMetadata,
        layer: Layer,
        **unknown: object,
    ) -> tuple[Tensor, Tensor | None]:
        _contract.check_arguments(unknown)
        if isinstance(q, tuple):
            q = torch.cat(q, dim=-1) if self.qk_rope_head_dim else q[0]
        assert attn_metadata.mqa is not None
        with verify.layer(layer.layer_name):
            return self._attend(layer, q, kv_c_and_k_pe_cache, attn_metadata.mqa)

    def reserve_workspace(self) -> None:
        """vLLM calls this while it measures memory, and holds room for the expanded context meanwhile."""
        if not self.reservation.due:
            return
        device, tokens = next(self.kv_b_proj.parameters()).device, self._config.scheduler_config.max_num_batched_tokens
        context = WeftMLAMetadataBuilder.determine_chunked_prefill_workspace_size(self._config)
        context_bytes = context * self.head_size * self._dtype.itemsize
        plan_bytes = 0 if self.never_expands else sum(plan.nbytes for plan in self.make_prefill_plans(device))
        self.reservation.make(self, self._config, device, extra_bytes=2 * context_bytes + plan_bytes)
        if self.never_expands:  # the absorbed query, before and after it joins its rotary part, and the result
            width = self.dcp_world_size * (self.head_size + 2 * self.kv_lora_rank)
        else:  # the new tokens' expansion, their keys, and three partial results
            width = self.qk_nope_head_dim + self.qk_head_dim + 4 * self.v_head_dim
        torch.empty(tokens, self.num_heads, width, dtype=self._dtype, device=device)

    def warm_up(self, layer: Layer, step: WeftMetadata) -> None:
        self._warm_up_writer_and_prefill(layer, step)
        size = step.num_actual_tokens, self.num_heads * self.dcp_world_size, self.head_size
        self._attend(layer, layer.kv_cache.new_zeros(size, dtype=self._dtype).to(self._q_dtype), layer.kv_cache, step)

    def cache_shape(self, layer: Layer) -> Shape:
        sizes = self.head_size, self.kv_lora_rank
        return make_shape(self.num_heads, 1, *sizes, self._q_dtype, self._element, BLOCK_MULTIPLE)

    def hopper_shapes(self, layer: Layer) -> tuple[Shape | None, Shape | None]:
        latent, expanded = self.cache_shape(layer), self._expanded_shape()
        shards_a_window = self.dcp_world_size > 1 and self.sliding_window is not None
        decode_has_spans = shards_a_window or self._config.model_config.is_diffusion
        return latent if self.never_expands else expanded, None if decode_has_spans else latent

    def may_be_non_causal(self, layer: Layer) -> bool:
        return getattr(layer, "non_causal_multi_token_decode", False)

    def _gains_by_fp8_queries(self) -> bool:
        """The Hopper kernel multiplies them with the cache as it is. Anywhere else they would only lose precision."""
        suits = self._element is not None and self._dtype.itemsize == 2 and not self.never_expands
        many_heads = self.num_heads * self.dcp_world_size > _MAX_16_BIT_HEADS
        is_deepseek = (self.kv_lora_rank, self.qk_rope_head_dim) == (512, 64)
        return suits and many_heads and is_deepseek and current_platform.is_device_capability_family(90)

    def _attend(self, layer: Layer, q: Tensor, kv_cache: Tensor, step: WeftMetadata) -> tuple[Tensor, Tensor | None]:
        assert step.route is not None
        plan, spans = step.route.select(layer, q)
        pages, scale = self._pages(kv_cache), None if self._element is None else layer._k_scale
        result: Any = weft_attn.paged_attention(
            q, pages, pages[..., : self.kv_lora_rank], step.query_start_loc, step.key_lengths, step.block_table, plan,
            scale=self.scale, key_spans=spans, k_scale=scale, v_scale=scale, out_dtype=self._dtype,
            q_scale=layer._q_scale if self.supports_quant_query_input else None, return_lse=step.sharded,
        )  # fmt: skip
        return result if step.sharded else (result, None)
