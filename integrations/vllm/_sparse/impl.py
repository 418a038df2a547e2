"""One sparse MLA layer. vLLM turns the indexer's lists into rows of the cache, and Weft attends to those rows."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view, triton_filter_and_convert_dcp_index

import weft_attn
from weft_attn._host import verify
from weft_attn._host.compiling import in_dry_run
from weft_attn._host.kernels import Shape, make_shape
from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.vllm import _contract
from weft_attn.integrations.vllm._cache import FORMATS
from weft_attn.integrations.vllm._indexer.layers import prepare_indexer
from weft_attn.integrations.vllm._mla.latent import SIZES, LatentImpl
from weft_attn.integrations.vllm._mla.prefill import select_prefill
from weft_attn.integrations.vllm._planning import shards
from weft_attn.integrations.vllm._planning.group import Layer
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._planning.scratch import Reservation
from weft_attn.integrations.vllm._refusals import SPARSE_LATENT, cache_refusal, refusal, refuse
from weft_attn.integrations.vllm._sparse.builder import WeftSparseMetadata, WeftSparseMetadataBuilder

_LISTS = "indexer", "topk_indices_buffer", "index_group_builder"
_WARM_UP_TOKENS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024  # how lists are split follows from the number of tokens


class WeftSparseImpl(LatentImpl, SparseMLACommonImpl[WeftSparseMetadata]):
    supports_shardq = True
    group_conversion_decode_only = True  # a side stream pays only where layers share a list

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        kv_b_proj: torch.nn.Module,
        sinks: Tensor | None = None,
        **arguments: Any,
    ) -> None:
        handed_on = {name: arguments.pop(name, None) for name in (*SIZES, *_LISTS)}
        self._config, self._dtype = get_current_vllm_config(), torch.get_default_dtype()
        _contract.check_arguments(arguments)
        refuse(cache_refusal(kv_cache_dtype, self._dtype, head_size, mla=True, sparse=True))
        if batch_invariant():  # vLLM checks only its own variable
            refuse(refusal("WEFT_BATCH_INVARIANT with sparse attention"))
        if attn_type != AttentionType.DECODER:
            refuse(refusal(f"the attn_type {attn_type} with sparse MLA"))
        if handed_on["kv_lora_rank"] != SPARSE_LATENT:
            refuse(refusal(f"a kv_lora_rank of {handed_on['kv_lora_rank']} with sparse MLA"))
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, None, None, kv_cache_dtype, None, attn_type,
            kv_sharing_target_layer_name, kv_b_proj=kv_b_proj, **handed_on,
        )  # fmt: skip
        self.sinks = sinks  # the parameter itself: its values load later
        self.sliding_window = None
        self.reservation = Reservation()
        is_packed = kv_cache_dtype == "fp8_ds_mla"
        self._element = torch.uint8 if is_packed else FORMATS[kv_cache_dtype].element
        # A dense prefill knows no sinks, and vLLM unpacks its context only to 576 columns of bfloat16.
        cannot_unpack = is_packed and (head_size == SPARSE_LATENT or self._dtype != torch.bfloat16)
        self.supports_dense_mha_prefill = sinks is None and not cannot_unpack
        self.never_expands = self._config.attention_config.sparse_mla_force_mqa or not self.supports_dense_mha_prefill
        self._attributes = _contract.attributes(self)
        select_prefill(self._config)
        if handed_on["indexer"] is not None:
            prepare_indexer(handed_on["indexer"], self._config)

    def _forward_mqa_kernel(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Layer,
        block_size: int,
        is_decode: bool,
        **unknown: object,
    ) -> tuple[Tensor, Tensor | None]:
        _contract.check_arguments(unknown)
        with verify.layer(layer.layer_name):
            return self._attend(layer, q, kv_cache, topk_indices, valid_counts)

    def record_logical_topk_ready(self) -> None:
        """Only the side stream waits for this event."""
        if self.index_group.num_layers > 1:
            super().record_logical_topk_ready()

    def prepare_for_batch(self, attn_metadata: WeftSparseMetadata | None) -> None:
        super().prepare_for_batch(attn_metadata)
        if attn_metadata is None:  # the only call that DeepSeek V3.2's own layer makes while vLLM measures memory
            self.reserve_workspace()

    def reserve_workspace(self) -> None:
        """Hold the builder's memory, and take for a moment what the largest step takes."""
        if not self.reservation.due:
            return
        device, tokens = next(self.kv_b_proj.parameters()).device, self._config.scheduler_config.max_num_batched_tokens
        context = WeftSparseMetadataBuilder.determine_chunked_prefill_workspace_size(self._config)
        plan_bytes = 0 if self.never_expands else sum(plan.nbytes for plan in self.make_prefill_plans(device))
        context_bytes = context * self.head_size * self._dtype.itemsize
        self.reservation.make_for_sparse(self, self._config, device, 2 * context_bytes + plan_bytes)
        # For each head: the query, in two parts and in one, and the result. Or each key's expansion, and partials.
        sparse = tokens * self.dcp_world_size * (2 * self.head_size + self.kv_lora_rank)
        dense = (tokens + context) * (self.qk_nope_head_dim + self.qk_head_dim + 4 * self.v_head_dim)
        head_bytes = max(sparse, 0 if self.never_expands else dense) * self._dtype.itemsize
        torch.empty(self.num_heads * head_bytes + self.topk_indices_buffer.nbytes, dtype=torch.uint8, device=device)

    def warm_up(self, layer: Layer, step: WeftMetadata, page_table: Tensor) -> None:
        self._warm_up_writer_and_prefill(layer, step)
        cache, lists = layer.kv_cache, self.topk_indices_buffer
        most = min(len(lists), _WARM_UP_TOKENS[-1])
        indices, counts = torch.full_like(lists[:most], -1), lists.new_zeros(most)
        ranks = [1, get_tp_group().world_size] if layer.use_shardq else [self.dcp_world_size]
        for heads in (self.num_heads * each for each in ranks):
            q = cache.new_zeros(most, heads, self.head_size, dtype=self._dtype)
            for tokens in sorted({min(tokens, most) for tokens in _WARM_UP_TOKENS}):
                self._attend(layer, q[:tokens], cache, indices[:tokens], counts[:tokens])
        if not in_dry_run():  # vLLM's conversion of the lists, which it too warms up only by name
            triton_filter_and_convert_dcp_index(
                counts[:1], page_table, indices[:1], self.dcp_world_size, self.dcp_rank,
                self._config.parallel_config.cp_kv_cache_interleave_size, BLOCK_SIZE=cache.shape[1],
                BLOCK_STRIDE_ROWS=flat_kv_row_view(cache, cache.shape[1])[1], NUM_TOPK_TOKENS=lists.shape[1],
                return_valid_counts=True,
            )  # fmt: skip

    def cache_shape(self, layer: Layer) -> Shape:
        kv_dtype = None if self._element is None else torch.float8_e4m3fn
        return make_shape(self.num_heads, 1, self.head_size, self.kv_lora_rank, self._dtype, kv_dtype, page_size=1)

    def hopper_shapes(self, layer: Layer) -> tuple[Shape | None, Shape | None]:
        """Of a dense prefill, if there is any, and of the sparse kernel."""
        gathered = self.cache_shape(layer)._replace(heads=self.num_heads * self.dcp_world_size)
        return None if self.never_expands else self._expanded_shape(), gathered

    def _attend(
        self, layer: Layer, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, indices: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """vLLM gives q whole or in two parts. One form serves both here, so that one kernel does."""
        absorbed, rotary = q if isinstance(q, tuple) else q.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        rows, _ = flat_kv_row_view(kv_cache.view(self._element or self._dtype), kv_cache.shape[1])
        is_scaled = self._element is not None and self._element.is_floating_point
        result: Any = weft_attn.sparse_attention(
            (absorbed, rotary) if self.qk_rope_head_dim else absorbed, rows[:, None], None, indices, counts,
            scale=self.scale, sinks=self._sinks(absorbed.shape[1]), k_scale=layer._k_scale if is_scaled else None,
            return_lse=self.need_to_return_lse_for_decode,
        )  # fmt: skip
        return result if self.need_to_return_lse_for_decode else (result, None)

    def _sinks(self, heads: int) -> Tensor | None:
        """Context parallelism and ShardQ both bring other ranks' heads, but only ShardQ brings all of their keys."""
        if self.sinks is None or heads == self.num_heads:
            return self.sinks
        return shards.pad_sinks(self.sinks) if self.dcp_world_size > 1 else get_tp_group().all_gather(self.sinks, dim=0)
