"""Tiny models whose random weights are large enough that wrong attention shows in their output."""

import copy

import torch
import transformers

import weft_attn.integrations.transformers  # noqa: F401

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float32]
VOCAB, HIDDEN, WINDOW = 64, 32, 4

_TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": HIDDEN, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_MHA = _TOKENS | _LAYERS | {"max_position_embeddings": 128}
_GQA = _MHA | {"num_key_value_heads": 1, "head_dim": 16}
_ALTERNATING = _GQA | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_MLA = (  # values narrower than keys
    _MHA
    | {"num_key_value_heads": 2, "first_k_dense_replace": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
)
_INDEXER = {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 8}
_DSA = _MLA | _INDEXER | {"mlp_layer_types": ["dense"] * 2}
_SHARED_CHOICES = _DSA | {"indexer_types": ["full", "shared"]}
_HYBRID = ["full_attention", "linear_attention"]  # these configs give the first an indexer
_QWEN4 = (
    _GQA
    | {"layer_types": _HYBRID, "hc_count": 2, "hc_lowrank": 8}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    | {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2}
)
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}

SPARSE = {  # an indexer chooses each query's keys
    "deepseek_v32": _MLA | _INDEXER,
    "glm_moe_dsa": _SHARED_CHOICES,
    "glm5_next_text": _DSA
    | {"qk_rope_head_dim": 0, "index_kpool": 2, "hc_mult": 2, "hc_sinkhorn_iters": 2}
    | {"layer_types": _HYBRID, "linear_head_dim": 8, "linear_num_heads": 2},
    "mistral_large4_text": _SHARED_CHOICES,
    "hy_v4": _SHARED_CHOICES | {"hc_mult": 2},
    "hy_v4_vl_text": _SHARED_CHOICES | {"hc_mult": 2, "rope_parameters": {"mrope_section": [2, 1, 1]}},
    "axk2": _DSA,
    "dots3_note_text": _DSA | {"layer_types": ["indexed_attention"] * 2},
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _EXPERTS,
    "qwen4_exp_text": _QWEN4 | _EXPERTS,
}
CONFIGS = SPARSE | {
    "llama": _GQA,
    "mistral": _GQA | {"sliding_window": WINDOW},
    "qwen3": _GQA | {"head_dim": 32},
    "gpt2": _TOKENS | {"n_embd": HIDDEN, "n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 8},
    "gemma3": {  # an image's tokens see one another
        "text_config": _ALTERNATING,
        "vision_config": _LAYERS | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": VOCAB - 1,
    },
    "gemma2": _ALTERNATING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": _ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2},  # sinks; no route can flip
    "llama4_text": _GQA
    | {"moe_layers": [], "intermediate_size_mlp": 32, "attention_chunk_size": WINDOW, "no_rope_layers": [1, 0]},
    "deepseek_v3": _MLA,
    "minimax_m3_vl_text": _GQA  # chooses blocks of keys
    | {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32}
    | {"rotary_dim": 8, "index_n_heads": 1, "index_head_dim": 16, "index_block_size": 2, "index_topk_blocks": 2},
    "recurrent_gemma": _MHA  # its convolution reads padded rows
    | {"lru_width": HIDDEN, "attention_window_size": WINDOW, "block_types": ["attention", "recurrent"]},
    "gpt_bigcode": _TOKENS | {"n_embd": HIDDEN, "n_layer": 2, "n_head": 2},  # only its mask gets position_ids
    "eurobert": _GQA | {"mask_token_id": 3},  # only its layers get position_ids
    "qwen2_vl_text": _GQA | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "falcon": _TOKENS | {"hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2},
    "whisper": _TOKENS
    | {"d_model": HIDDEN, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
    | {"num_mel_bins": 8, "max_source_positions": 6, "begin_suppress_tokens": None},
    "doge": _MHA | {"num_key_value_heads": 1},  # makes a bias from the mask
    "bloom": _TOKENS | {"hidden_size": HIDDEN, "n_layer": 2, "n_head": 2},  # takes the mask, and attends by itself
    "bert": _MHA,
    "modernbert": _MHA
    | {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "vit": _LAYERS | {"image_size": 12, "patch_size": 4},
    "t5": _TOKENS  # position bias and cross attention
    | {"d_model": HIDDEN, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}
_HEADLESS = "bert modernbert vit eurobert qwen2_vl_text glm5_next_text mistral_large4_text hy_v4_vl_text"
_CLASSES = dict.fromkeys(_HEADLESS.split(), "AutoModel") | {
    "gemma3": "AutoModelForImageTextToText",
    "t5": "AutoModelForSeq2SeqLM",
    "whisper": "AutoModelForSpeechSeq2Seq",
}


def build(family, implementation, dtype=torch.float32, **overrides):
    """The same weights on every call, exact in bfloat16."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family] | overrides))
    auto = getattr(transformers, _CLASSES.get(family, "AutoModelForCausalLM"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = auto.from_config(config, attn_implementation=implementation, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("sinks") or "relative_attention_bias" in name:
            parameter.copy_(noise.bfloat16())
        elif parameter.ndim > 1:
            unscaled_query = family == "t5" and name.endswith(".q.weight")
            parameter.copy_((noise * HIDDEN**-0.5 / (4 if unscaled_query else 1)).bfloat16())
        elif name.endswith("bias"):
            parameter.zero_()
    return model.to(DEVICE).eval()


def tokens(batch, length):
    return torch.randint(3, VOCAB - 1, (batch, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def padded(length):
    """A padding mask with one row of each kind: padded on the left, on the right, and with holes."""
    mask = torch.ones(3, length, dtype=torch.long, device=DEVICE)
    mask[0, :3] = mask[1, -3:] = mask[2, 2:6:2] = 0
    return mask


def generated_logits(model, steps=3, length=9, **options):
    """Logits along a fixed path of tokens, for a left-padded prompt and one with holes."""
    output = model.generate(
        tokens(2, length),
        attention_mask=padded(length)[::2],
        max_new_tokens=steps,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, seen: [5 + row + len(seen)],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


def gradients(model, outputs):
    """Of every parameter, as one vector, for a loss that weighs each output differently."""
    weights = torch.arange(outputs.numel(), device=DEVICE).sin().view_as(outputs)
    (outputs.float() * weights).sum().backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def error(actual, expected):
    """The largest difference, as a share of the expected values' root mean square."""
    assert actual.shape == expected.shape
    return ((actual.float() - expected).abs().max() / expected.square().mean().sqrt()).item()


def assert_matches_eager(family, run, dtype=torch.float32, **overrides):
    """`run(model)` on Weft is float32 eager's, to rounding: in half precision, three times eager's own error."""
    expected = run(build(family, "eager", **overrides))
    limit = 1e-4 if dtype == torch.float32 else 3 * error(run(build(family, "eager", dtype, **overrides)), expected)
    assert error(run(build(family, "weft", dtype, **overrides)), expected) <= limit, "Weft differs from eager"
