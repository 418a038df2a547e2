"""Kimi K3.1's indexer, which calls vLLM's kernels directly and has no op to replace."""

from torch import Tensor
from vllm.models.kimi_k3.nvidia.dsa import KimiK3DSAIndexer

from weft_attn._host import indexer
from weft_attn.integrations.vllm._indexer.op import WeftIndexer
from weft_attn.integrations.vllm._indexer.packed import PackedBackend


class _PackedIndexer(WeftIndexer):
    backend = PackedBackend


class WeftKimiIndexer(KimiK3DSAIndexer):
    def score(self, hidden_states: Tensor, index_q: Tensor, index_weights: Tensor, index_k: Tensor | None) -> Tensor:
        scale = self.index_softmax_scale * self.indexer_weight_scale
        q, weights = indexer.quantize_queries(index_q, index_weights, scale)
        return self.indexer_op(hidden_states, q, index_k, weights)


def adapt(module: KimiK3DSAIndexer) -> None:
    module.__class__ = WeftKimiIndexer
    module.use_fused_k_insert = False  # the fused kernels take only vLLM's own metadata, and need sm_89
    module.indexer_op = _PackedIndexer(
        module.k_cache, module.quant_block_size, module.scale_fmt, module.topk_tokens, module.index_head_dim,
        module.max_model_len, module.max_total_seq_len, module.topk_indices_buffer, use_fp4_cache=module.use_fp4_cache,
    )  # fmt: skip
