"""MLA's prefill. vLLM expands the latent into each head's keys and values, a chunk of the context at a time."""

from typing import ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonPrefillMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

import weft_attn
from weft_attn.integrations.vllm._contract import check_arguments
from weft_attn.integrations.vllm._refusals import DTYPES
from weft_attn.integrations.vllm._versions import NAME


class WeftMLAPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
        **unknown: object,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if unknown or output_scale is not None:  # vLLM quantises the output itself, as supports_quant_output is false
            check_arguments({**unknown, "output_scale": output_scale})
        offsets = self._prefill_metadata.query_start_loc
        if return_softmax_lse:
            return self._attend_split(q, k, v, offsets, offsets, True, out)
        return weft_attn.ragged_attention(q, k, v, offsets, causal=True, scale=self.scale, out=out)

    def run_prefill_context_chunk(
        self,
        chunk: MLACommonPrefillMetadata.ContextChunk,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        **unknown: object,
    ) -> tuple[Tensor, Tensor]:
        check_arguments(unknown)
        return self._attend_split(q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, False, out)

    def warm_up(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> None:
        weft_attn.ragged_attention(q, k, v, offsets, causal=True, scale=self.scale)
        for causal in True, False:
            self._attend_split(q, k, v, offsets, offsets, causal, None)

    def _attend_split(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, causal: bool, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = weft_attn.ragged_attention(
            q, k, v, offsets, key_offsets, causal=causal, scale=self.scale, return_lse=True, out=out
        )
        return out, lse.T.contiguous()  # vLLM merges splits by [heads, tokens]


def select_prefill(config: VllmConfig) -> None:
    """vLLM chooses MLA's prefill by a setting of its own. Choose ours, unless the user has chosen.

    To ask for FP8 prefill queries is a choice too, since vLLM gives them to its own backends alone. Ours takes the slot
    that vLLM keeps for plugins: a new member of the enum would not survive pickling.
    """
    attention = config.attention_config
    if attention.mla_prefill_backend is None and not attention.use_prefill_query_quantization:
        register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, f"{__name__}.{WeftMLAPrefill.__name__}")
        attention.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM
