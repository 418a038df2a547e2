"""GLM-5.3-Flash's indexer. It lists pools of tokens, and a token also sees the pool that is still open."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.models.glm5next.common.attention import Indexer
from vllm.models.glm5next.sparse_indexer import SparseAttnIndexerKpool

from weft_attn._host import indexer
from weft_attn.integrations.vllm._indexer.builder import WeftIndexerMetadata
from weft_attn.integrations.vllm._indexer.op import Replacement
from weft_attn.integrations.vllm._indexer.packed import PackedMetadata, PooledBackend
from weft_attn.integrations.vllm._refusals import refuse


class WeftPooledIndexer(Replacement, SparseAttnIndexerKpool):
    replaced, backend, kept = SparseAttnIndexerKpool, PooledBackend, (*Replacement.kept, "tail_cache")
    pool: int

    def _write(self, metadata: dict[str, Any], k: Tensor, *pooling: Tensor) -> None:
        self._write_pools(metadata[self.k_cache.prefix], metadata[self.tail_cache.prefix].slot_mapping, k, *pooling)

    def _write_pools(self, meta: Any, ring_slots: Tensor, k: Tensor, gates: Tensor, bias: Tensor) -> None:
        rows = slice(min(len(k), len(meta.slots)))
        indexer.write_pools(
            k[rows], gates[rows], bias, self.tail_cache.kv_cache, ring_slots[rows], meta.visible[rows],
            self.k_cache.kv_cache, meta.slots[rows], packed_scales=self._packed_scales,
        )  # fmt: skip

    def _list(self, meta: PackedMetadata, q: Tensor, weights: Tensor, lists: Tensor) -> None:
        pools = lists.new_empty(len(meta.lengths), self.topk_tokens // self.pool)
        self._find_best(meta, q, weights, pools)
        visible = meta.visible if meta.rows is None else meta.visible[meta.rows]
        indexer.expand_pools(pools, visible, lists[: len(pools)], self.pool)

    def _warm_up_writer(self, metadata: WeftIndexerMetadata, k: Tensor) -> None:
        bias = k.new_empty(self.pool, indexer.HEAD_DIM, dtype=torch.float32)
        self._write_pools(metadata, metadata.slots, k, k, bias)


class WeftGlmFlashIndexer(Indexer):
    """vLLM's own pads the heads for DeepGEMM, and quantises q in a kernel that needs sm_89."""

    def forward(self, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: nn.Module | None) -> Tensor:
        q, (k, weights) = self.wq_b(qr)[0].view(-1, self.n_head, self.head_dim), self.wk_weights_proj(hidden_states)
        q, weights = indexer.quantize_queries(q, weights, self.softmax_scale * self.n_head**-0.5, rotated=True)
        gates, lists = nn.functional.linear(hidden_states, self.index_kpool_compress_gate), self.topk_indices_buffer
        self.indexer_op.select(q, self.k_norm(k), weights, lists, gates, self.index_kpool_compress_ape)
        return lists


def adapt(module: Indexer) -> None:
    if module.rope_dim:
        refuse("WEFT's pooled indexer has no rotary part, and this model's has one")
    module.__class__, module.indexer_op.pool = WeftGlmFlashIndexer, module.index_kpool
