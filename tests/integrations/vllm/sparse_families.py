"""Tiny models of the sparse families beside DeepSeek V3.2's, with seeded weights that vLLM itself draws.

Only the first layer has an indexer, so its input is the same on any backend.
"""

import json
import zlib

VOCABULARY = 512
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 2}
_LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "v_head_dim": 128}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 4096}
_COMMON = {**_SIZES, **_LATENT, **_TOKENS, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "q_lora_rank": 512}
_KDA = {"head_dim": 128, "num_heads": 4, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}


def _kimi(top_k, heads):
    indexer = {"index_topk": top_k, "index_head_dim": 128, "index_num_heads": heads, "index_k_norm_type": "layernorm"}
    return _COMMON | {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "linear_attn_config": _KDA | {"full_attn_layers": [1], "kda_layers": [2], "use_full_rank_gate": True},
        "dsa_config": indexer | {"dsa_layers": [1]},
    }


def _glm_flash(top_k, heads):
    return _COMMON | {
        "model_type": "glm5_next_text",
        "architectures": ["Glm5NextForCausalLM"],
        "layer_types": ["indexed_attention", "linear_attention"],
        "mlp_layer_types": ["dense"] * 2,
        "linear_attn_config": _KDA,
        "mhc": False,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "v_head_dim": 256,
        "index_topk": top_k,
        "index_n_heads": heads // 2,  # which vLLM pads, as it does the published model's
        "index_kpool": 4,
    }


def _hy(top_k, heads):
    return _COMMON | {
        "model_type": "hy_v4",
        "architectures": ["HYV4ForCausalLM"],
        "layer_types": ["indexed_attention"] * 2,
        "mlp_layer_types": ["dense"] * 2,
        "indexer_types": ["full", "shared"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "index_topk": top_k,
        "index_n_heads": heads,
    }


def _mistral(top_k, heads):
    """In Mistral's own format, the only one that vLLM reads for it."""
    indexer = {"topk": top_k, "n_heads": heads, "head_dim": 128, "norm_eps": 1e-6, "ssmax_scaling": True}
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "num_shared_experts": 1, "expert_hidden_dim": 256}
    return {
        **{"vocab_size": VOCABULARY, "dim": 1024, "hidden_dim": 1024, "n_layers": 2, "max_position_embeddings": 4096},
        **{"n_heads": 16, "n_kv_heads": 16, "head_dim": 128, "norm_eps": 1e-5, "rope_theta": 10000.0},
        **{"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128},
        "ssmax_scaling": True,
        "nope": "rope,nope",
        "moe": experts | {"first_k_dense_replace": 2, "route_every_n": 1},
        "dsa": indexer | {"sharing": "full,shared"},
    }


def _hy_vl(top_k, heads):
    """The text model of HY V4's vision model. Its three positions for each token take vLLM's fused kernels."""
    return _hy(top_k, heads) | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    }


FAMILIES = {"kimi": _kimi, "glm-flash": _glm_flash, "hy": _hy, "hy-vl": _hy_vl, "mistral": _mistral}


def write_model(family, folder, top_k=2048, heads=32):
    """Returns the engine's arguments."""
    is_mistral = family == "mistral"
    (folder / ("params.json" if is_mistral else "config.json")).write_text(json.dumps(FAMILIES[family](top_k, heads)))
    return {
        "model": str(folder),
        "config_format": "mistral" if is_mistral else "hf",
        "dtype": "bfloat16",
        "kv_cache_dtype": "fp8_ds_mla" if family == "kimi" else "auto",  # as its multimodal class would choose
        "skip_tokenizer_init": True,
    }


def seed_weights(model):
    """Scaled so that attention is sharp, and decides the output. vLLM's dummies would make all keys alike."""
    import torch

    for name, weight in model.named_parameters():
        noise = torch.randn(
            weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())), device="cpu"
        )
        if "embed_tokens" in name or name.endswith("_ape"):
            values = noise
        elif weight.ndim >= 2:
            values = noise * weight[0].numel() ** -0.5 * (3 if "q_b_proj" in name or "q_proj" in name else 1)
        elif "sink" in name:
            values = noise + 10
        else:
            values = noise / 50 + (("norm" in name and not name.endswith("bias")) or name.endswith("ssmax.b"))
        weight.data.copy_(values)
