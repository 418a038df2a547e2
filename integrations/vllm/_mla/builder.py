"""Plans MLA's steps. vLLM's builder splits the batch, and the requests that attend to the latent get a route."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, max_decode_query_len
from vllm.v1.kv_cache_interface import AttentionSpec

from weft_attn.integrations.vllm import _contract, _startup
from weft_attn.integrations.vllm._mla.context import plan_context, smaller_chunks
from weft_attn.integrations.vllm._mla.keys import PrefillKeys
from weft_attn.integrations.vllm._mla.latent import MAX_MQA_QUERIES
from weft_attn.integrations.vllm._mla.prefill import WeftMLAPrefill
from weft_attn.integrations.vllm._planning import warm_up
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._refusals import fp8_prefill_refusal, refusal, refuse


@dataclass
class WeftMLAMetadata(_contract.Frozen, MLACommonMetadata):
    assignable = frozenset({"mqa", "prefill_keys"})

    mqa: WeftMetadata | None = None  # the first `num_decodes` requests
    prefill_keys: PrefillKeys | None = None  # of the others, if they have a context and can take it in one pass


class WeftMLAMetadataBuilder(MLACommonMetadataBuilder[WeftMLAMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[QueryLenSupport] = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True
    supports_non_causal_multi_token_decode = True
    supports_non_causal_multi_token_dcp = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        _startup.start_builder(layer_names, vllm_config, device)
        self._router = _startup.make_router(kv_cache_spec, layer_names, vllm_config, device)
        group = self._router.group
        never_expands = any(layer.impl.never_expands for layer in group.layers)
        self._may_prefill_in_one_pass = all(layer.impl.may_prefill_in_one_pass(layer) for layer in group.layers)
        self.reorder_batch_threshold = group.max_tokens if never_expands else MAX_MQA_QUERIES
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, WeftMLAMetadata, supports_dcp_with_varlen=True
        )
        if group.takes_images and not all(layer.is_draft_layer for layer in group.layers):
            refuse(refusal("bidirectional images (is_mm_prefix_lm) with MLA"))
        if not never_expands:
            refuse(*{fp8_prefill_refusal(layer, self.q_data_type) for layer in group.layers})
            if isinstance(backend := self._prefill_backend, WeftMLAPrefill):
                backend.plan, backend.context_plan = group.layers[0].impl.make_prefill_plans(device)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec) -> int:
        """Plans read the offsets on the device, so a decode graph replays uneven lengths too."""
        return max_decode_query_len(vllm_config)

    @staticmethod
    def determine_chunked_prefill_workspace_size(vllm_config: VllmConfig) -> int:
        return smaller_chunks(MLACommonMetadataBuilder, vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> WeftMLAMetadata:
        _contract.check_step(common_attn_metadata)
        warm_up.before_step()
        common = common_attn_metadata
        metadata: WeftMLAMetadata = super().build(common_prefix_len, common, fast_build)
        metadata.prefill_keys = plan_context(self, metadata, common, one_pass=self._may_prefill_in_one_pass)
        if requests := metadata.num_decodes:
            if metadata.num_prefills:
                longest = int(common.query_start_loc_cpu[: requests + 1].diff().max())
                common = common.unpadded(metadata.num_decode_tokens, requests).replace(max_query_len=longest)
            metadata.mqa = self._router.plan(common)
            metadata.decode.seq_lens = metadata.mqa.key_lengths  # vLLM's merge skips shards that these call empty
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> WeftMLAMetadata:
        metadata: WeftMLAMetadata = super().build_for_cudagraph_capture(common_attn_metadata)
        assert metadata.mqa is not None
        self._router.capture(metadata.mqa, common_attn_metadata.max_query_len)
        return metadata

    def update_draft_decode_metadata(self, metadata: WeftMLAMetadata) -> None:
        assert metadata.mqa is not None
        self._router.update(metadata.mqa)
