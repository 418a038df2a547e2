"""How a step's prefills reach their context: in one pass with their new tokens, or by vLLM's loop over chunks."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import align_mla_chunked_context_workspace_size
from vllm.v1.attention.backend import CommonAttentionMetadata

from weft_attn.integrations.vllm._mla.keys import PrefillKeys, locate_keys


def smaller_chunks(vllms_builder: Any, config: VllmConfig) -> int:
    """vLLM profiles memory with one expansion of its own size. Its loop holds up to three, so ours are smaller."""
    profiled = vllms_builder.determine_chunked_prefill_workspace_size(config)
    return align_mla_chunked_context_workspace_size(config, profiled // 4)


def plan_context(builder: Any, metadata: Any, common: CommonAttentionMetadata, *, one_pass: bool) -> PrefillKeys | None:
    """Returns the prefills' keys, if they have a context and can take it in one pass."""
    if not (context := metadata.prefill and metadata.prefill.chunked_context):
        return None
    context.empty_token_slices = _join_neighbours(context.empty_token_slices)  # each costs a layer two launches
    fits = sum(chunk.num_context_tokens for chunk in context.chunks) <= builder.chunked_prefill_workspace_size
    if not (fits and one_pass):
        return None
    lengths = common.seq_lens_cpu_upper_bound[metadata.num_decodes : common.num_reqs]  # exact for prefills
    return locate_keys(lengths.tolist(), metadata.prefill.block_table, builder.kv_cache_spec.block_size)


def _join_neighbours(slices: list[slice]) -> list[slice]:
    joined: list[slice] = []
    for rows in slices:
        start = joined.pop().start if joined and joined[-1].stop == rows.start else rows.start
        joined.append(slice(start, rows.stop))
    return joined
