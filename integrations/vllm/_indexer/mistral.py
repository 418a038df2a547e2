"""Mistral Large 4's indexer before sm_89. With rotary queries, even vLLM's unfused path has Triton convert to e4m3."""

from torch import Tensor
from vllm.models.mistral.common.rope import MistralRotaryEmbedding
from vllm.models.mistral.nvidia.indexer import MistralIndexer

from weft_attn._host import indexer


class WeftMistralIndexer(MistralIndexer):
    kw: Tensor | None

    def forward(
        self, hidden_states: Tensor, positions: Tensor, log_positions: Tensor, rotary_emb: MistralRotaryEmbedding | None
    ) -> Tensor:
        q = self.wq_b(self.q_input_norm(hidden_states))[0].view(-1, self.n_head, self.head_dim)
        if self.ssmax is not None:
            q = self.ssmax(q, log_positions)
        self.kw_ready.wait()  # for `project_k`, which may be on another stream
        projected, self.kw = self.kw, None
        assert projected is not None
        k, weights = self.k_norm(projected[:, : self.head_dim]), projected[:, self.head_dim :]
        if rotary_emb is not None:
            q_rotary, k_rotary = q[..., : self.rope_dim], k[:, None, : self.rope_dim]
            q_rotary[:], k_rotary[:] = rotary_emb.forward_native(positions, q_rotary, k_rotary)  # or it needs nvcc
        q, weights = indexer.quantize_queries(q, weights, self.weights_scale)
        return self.indexer_op(hidden_states, q, k, weights)
