"""The attention block of DeepSeek V3.2 and GLM-5 on CUDA, which calls vLLM's indexer directly and not by its op."""

import inspect
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

_attend = inspect.unwrap(DeepseekV32Attention._sparse_indexer_and_attn)


class WeftDeepseekV32Attention(DeepseekV32Attention):
    skip_topk: bool

    @eager_break_during_capture
    def _sparse_indexer_and_attn(self, *arguments: Any) -> None:
        self._index_and_attend(self.layer_name, *arguments)

    @maybe_transfer_kv_layer
    def _index_and_attend(
        self, layer_name: str, positions: Tensor, q_c: Tensor, q_nope: Tensor, q_pe: Tensor, index_q: Tensor | None,
        index_k: Tensor | None, index_weights: Tensor | None, *rest: Any,
    ) -> None:  # fmt: skip
        """vLLM's method does the rest, as for a draft step that reuses its lists."""
        reuses_lists = self.skip_topk
        if self.indexer is not None and not reuses_lists:
            self.indexer.indexer_op.select(index_q, index_k, index_weights, self.topk_indices_buffer)
        self.skip_topk = True
        try:
            _attend(self, positions, q_c, q_nope, q_pe, index_q, index_k, index_weights, *rest)
        finally:
            self.skip_topk = reuses_lists
