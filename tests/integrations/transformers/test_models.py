"""Whole models on Weft's kernels, against transformers' eager attention."""

import pytest
import torch
import transformers

from weft_attn.integrations.transformers import _attention
from weft_attn.integrations.transformers._masks.empty_rows import ATTENTION_ONLY

from .tiny_models import (
    CONFIGS,
    DEVICE,
    DTYPES,
    VOCAB,
    assert_matches_eager,
    build,
    error,
    generated_logits,
    padded,
    tokens,
)

LENGTH = 9
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text", "deepseek_v3"]

# A model that needs its mask in full has to say so here.
pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def unpadded_batch(model):
    return model(tokens(1, LENGTH))[0]


def padded_batch(model):
    mask = padded(LENGTH)
    return model(tokens(3, LENGTH), attention_mask=mask)[0][mask.bool()]


@each_dtype
@pytest.mark.parametrize("run", [unpadded_batch, padded_batch])
@pytest.mark.parametrize("family", [*DECODERS, "bert", "modernbert"])
def test_forward(family, run, dtype):
    assert_matches_eager(family, run, dtype)


@each_dtype
@pytest.mark.parametrize("family", [*DECODERS, "t5"])
def test_generate(family, dtype):
    assert_matches_eager(family, generated_logits, dtype)


@each_dtype
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma3_text", "falcon"])
def test_a_long_prompt_and_one_step(family, dtype):
    if family == "falcon" and hasattr(transformers.models.falcon.modeling_falcon, "FALCON_ATTENTION_CLASSES"):
        pytest.skip("this version's Falcon refuses every registered implementation")
    assert_matches_eager(family, lambda model: generated_logits(model, steps=2, length=18), dtype)


def in_chunks(model):
    ids, mask = tokens(3, LENGTH), padded(LENGTH)
    cache = model(ids[:, :5], attention_mask=mask[:, :5], use_cache=True).past_key_values
    return model(ids[:, 5:], attention_mask=mask, past_key_values=cache).logits[mask[:, 5:].bool()]


def with_a_static_cache(model):
    return generated_logits(model, cache_implementation="static", disable_compile=True)


@pytest.mark.parametrize("run", [unpadded_batch, padded_batch, in_chunks, generated_logits, with_a_static_cache])
def test_a_model_that_chooses_blocks_of_keys(run):
    assert_matches_eager("minimax_m3_vl_text", run)


@pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "create_compression_mask"), reason="the layer passes a mask"
)
def test_a_layer_that_keeps_its_mask_is_refused_if_built_before_the_import():
    model = build("minimax_m3_vl_text", "weft")
    model.model.layers[0].self_attn._forward_pre_hooks.clear()
    with pytest.raises(NotImplementedError, match="before loading the model"):
        padded_batch(model)


@pytest.mark.parametrize("length", [LENGTH, 18])
def test_padded_rows_that_reach_real_tokens_are_eagers(length):
    def run(model):
        return model(tokens(3, length), attention_mask=padded(length), use_cache=False).logits

    assert_matches_eager("recurrent_gemma", run)


@pytest.mark.parametrize("family", ATTENTION_ONLY)
def test_models_whose_padded_rows_stay_zero_keep_them_from_real_tokens(family, monkeypatch):
    if family not in CONFIGS:
        monkeypatch.setitem(CONFIGS, family, CONFIGS["llama"] | {"num_local_experts": 2, "num_experts_per_tok": 2})
    model, mask = build(family, "eager"), padded(LENGTH)
    embeddings = model.get_input_embeddings()(tokens(3, LENGTH)).requires_grad_()
    model(inputs_embeds=embeddings, attention_mask=mask).logits[mask.bool()].square().sum().backward()
    assert torch.equal(embeddings.grad.ne(0).any(2), mask.bool())


@each_dtype
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_generate_with_a_static_cache(family, dtype):
    assert_matches_eager(family, with_a_static_cache, dtype)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_several_tokens_onto_a_cache(family):
    def run(model):
        ids = tokens(1, LENGTH)
        return model(ids[:, 6:], past_key_values=model(ids[:, :6], use_cache=True).past_key_values).logits

    assert_matches_eager(family, run)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_documents_packed_by_position(family):
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2]], device=DEVICE)
    assert_matches_eager(family, lambda model: model(tokens(1, LENGTH), position_ids=positions, use_cache=False).logits)


@each_dtype
def test_encoder_decoder(dtype):
    def run(model):
        mask = padded(LENGTH)
        inputs = {"input_ids": tokens(3, 12), "attention_mask": padded(12), "decoder_input_ids": tokens(3, LENGTH)}
        return model(**inputs, decoder_attention_mask=mask).logits[mask.bool()]

    assert_matches_eager("t5", run, dtype)


@each_dtype
def test_images(dtype):
    pixels = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert_matches_eager("vit", lambda model: model(pixels.to(DEVICE, model.dtype))[0], dtype)


def test_text_with_an_image_gets_a_full_mask():
    pixels = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    ids = tokens(1, LENGTH)
    ids[:, 2:6] = VOCAB - 1
    inputs = {"input_ids": ids, "pixel_values": pixels, "token_type_ids": (ids == VOCAB - 1).long()}
    with pytest.warns(UserWarning, match="no compact form"):
        assert_matches_eager("gemma3", lambda model: model(**inputs).logits)


@each_dtype
def test_speech(dtype):
    audio = torch.randn(1, 8, 12, generator=torch.Generator().manual_seed(0)).bfloat16()

    def run(model):
        return model(audio.to(DEVICE, model.dtype), decoder_input_ids=tokens(1, LENGTH)).logits

    assert_matches_eager("whisper", run, dtype)


@each_dtype
def test_a_users_4d_mask_gets_no_causality_added(dtype):
    seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).tril()
    seen[:4, :4], seen[6:, 1] = True, False

    def run(model):
        mask = torch.where(seen, 0, torch.finfo(model.dtype).min).to(model.dtype)
        return model(tokens(2, LENGTH), attention_mask=mask[None, None], use_cache=False).logits

    assert_matches_eager("llama", run, dtype)


@pytest.mark.parametrize("family", ["doge", "bloom"])
def test_models_that_compute_with_their_mask(family):
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        assert_matches_eager(family, padded_batch)


@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_packed_by_offsets_equal_each_one_alone(use_cache):
    documents = tokens(1, LENGTH)[0].split([6, 3])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = transformers.BatchEncoding(collate([{"input_ids": document} for document in documents])).to(DEVICE)
    eager = build("mistral", "eager")
    expected = torch.cat([eager(document[None]).logits for document in documents], 1)
    assert error(build("mistral", "weft")(**batch, use_cache=use_cache).logits, expected) <= 1e-4


def test_autocast():
    expected = padded_batch(build("llama", "eager"))
    with torch.autocast(DEVICE, torch.float16):
        eager, weft = (padded_batch(build("llama", name)) for name in ("eager", "weft"))
    assert error(weft, expected) <= 3 * error(eager, expected)


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("llama", "mask"),
        ("llama", "causal"),
        ("mistral", "window"),
        ("llama4_text", "key_spans"),
        ("gemma2", "softcap"),
        ("gemma2", "scale"),
        ("gpt_oss", "sinks"),
    ],
)
def test_the_comparison_notices_a_lost_option(family, option, monkeypatch):
    attention = _attention.attention_by_head

    def forgetful(q, k, v, options):
        options.pop(option, None)
        return attention(q, k, v, options)

    monkeypatch.setattr(_attention, "attention_by_head", forgetful)
    with pytest.raises(AssertionError, match="Weft differs from eager"):
        assert_matches_eager(family, padded_batch)
