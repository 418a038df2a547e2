"""Callers pass arguments by position too, so each list is held to FlashAttention's, with its defaults."""

import inspect

import pytest

from .forms import VERSIONS

V2 = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
DESCALES = "q_descale=None k_descale=None v_descale=None"
MASKS = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
V3 = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {MASKS} num_splits=1 pack_gqa=None deterministic=False "
    "sm_margin=0 return_attn_probs=False"
)
VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
SIGNATURES = {
    2: {
        "flash_attn_func": f"q k v {V2}",
        "flash_attn_kvpacked_func": f"q kv {V2}",
        "flash_attn_qkvpacked_func": f"qkv {V2}",
        "flash_attn_varlen_func": f"q k v {VARLEN} {V2} block_table=None",
        "flash_attn_varlen_kvpacked_func": f"q kv {VARLEN} {V2}",
        "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {V2}",
        "flash_attn_with_kvcache": f"q k_cache v_cache k=None v=None {CACHE} block_table=None softmax_scale=None "
        "causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False",
    },
    3: {
        "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
        "flash_attn_func": f"q k v {V3}",
        "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {DESCALES} {MASKS} deterministic=False "
        "num_heads_q=None sm_margin=0 return_attn_probs=False",
        "flash_attn_varlen_func": f"q k v {VARLEN} seqused_q=None seqused_k=None {V3}",
        "flash_attn_with_kvcache": f"q k_cache v_cache k=None v=None qv=None {CACHE} page_table=None "
        f"cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None "
        f"causal=False {MASKS} rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
        "return_softmax_lse=False",
        "get_scheduler_metadata": "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens "
        "qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None cache_leftpad=None "
        "page_size=None max_seqlen_k_new=0 causal=False window_size=(-1,-1) attention_chunk=0 has_softcap=False "
        "num_splits=0 pack_gqa=None sm_margin=0",
    },
}


def spell(function):
    positional = (p for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD)
    return " ".join(str(p.replace(annotation=p.empty)).replace(" ", "") for p in positional)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_function_has_flash_attentions_arguments(version):
    module = VERSIONS[version]
    assert {name: spell(getattr(module, name)) for name in module.__all__} == SIGNATURES[version]
