"""MLA's prefill. vLLM expands the latent into each head's keys and values, a chunk of the context at a time."""

from typing import ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonPrefillMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

import weft_attn
from weft_attn._host.ragged_plan import RaggedPlan
from weft_attn.integrations.vllm._contract import check_arguments
from weft_attn.integrations.vllm._refusals import DTYPES
from weft_attn.integrations.vllm._versions import NAME


class WeftMLAPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES
    plan: RaggedPlan  # of the causal calls. The builder gives both to its own copy of this backend
    context_plan: RaggedPlan

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: MLACommonPrefillMetadata) -> None:
        super().prepare_metadata(prefill_metadata)
        self.plan.expire()
        self.context_plan.expire()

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
        result = self.plan.attend(q, k, v, offsets, offsets, scale=self.scale, return_lse=return_softmax_lse, out=out)
        return _by_head(*result) if return_softmax_lse else result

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
        layout = chunk.query_start_loc, chunk.cu_seq_lens, chunk.index
        return _by_head(*self.context_plan.attend(q, k, v, *layout, scale=self.scale, return_lse=True, out=out))

    def warm_up(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> None:
        for causal, return_lse in (True, False), (True, True), (False, True):
            weft_attn.ragged_attention(q, k, v, offsets, causal=causal, scale=self.scale, return_lse=return_lse)


def _by_head(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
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
