"""Plans each step once, for all the layers of a group."""

from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from weft_attn.integrations.vllm import _contract, _startup
from weft_attn.integrations.vllm._planning import encoders, warm_up
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._planning.router import describe


class WeftMetadataBuilder(AttentionMetadataBuilder[WeftMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        _startup.start_builder(layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._router = None
        if layers[0].impl.has_cache:
            self._router = _startup.make_router(kv_cache_spec, layer_names, vllm_config, device)
        else:
            for layer in layers:
                layer.impl.reservation.release()
            self._encoder_plans = encoders.make_plans(layers, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> WeftMetadata:
        _contract.check_step(common_attn_metadata)
        warm_up.before_step()
        if self._router is not None:
            return self._router.plan(common_attn_metadata)
        for plan in self._encoder_plans.values():
            plan.expire()
        step = describe(common_attn_metadata)
        step.encoder_plans = self._encoder_plans
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> WeftMetadata:
        metadata = self.build(0, common_attn_metadata)
        if self._router is not None:
            self._router.capture(metadata, common_attn_metadata.max_query_len)
        return metadata

    def update_draft_decode_metadata(self, metadata: WeftMetadata) -> None:
        """Plan again after a drafter has advanced the lengths in place, perhaps inside its graph."""
        if self._router is not None:
            self._router.update(metadata)
