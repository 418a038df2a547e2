"""Describes a sparse step. Each token has its own list of keys, so only a dense prefill needs a plan."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, max_decode_query_len
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices
from vllm.v1.kv_cache_interface import AttentionSpec

from weft_attn import telemetry
from weft_attn.integrations.vllm import _contract, _startup
from weft_attn.integrations.vllm._mla.context import plan_context, smaller_chunks
from weft_attn.integrations.vllm._mla.keys import PrefillKeys
from weft_attn.integrations.vllm._mla.latent import MAX_MQA_QUERIES
from weft_attn.integrations.vllm._mla.prefill import WeftMLAPrefill
from weft_attn.integrations.vllm._planning import warm_up
from weft_attn.integrations.vllm._planning.router import empty_step


@dataclass(kw_only=True)
class WeftSparseMetadata(_contract.Frozen, SparseMLACommonMetadata):
    assignable = frozenset({"shardq", "prefill_keys"})

    prefill_keys: PrefillKeys | None = None  # of dense prefills, if they have a context and can take it in one pass


class WeftSparseMetadataBuilder(SparseMLACommonMetadataBuilder[WeftSparseMetadata]):
    metadata_cls = WeftSparseMetadata
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    requires_block_table_width = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
        *,
        block_table_width: int,
    ) -> None:
        _startup.start_builder(layer_names, vllm_config, device)
        self._layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in self._layers:
            layer.impl.reservation.release()
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MAX_MQA_QUERIES, supports_spec_as_decode=True, supports_dcp_with_varlen=True)
        self._table_width, impl = block_table_width, self._layers[0].impl
        self._may_prefill_in_one_pass = all(layer.impl.may_prefill_in_one_pass(layer) for layer in self._layers)
        if impl.never_expands:  # vLLM would describe each prefill's context, for nothing
            self._prefill_backend = None
        elif isinstance(backend := self._prefill_backend, WeftMLAPrefill):
            backend.plan, backend.context_plan = impl.make_prefill_plans(device)
        warm_up.add(self)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec) -> int:
        """Each token's request is found on the device, so a decode graph replays uneven lengths too."""
        return max_decode_query_len(vllm_config)

    @staticmethod
    def determine_chunked_prefill_workspace_size(vllm_config: VllmConfig) -> int:
        return smaller_chunks(SparseMLACommonMetadataBuilder, vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> WeftSparseMetadata:
        _contract.check_step(common_attn_metadata)
        warm_up.before_step()
        telemetry.drain(self.device)  # a step that replays a graph has no plan to update, and so no other call of Weft
        common = common_attn_metadata
        metadata: WeftSparseMetadata = super().build(common_prefix_len, common, fast_build)
        if metadata.prefill is not None and metadata.prefill.route is SparseMLAPrefillRoute.DENSE_MHA:
            metadata.prefill_keys = plan_context(self, metadata, common, one_pass=self._may_prefill_in_one_pass)
        return metadata

    def update_draft_decode_metadata(self, metadata: WeftSparseMetadata) -> None:
        """The rest are views of the runner's buffers."""
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)

    def run_empty_steps(self) -> None:
        step = empty_step(warm_up.ROWS, self.device)
        table = step.block_table.new_zeros(1, self._table_width)
        for layer in self._layers:
            layer.impl.warm_up(layer, step, table)
