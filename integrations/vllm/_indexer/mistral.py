"""Mistral Large 4's indexer before sm_89. With rotary queries, even vLLM's unfused path has Triton convert to e4m3.

It rounds where vLLM's fused kernels do, since one more rounding changes which keys are listed.
"""

from torch import Tensor
from vllm.models.mistral.common.rope import MistralRotaryEmbedding
from vllm.models.mistral.nvidia.indexer import MistralIndexer
from vllm.models.mistral.nvidia.ops.indexer import fused_indexer_k_norm_rope
from vllm.models.mistral.nvidia.ops.layernorm import layer_norm

from weft_attn._host import indexer


class WeftMistralIndexer(MistralIndexer):
    kw: Tensor | None

    def forward(
        self, hidden_states: Tensor, positions: Tensor, log_positions: Tensor, rotary_emb: MistralRotaryEmbedding | None
    ) -> Tensor:
        q = self._queries(hidden_states, positions, log_positions, rotary_emb)
        self.kw_ready.wait()  # for `project_k`, which may be on another stream
        projected, self.kw = self.kw, None
        assert projected is not None
        k = self._keys(projected[:, : self.head_dim], positions, rotary_emb)
        q, weights = indexer.quantize_queries(q, projected[:, self.head_dim :], self.weights_scale)
        return self.indexer_op(hidden_states, q, k, weights)

    def _queries(
        self, states: Tensor, positions: Tensor, log_positions: Tensor, rotary: MistralRotaryEmbedding | None
    ) -> Tensor:
        norm = self.q_input_norm
        states = layer_norm(states, norm.weight, norm.bias, norm.eps) if self.fuse_q_norm else norm(states)
        q = self.wq_b(states)[0].view(-1, self.n_head, self.head_dim)
        return _rotate(q if self.ssmax is None else self.ssmax(q, log_positions), positions, rotary)

    def _keys(self, k: Tensor, positions: Tensor, rotary: MistralRotaryEmbedding | None) -> Tensor:
        norm = self.k_norm
        if not self.fuse_k:
            return _rotate(norm(k)[:, None], positions, rotary)[:, 0]
        table = None if rotary is None else rotary.cos_sin_cache
        return fused_indexer_k_norm_rope(positions, k, norm.weight, norm.bias, norm.eps, table, is_neox=False)


def _rotate(heads: Tensor, positions: Tensor, rotary: MistralRotaryEmbedding | None) -> Tensor:
    """In place, and through float32, or each product would be rounded. The module's own `forward` may need nvcc."""
    if rotary is not None:
        columns = heads[..., : rotary.rotary_dim]
        no_keys = columns[:, :0]
        columns.copy_(rotary.forward_native(positions, columns.float(), no_keys)[0])
    return heads
