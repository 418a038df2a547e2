"""Documents packed into a row give what each gives alone."""

import pytest
import torch
import transformers

from weft_attn.integrations.transformers._masks.compact import visibility_of
from weft_attn.integrations.transformers._masks.documents import Positions, number_documents
from weft_attn.integrations.transformers._masks.make import make_mask

from .tiny_models import DEVICE, VOCAB, assert_matches_eager, build, error, gradients, tokens

SHORT, LONG = [4, 1, 6], [5, 1, 12]  # beyond 16 tokens, padding is moved out of the keys

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")


def packed(lengths, **options):
    documents = tokens(1, sum(lengths))[0].split(lengths)
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": document} for document in documents])
    del batch["labels"]
    return transformers.BatchEncoding(batch).to(DEVICE)


def alone(model, lengths):
    return torch.cat([model(document)[0] for document in tokens(1, sum(lengths)).split(lengths, 1)], 1)


def assert_kept_apart(family, lengths, run):
    assert error(run(build(family, "weft"), packed(lengths)), alone(build(family, "eager"), lengths)) <= 1e-4


def by_default(model, batch):
    return model(**batch)[0]


def with_ones(model, batch):
    return model(**batch, attention_mask=torch.ones_like(batch.input_ids))[0]


def with_padding(model, batch):
    """At both ends, with the positions that `generate` and older collators give it."""
    ids, real = (torch.nn.functional.pad(row, (2, 2)) for row in (batch.input_ids, torch.ones_like(batch.input_ids)))
    positions = torch.cat([real.new_tensor([[1, 0]]), batch.position_ids, real.new_tensor([[0, 1]])], 1)
    return model(ids, attention_mask=real, position_ids=positions)[0][:, 2:-2]


def with_a_static_cache(model, batch):
    return model(**batch, past_key_values=transformers.StaticCache(config=model.config, max_cache_len=24))[0]


def in_chunks(model, batch):
    first = model(**{name: row[:, :2] for name, row in batch.items()}, use_cache=True)
    rest = model(**{name: row[:, 2:] for name, row in batch.items()}, past_key_values=first.past_key_values)
    return torch.cat([first[0], rest[0]], 1)


@pytest.mark.parametrize("run", [by_default, with_ones, with_padding, with_a_static_cache, in_chunks])
@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text"])
def test_decoders(family, run, no_interpreter):
    for lengths in SHORT, LONG:
        assert_kept_apart(family, lengths, run)


@pytest.mark.parametrize(("lengths", "run"), [(SHORT, by_default), (LONG, with_padding)])
@pytest.mark.parametrize("family", ["gpt_bigcode", "eurobert"])
def test_models_that_give_positions_to_the_mask_alone_or_to_the_layers_alone(family, lengths, run):
    assert_kept_apart(family, lengths, run)


def test_a_model_that_computes_with_its_mask(no_interpreter):
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        assert_kept_apart("doge", SHORT, by_default)


def test_a_mask_that_is_built_in_full(no_interpreter):
    pixels = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    batch = packed([3, 6])
    batch.input_ids[:, 4:8] = VOCAB - 1
    batch["token_type_ids"] = (batch.input_ids == VOCAB - 1).long()
    batch["attention_mask"] = torch.ones_like(batch.input_ids)
    expected = build("gemma3", "eager")(**{name: row[:, 3:] for name, row in batch.items()}, pixel_values=pixels)[0]
    with pytest.warns(UserWarning, match="no compact form"):
        assert error(build("gemma3", "weft")(**batch, pixel_values=pixels)[0][:, 3:], expected) <= 1e-4


@pytest.mark.parametrize(("lengths", "run"), [(SHORT, by_default), (LONG, with_ones)])
def test_gradients(lengths, run):
    weft, eager = (build("mistral", name, num_hidden_layers=1).requires_grad_() for name in ("weft", "eager"))
    assert error(gradients(weft, run(weft, packed(lengths))), gradients(eager, alone(eager, lengths))) <= 1e-4


@pytest.mark.parametrize(
    ("positions", "real", "cached", "expected"),
    [
        ([0, 1, 0, 0, 1], None, 0, [0, 0, 1, 2, 2]),
        ([2, 3, 4, 2, 3], None, 0, [0, 0, 0, 1, 1]),
        ([7, 8, 0, 1, 2], None, 0, [0, 0, 1, 1, 1]),
        ([0, 1, 9, 10, 10], None, 0, [0] * 5),
        ([1, 1, 0, 1, 2], [0, 0, 1, 1, 1], 0, [0] * 5),
        ([0, 1, 0, 2, 0], [1, 1, 0, 1, 0], 0, [0] * 5),
        ([5, 5, 5, 6, 7], None, 5, [0] * 5),
    ],
    ids=["restarts", "from 2", "begun earlier", "gaps and repeats", "left padding", "holes", "repeats after a cache"],
)
def test_what_counts_as_a_restart(positions, real, cached, expected):
    real = None if real is None else torch.tensor([real], dtype=torch.bool)
    assert number_documents(torch.tensor([positions]), real, cached).tolist() == [expected]


def test_a_single_document_keeps_to_flags():
    assert visibility_of(make_mask(2, 9, 9, Positions(0, torch.arange(9)[None]))).spans is None


@pytest.mark.parametrize(("queries", "cached", "masked"), [(20, 0, True), (4, 30, True), (4, 30, False)])
def test_padded_prompts_and_short_steps_read_nothing_on_the_host(queries, cached, masked, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda tensor: pytest.fail("a value was read"))
    padding = torch.ones(1, cached + queries, dtype=torch.bool) if masked else None
    positions = Positions(cached, torch.arange(queries)[None] % 3)
    mask = make_mask(1, queries, cached + queries, positions, attention_mask=padding)
    assert visibility_of(mask).spans[0, 0, 3].item() == cached + 3


def test_rotary_positions_with_several_axes_mark_no_documents(no_interpreter):
    axes = torch.tensor([[0, 0, 0, 0, 2, 3], [0, 0, 1, 1, 2, 3], [0, 1, 0, 1, 2, 3]], device=DEVICE)
    assert_matches_eager("qwen2_vl_text", lambda model: model(tokens(1, 6), position_ids=axes[:, None])[0])


def test_a_users_4d_mask_overrules_positions(no_interpreter):
    mask = torch.zeros(1, 1, 11, 11, device=DEVICE)
    assert_matches_eager("llama", lambda model: model(**packed(SHORT), attention_mask=mask)[0])


def test_cross_attention_of_equal_length_has_no_documents(no_interpreter):
    def run(model):
        states = torch.randn(1, 11, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        batch = packed(SHORT)
        inputs = {"encoder_hidden_states": states, "encoder_attention_mask": torch.ones_like(batch.input_ids)}
        return model(**batch, **inputs, use_cache=False)[0]

    assert_matches_eager("gpt2", run, add_cross_attention=True)


def test_other_implementations_are_left_as_they_were():
    model, batch = build("llama", "eager"), packed(SHORT)
    causal = torch.full((1, 1, 11, 11), -torch.inf, device=DEVICE).triu(1)
    assert torch.equal(by_default(model, batch), model(**batch, attention_mask=causal)[0])


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process's use of it")
@pytest.mark.parametrize("family", ["minimax_m3_vl_text", "deepseek_v32"])
def test_an_indexer_keeps_documents_apart_or_is_refused(family, no_interpreter, mask_may_expand):
    if family == "deepseek_v32" and not hasattr(transformers.masking_utils, "create_compression_mask"):
        assert_kept_apart(family, SHORT, by_default)  # this release's indexer goes by the mask
    else:
        with pytest.raises(RuntimeError, match="chooses keys across documents"):
            assert_kept_apart(family, SHORT, by_default)


def test_offsets_keep_an_indexer_to_each_document(no_interpreter, mask_may_expand):
    out = by_default(build("deepseek_v32", "weft"), packed(SHORT, return_flash_attn_kwargs=True))
    assert error(out, alone(build("deepseek_v32", "eager"), SHORT)) <= 1e-4
