"""Hybrid models pack the indexer's pages beside others in a large block. vLLM's slots then do not address them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from weft_attn._host.indexer import PAGE_SIZE
from weft_attn.integrations.vllm._indexer.builder import (
    WeftIndexerBackend,
    WeftIndexerMetadata,
    WeftIndexerMetadataBuilder,
)
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._refusals import refuse


@dataclass(kw_only=True)
class PackedMetadata(WeftIndexerMetadata):
    """Its lengths, shard and slots count the cache's keys, each of which may stand for a pool of tokens."""

    visible: Tensor  # for each of the step's tokens, its position plus one, or 0 if it is padding
    # GLM-5.3-Flash's specialised decode reads these of every layer's metadata.
    num_decodes: int = 0
    num_prefills: int = 0
    num_decode_tokens: int = 0


class PackedMetadataBuilder(WeftIndexerMetadataBuilder):
    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._pool, shard = int(kv_cache_spec.tokens_per_state), self._shard
        if shard.ranks > 1 and shard.interleave % self._pool:
            refuse(f"A pool of keys must lie on one rank: set --cp-kv-cache-interleave-size to {self._pool}")
        self._key_shard = shard._replace(interleave=max(shard.interleave // self._pool, 1))
        self._visible = torch.zeros_like(self._lengths)
        self._slots = torch.empty_like(self._lengths, dtype=torch.int64)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> WeftIndexerMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        assert isinstance(metadata, PackedMetadata)
        counts = split_decodes_and_prefills(common_attn_metadata, self._decode_length)
        metadata.num_decodes, metadata.num_prefills, metadata.num_decode_tokens, _ = counts
        return metadata

    def _describe(self, step: WeftMetadata, max_length: int, one_token_each: bool) -> PackedMetadata:
        buffers = self._slots, self._requests, self._lengths, self._visible
        slots, requests, lengths, visible = (buffer[: step.num_actual_tokens] for buffer in buffers)
        keys = max(max_length // self._pool, 1)
        metadata = PackedMetadata(
            step, self._key_shard, slots, requests, lengths, keys, one_token_each, visible=visible
        )
        self._locate(metadata)
        return metadata

    def _locate(self, metadata: WeftIndexerMetadata) -> None:
        super()._locate(metadata)
        step = metadata.step
        get_compressed_slot_mapping(
            step.num_actual_tokens, step.slot_mapping, step.query_start_loc, step.seq_lens, step.block_table, PAGE_SIZE,
            self._pool, self._slots, self._shard.ranks, self._shard.interleave,
        )  # fmt: skip

    def _count_keys(self, metadata: WeftIndexerMetadata, visible: Tensor) -> None:
        self._visible[: len(visible)] = visible
        metadata.lengths.copy_(self._key_shard.keys_before(visible // self._pool))


class PackedBackend(WeftIndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[PackedMetadataBuilder]:
        return PackedMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.BLHNC,)


class PooledBackend(PackedBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int]:
        """In tokens. vLLM asks without a spec while it chooses the size of a block."""
        if kv_cache_spec is None:
            return [PAGE_SIZE * get_current_vllm_config().model_config.hf_text_config.index_kpool]
        return [PAGE_SIZE * int(kv_cache_spec.tokens_per_state)]
