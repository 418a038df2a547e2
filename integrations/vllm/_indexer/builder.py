"""Tells Weft's indexer, for each token of a step, its request and how many keys it sees. vLLM's would call DeepGEMM."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.ops.shardq import build_shardq_split
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from weft_attn._host.indexer import PAGE_SIZE
from weft_attn.integrations.vllm import _contract
from weft_attn.integrations.vllm._planning import warm_up
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._planning.router import describe, empty_step
from weft_attn.integrations.vllm._planning.shards import Shard
from weft_attn.integrations.vllm._planning.spans import locate_rows


@dataclass
class WeftIndexerMetadata(AttentionMetadata):
    step: WeftMetadata
    shard: Shard
    slots: Tensor  # of each token's key
    requests: Tensor  # of each token that this rank scores
    lengths: Tensor  # of the keys in this rank's cache that the token sees
    max_length: int
    one_token_each: bool
    rows: Tensor | None = None  # those tokens' rows of q, unless they are its first


class WeftIndexerMetadataBuilder(AttentionMetadataBuilder[WeftIndexerMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._caches = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        parallel, tokens = vllm_config.parallel_config, vllm_config.scheduler_config.max_num_batched_tokens
        ranks, rank = get_dcp_world_size_and_rank(parallel.decode_context_parallel_size > 1)
        self._shard = Shard(rank, ranks, parallel.cp_kv_cache_interleave_size)
        self._requests, self._lengths = torch.zeros(2, tokens, dtype=torch.int32, device=device)
        self._decode_length = max_decode_query_len(vllm_config)
        self._uses_shardq = any(getattr(cache, "use_shardq", False) for cache in self._caches)
        self._shards_projections = all(getattr(cache, "use_sp_shardq", False) for cache in self._caches)
        warm_up.add(self)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec) -> int:
        return max_decode_query_len(vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> WeftIndexerMetadata:
        common = common_attn_metadata
        _contract.check_step(common)
        warm_up.before_step()
        # A decode's lengths may yet grow, in a graph's replays or under a drafter.
        decoding = common.max_query_len <= self._decode_length
        max_length = self.vllm_config.model_config.max_model_len if decoding else common.max_seq_len
        metadata = self._describe(describe(common), max_length, common.max_query_len == 1)
        if self._uses_shardq and (split := build_shardq_split(common, self.vllm_config, self._shards_projections)):
            decodes = split.num_decode_tokens  # every rank scores these, and then its share of the rest
            rows = async_tensor_h2d(np.r_[:decodes, decodes + split.local_token_ids], device=self.device)
            metadata.requests, metadata.lengths = metadata.requests[rows], metadata.lengths[rows]
            metadata.rows = None if split.sequence_parallel else rows
        return metadata

    def update_draft_decode_metadata(self, metadata: WeftIndexerMetadata) -> None:
        self._locate(metadata)

    def run_empty_steps(self) -> None:
        for one_token_each in True, False:
            metadata = self._describe(empty_step(1, self.device), PAGE_SIZE, one_token_each)
            for cache in self._caches:
                cache.warm_up(metadata)

    def _describe(self, step: WeftMetadata, max_length: int, one_token_each: bool) -> WeftIndexerMetadata:
        requests, lengths = self._requests[: step.num_actual_tokens], self._lengths[: step.num_actual_tokens]
        slots = step.slot_mapping
        metadata = WeftIndexerMetadata(step, self._shard, slots, requests, lengths, max_length, one_token_each)
        self._locate(metadata)
        return metadata

    def _locate(self, metadata: WeftIndexerMetadata) -> None:
        """Tokens that pad the batch lie past the end of its last request, and see no key."""
        rows = locate_rows(metadata.step)
        metadata.requests.copy_(rows.request)
        self._count_keys(metadata, (rows.position + 1).mul_(rows.position < rows.keys))

    def _count_keys(self, metadata: WeftIndexerMetadata, visible: Tensor) -> None:
        metadata.lengths.copy_(self._shard.keys_before(visible))


class WeftIndexerBackend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "WEFT_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[WeftIndexerMetadataBuilder]:
        return WeftIndexerMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int]:
        return [PAGE_SIZE]

    @classmethod
    def supports_pcp(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True
