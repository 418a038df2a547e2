"""Under batch invariance, each sequence reaches the kernels as a request of its own, with its keys at their positions.

That is the form that keeps a token's bits. `vllm/test_equal_bits_gpu.py` compares the bits themselves.
"""

import pytest
import torch
import transformers

import weft_attn
from weft_attn.integrations.transformers import _attention

from .test_documents import (
    LONG,
    SHORT,
    alone,
    by_default,
    in_chunks,
    packed,
    with_a_static_cache,
    with_ones,
    with_padding,
)
from .tiny_models import DEVICE, WINDOW, assert_matches_eager, build, error, gradients, padded, tokens

AS_IN_VLLM = {"scale", "softcap", "sinks", "causal", "window", "max_query_length", "batch_invariant"}

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setenv("WEFT_BATCH_INVARIANT", "1")


@pytest.fixture
def calls(monkeypatch, no_interpreter):
    """Each call's options. A bias by a key's index in its request makes any move of a key show in the output."""
    seen, ragged, dense = [], weft_attn.ragged_attention, _attention.attention_by_head

    def marked(options, keys):
        seen.append(options)
        return {**options, "bias": torch.arange(keys, device=DEVICE).square().sin()}

    monkeypatch.setattr(weft_attn, "ragged_attention", lambda *a, **o: ragged(*a, **marked(o, len(a[1]))))
    monkeypatch.setattr(_attention, "attention_by_head", lambda q, k, v, o: dense(q, k, v, marked(o, k.shape[2])))
    return seen


def assert_same_form(actual, expected, calls):
    assert all(options["batch_invariant"] and options.keys() <= AS_IN_VLLM for options in calls)
    assert error(actual, expected) <= 1e-4


def without_a_cache(model, batch):
    return model(**batch, use_cache=False)[0]


def by_offsets(model, batch):
    return model(**packed(LONG, return_flash_attn_kwargs=True))[0]


@pytest.mark.parametrize("run", [by_default, without_a_cache, by_offsets, with_ones, with_padding, with_a_static_cache])
@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_packed_documents(family, run, calls):
    model = build(family, "weft")
    assert_same_form(run(model, packed(LONG)), alone(model, LONG), calls)


@pytest.mark.parametrize(
    ("family", "run"), [("llama", in_chunks), ("gpt_bigcode", with_padding), ("eurobert", with_padding)]
)
def test_documents_however_a_model_hears_of_them(family, run, calls):
    model = build(family, "weft")
    assert_same_form(run(model, packed(SHORT)), alone(model, SHORT), calls)


def test_the_keys_of_documents_move_without_the_setting(calls, monkeypatch):
    monkeypatch.setenv("WEFT_BATCH_INVARIANT", "0")
    model = build("llama", "weft")
    assert error(by_default(model, packed(SHORT)), alone(model, SHORT)) > 0.1


@pytest.mark.parametrize("switch", ["keyword", "VLLM_BATCH_INVARIANT"])
def test_the_other_switches(switch, calls, monkeypatch):
    monkeypatch.delenv("WEFT_BATCH_INVARIANT")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(switch != "keyword")))
    model, keyword = build("mistral", "weft"), {"batch_invariant": True} if switch == "keyword" else {}
    expected = torch.cat([model(document, **keyword)[0] for document in tokens(1, 11).split(SHORT, 1)], 1)
    assert_same_form(model(**packed(SHORT), **keyword)[0], expected, calls)


def test_the_keyword_overrules_the_setting(calls):
    build("llama", "weft")(tokens(1, 3), batch_invariant=False)
    assert ["batch_invariant" in options for options in calls] == [False, False]


def in_a_batch_and_alone(model, length):
    ids, real = tokens(3, length), padded(length).bool()
    positions = (real.cumsum(1) - 1).clamp(min=0)
    yield model(ids, attention_mask=real, position_ids=positions)[0][real]
    yield torch.cat([model(row[kept][None])[0][0] for row, kept in zip(ids, real, strict=True)])


@pytest.mark.parametrize("length", [9, 20])
@pytest.mark.parametrize("family", ["gpt_oss", "bert", "modernbert"])
def test_padding_on_either_side_and_holes(family, length, calls):
    assert_same_form(*in_a_batch_and_alone(build(family, "weft"), length), calls)


def test_gradients_through_the_kernels():
    models = [build("mistral", name, num_hidden_layers=1).requires_grad_() for name in ("weft", "eager")]
    batched, (_, separate) = next(in_a_batch_and_alone(models[0], 7)), in_a_batch_and_alone(models[1], 7)
    assert error(gradients(models[0], batched), gradients(models[1], separate)) <= 1e-4


def generate(model, ids, real, **options):
    return model.generate(
        ids, attention_mask=real, min_new_tokens=5, max_new_tokens=5, do_sample=False, output_logits=True,
        return_dict_in_generate=True, disable_compile=True, **options,
    )  # fmt: skip


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("length", "padding"), [(WINDOW - 1, [0, 1]), (9, [0]), (9, [0, 3, 8])], ids=str)
def test_generate_with_left_padding_and_a_sliding_cache(cache, length, padding, calls):
    model = build("gpt_oss", "weft")
    real = torch.arange(length, device=DEVICE) >= torch.tensor(padding, device=DEVICE)[:, None]
    output = generate(model, tokens(len(padding), length), real.long(), cache_implementation=cache)
    expected = [model(row[None, first:-1])[0][0, -5:] for row, first in zip(output.sequences, padding, strict=True)]
    assert_same_form(torch.stack(output.logits, 1), torch.stack(expected), calls)


def test_cross_attention_to_padded_states(no_interpreter):
    def run(model):
        states = torch.randn(3, 9, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        return model(tokens(3, 4), encoder_hidden_states=states, encoder_attention_mask=padded(9))[0]

    assert_matches_eager("gpt2", run, add_cross_attention=True)


def test_checkpointing_keeps_the_form(calls):
    models = [build("mistral", "weft").requires_grad_().train() for _ in range(2)]
    models[0].gradient_checkpointing_enable({"use_reentrant": True})
    checkpointed = gradients(models[0], with_padding(models[0], packed(SHORT)))
    assert_same_form(checkpointed, gradients(models[1], alone(models[1], SHORT)), calls)


def with_a_full_mask(model):
    model(tokens(1, 3), attention_mask=torch.ones(1, 1, 3, 3, dtype=torch.bool, device=DEVICE))


def with_offsets_and_padding(model):
    with_ones(model, packed(SHORT, return_flash_attn_kwargs=True))


def in_continuous_batching(model):
    states, offsets = torch.ones(1, 1, 2, 16, device=DEVICE), torch.tensor([0, 2], device=DEVICE)
    step = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 2, "read_index": []}
    transformers.AttentionInterface()["weft"](model.model.layers[0].self_attn, states, states, states, **step)


@pytest.mark.parametrize(
    ("family", "run", "case"),
    [
        ("deepseek_v3", lambda model: model(tokens(1, 3)), "MLA"),
        ("llama4_text", lambda model: model(tokens(1, 9)), "chunked attention"),
        ("t5", lambda model: model.encoder(tokens(1, 3)), "`position_bias`"),
        ("gpt2", lambda model: model.train()(tokens(1, 3)), "dropout"),
        ("llama", with_a_full_mask, "a full attention mask"),
        ("llama", with_offsets_and_padding, "`cu_seq_lens_q` beside padding"),
        ("mistral", lambda model: generate(model, tokens(3, 9), padded(9)), "padding after real tokens"),
        ("mistral", in_continuous_batching, "a sliding window in continuous batching"),
    ],
)
def test_what_cannot_keep_the_bits_is_refused_by_name(family, run, case, no_interpreter):
    with pytest.raises(NotImplementedError, match=case) as refusal:
        run(build(family, "weft"))
    assert "batch_invariant" in str(refusal.value)


def test_mla_is_refused_also_where_the_latents_differ_by_layer(no_interpreter):
    model = build("dots3_note_text", "weft", layer_types=["sliding_attention", "indexed_attention"])
    with pytest.raises(NotImplementedError, match="MLA"):
        model(tokens(1, 3))
