"""Everything by which vLLM may tell a layer how to attend. What is not listed here is refused by name, unless None.

Models reach a backend through arguments, through attributes of the layer or its impl, and through a step's metadata.
`test_contract.py` holds these lists to the installed vLLM's source.
"""

import functools
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata

from weft_attn.integrations.vllm._refusals import refusal, refuse


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Of `validate_configuration`.
SELECTOR_FLAGS = _names("""
    attn_type block_size device_capability dtype has_sink has_sliding_window head_size kv_cache_dtype
    use_adaptive_verification use_batch_invariant use_dcp use_hisparse use_kv_connector use_mla use_mm_prefix
    use_non_causal use_pcp use_per_head_quant_scales use_rswa use_sparse
""")
# Those that Weft reads; those that repeat an argument of the impl; and those that only the layer itself acts on.
LAYER_ATTRIBUTES = _names("""
    attention_chunk_size head_size_v impl is_draft_layer kv_cache layer_name mm_prefix_clamp_sliding_window
    non_causal_multi_token_decode prefill_backend use_mm_prefix

    attn_type has_sink head_size indexer kv_b_proj kv_cache_dtype kv_lora_rank kv_sharing_target_layer_name num_heads
    num_kv_heads q_lora_rank qk_head_dim qk_nope_head_dim qk_rope_head_dim scale sliding_window use_alibi_sqrt
    v_head_dim

    W_K W_K_scale W_UK_T W_UK_T_dcp_qrep W_UV W_UV_dcp W_V W_V_scale act_dtype attn_backend backend dcp_manager
    dcp_q_replicate dtype hisparse_cache is_aiter_fused_decode_query_enabled is_aiter_triton_bf16_bmm_enabled
    is_aiter_triton_fp4_bmm_enabled is_aiter_triton_fp8_bmm_enabled is_amx_bmm_enabled k_scale k_zero_point
    kv_cache_torch_dtype kv_cache_update_bypass pcp_shard_decode_requests prob_scale q_pad_num_heads q_scale
    q_zero_point quant_config quant_method query_quant shardq_index_entry_bytes supports_dcp supports_dense_mha_prefill
    supports_fp8_ds_mla_sliding_window supports_pcp_dcp supports_sparse_pcp_cudagraph topk_buffer_width use_direct_call
    use_pcp use_shardq use_sparse v_scale v_zero_point writes_shared_kv_cache
""")
# Of `CommonAttentionMetadata`: those that Weft reads, and those that leave the result as it is.
STEP_FIELDS = _names("""
    block_table_tensor causal max_query_len mm_req_doc_ranges num_actual_tokens num_reqs query_start_loc
    query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound slot_mapping

    dcp_local_seq_lens dcp_local_seq_lens_cpu_upper_bound encoder_seq_lens encoder_seq_lens_cpu is_prefilling
    logits_indices_padded mamba_prefill_checkpoints max_logits_per_req max_seq_len num_logits_indices positions req_idx
""")
# Known to change the result, each with a backend that takes it.
UNSUPPORTED = {
    "block_sparsity_hint": "FLEX_ATTENTION",
    "chunk_lookback": "TRITON_ATTN",
    "doc_range_segments": "FLASH_ATTN",
    "logical_mask_mod": "FLEX_ATTENTION",
    "packed": "FLASH_ATTN",
    "rswa_prefix_lens": "TRITON_ATTN",
}
HARMLESS_KEY = "weft_harmless_attributes"  # in --additional-config

_MODULE_ATTRIBUTES = frozenset(dir(torch.nn.Module()))


def _refusals(kind: str, values: Mapping[str, object]) -> list[str]:
    given = (name for name, value in values.items() if value is not None)
    return [refusal(f"the {kind} {name!r}", UNSUPPORTED.get(name)) for name in given]


def check_arguments(unknown: Mapping[str, object]) -> None:
    if unknown:  # each call of each layer comes here
        refuse(*_refusals("layer argument", unknown))


def selector_refusals(wanted: Mapping[str, object]) -> list[str]:
    """vLLM's flags ask for a feature, so a false one asks for nothing."""
    return _refusals("feature", {name: wanted[name] or None for name in sorted(wanted.keys() - SELECTOR_FLAGS)})


def attributes(owner: object) -> set[str]:
    """The public ones, without methods and properties."""
    public = (name for name in dir(owner) if not name.startswith("_"))
    return {name for name in public if not hasattr(getattr(type(owner), name, None), "__get__")} - _MODULE_ATTRIBUTES


def check_layer(layer: Any, config: VllmConfig) -> None:
    """Once the model is built. A model's stand-in for vLLM's layer holds projections and more, for its own use.

    So does a subclass that is the model's whole attention block, as DeepSeek V3.2's is.
    """
    on_layer = attributes(layer) - LAYER_ATTRIBUTES
    if not isinstance(layer, Attention | MLAAttention) or "o_proj" in on_layer:
        on_layer &= UNSUPPORTED.keys()
    on_impl = attributes(layer.impl) - layer.impl._attributes
    values = {name: getattr(layer, name) for name in on_layer} | {name: getattr(layer.impl, name) for name in on_impl}
    harmless = _harmless_attributes(config) - UNSUPPORTED.keys()
    values = {name: values[name] for name in sorted(values.keys() - harmless) if values[name] is not None}
    reasons = _refusals("layer attribute", values)
    if values.keys() - UNSUPPORTED.keys():
        reasons.append(f"If attention does not depend on it, list it as {HARMLESS_KEY} in --additional-config")
    refuse(*reasons)


def _harmless_attributes(config: VllmConfig) -> set[str]:
    listed = config.additional_config.get(HARMLESS_KEY, []) if isinstance(config.additional_config, dict) else []
    listed = listed.split(",") if isinstance(listed, str) else listed
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise ValueError(f"{HARMLESS_KEY} in --additional-config must be a list of names, not {listed!r}")
    return {name.strip() for name in listed}


def check_step(common: CommonAttentionMetadata) -> None:
    for name in _unknown_fields(common.__class__):
        if (value := getattr(common, name)) is not None:
            refuse(*_refusals("metadata field", {name: value}))


@functools.cache
def _unknown_fields(kind: Any) -> list[str]:
    return [field.name for field in fields(kind) if field.name not in STEP_FIELDS and not field.name.startswith("_")]


class Frozen:
    """For a dataclass of metadata. The step is planned by the time vLLM gets it, so most assignments would be lost."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    assignable: ClassVar[frozenset[str]]

    def __setattr__(self, name: str, value: object) -> None:
        state = self.__dict__
        is_first = name not in state and name in self.__dataclass_fields__
        if not (is_first or name in self.assignable or name.startswith("_") or value is state.get(name)):
            refuse(refusal(f"setting the metadata field {name!r}", UNSUPPORTED.get(name)))
        state[name] = value
