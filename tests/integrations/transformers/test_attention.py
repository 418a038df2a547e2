"""The attention function's arguments, called as a layer calls it."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import bidirectional_mask_function, sliding_window_causal_mask_function

from weft_attn._reference import verify
from weft_attn.integrations.transformers import _attention

from .tiny_models import DEVICE

attend = AttentionInterface()["weft"]
make_mask = AttentionMaskInterface()["weft"]

QUERIES, KEYS = 5, 7
TOP_LEFT = torch.ones(QUERIES, KEYS, dtype=torch.bool, device=DEVICE).tril()


def layer(**attributes):
    module = torch.nn.Module().eval()
    vars(module).update(attributes)
    return module


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


@pytest.fixture
def qkv():
    return noise(2, 2, QUERIES, 16), noise(2, 2, KEYS, 16), noise(2, 2, KEYS, 32)


def assert_attends(result, qkv, mask=None):
    out, weights = result
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    expected = scaled_dot_product_attention(*(operand.double() for operand in qkv), mask).transpose(1, 2)
    torch.testing.assert_close(out, expected.float())
    assert out.is_contiguous()
    assert weights is None


@pytest.mark.parametrize(
    ("attributes", "is_causal", "expected"),
    [({}, None, None), ({"is_causal": True}, None, TOP_LEFT), ({"is_causal": True}, False, None), ({}, True, TOP_LEFT)],
)
def test_without_a_mask_the_call_or_else_the_layer_decides_causality(qkv, attributes, is_causal, expected):
    assert_attends(attend(layer(**attributes), *qkv, None, is_causal=is_causal), qkv, expected)


def test_without_a_mask_a_single_query_sees_every_key(qkv):
    qkv = qkv[0][:, :, :1], *qkv[1:]
    assert_attends(attend(layer(is_causal=True), *qkv, None), qkv)


def test_a_mask_overrules_causality(qkv):
    mask = make_mask(2, QUERIES, KEYS, mask_function=bidirectional_mask_function, device=DEVICE)
    assert_attends(attend(layer(is_causal=True), *qkv, mask, is_causal=True), qkv)


def test_a_boolean_mask_for_each_head_joins_the_position_bias(qkv):
    mask, bias = noise(2, 2, QUERIES, KEYS) > -0.5, noise(1, 2, QUERIES, KEYS)
    assert_attends(attend(layer(), *qkv, mask, position_bias=bias), qkv, bias.where(mask, -torch.inf))


def test_an_additive_mask_joins_the_position_bias(qkv):
    mask, bias = noise(2, 1, 1, KEYS), noise(1, 2, QUERIES, KEYS)
    assert_attends(attend(layer(), *qkv, mask, position_bias=bias), qkv, mask + bias)


@pytest.mark.filterwarnings("ignore:This model computes with its attention mask")
def test_a_mask_that_the_model_changed_is_used_as_changed(qkv):
    mask = make_mask(2, QUERIES, KEYS, device=DEVICE)
    mask[..., -1] = 0
    assert_attends(attend(layer(), *qkv, mask), qkv, TOP_LEFT | (torch.arange(KEYS, device=DEVICE) == KEYS - 1))


@pytest.mark.filterwarnings("ignore:This model computes with its attention mask")
def test_a_mask_of_another_size_is_refused(qkv):
    with pytest.raises(ValueError, match="bias"):
        attend(layer(), *qkv, make_mask(2, QUERIES, QUERIES, device=DEVICE))


def test_padding_rows_give_zero(qkv):
    padding = torch.arange(KEYS, device=DEVICE).expand(2, -1) >= 4
    out, _ = attend(layer(), *qkv, make_mask(2, QUERIES, KEYS, 2, attention_mask=padding, device=DEVICE))
    assert out[:, :2].eq(0).all()
    assert out[:, 2:].ne(0).all()


def test_padding_rows_give_the_mean_of_the_values_in_a_model_that_may_read_them():
    q, k, v = noise(2, 4, KEYS, 16), noise(2, 2, KEYS, 16), noise(2, 2, KEYS, 32).requires_grad_()
    real = torch.arange(KEYS, device=DEVICE) >= torch.tensor([[3], [0]], device=DEVICE)
    mask = make_mask(2, KEYS, KEYS, attention_mask=real, device=DEVICE, config=PreTrainedConfig())
    out, _ = attend(layer(), q, k, v, mask)
    torch.testing.assert_close(out[0, :3], v[0].mean(1).repeat_interleave(2, 0).expand(3, -1, -1))
    torch.testing.assert_close(torch.autograd.grad(out[0, 0].sum(), v)[0][0], torch.full_like(v[0], 2 / KEYS))


def test_queries_shared_by_the_batch(qkv):
    query, key, value = qkv
    assert_attends(attend(layer(), query[:1], key, value), (query[:1].expand_as(query), key, value))


def test_arguments_meant_for_the_model_are_ignored(qkv):
    assert_attends(attend(layer(), *qkv, None, use_cache=True, position_ids=noise(2, QUERIES), indices=None), qkv)


@pytest.mark.parametrize("first", [0, 1, 4])
def test_without_a_mask_a_query_sees_keys_up_to_its_cache_position(first):
    qkv = noise(2, 2, 3, 16), noise(2, 2, KEYS, 16), noise(2, 2, KEYS, 32)
    result = attend(layer(is_causal=True), *qkv, None, cache_position=torch.arange(3, device=DEVICE) + first)
    assert_attends(result, qkv, torch.ones(3, KEYS, dtype=torch.bool, device=DEVICE).tril(first))


@pytest.mark.parametrize("name", ["block_table", "read_index", "write_index", "block_indices"])
def test_unsupported_arguments_are_refused_by_name(qkv, name):
    with pytest.raises(NotImplementedError, match=f"`{name}`"):
        attend(layer(), *qkv, None, **{name: torch.zeros(1)})


def test_a_sink_for_each_query(qkv):
    query, key, value, sinks = inputs = [t.requires_grad_() for t in (*qkv, noise(2, 2, QUERIES, 1))]
    mask = make_mask(
        2, QUERIES, KEYS, attention_mask=torch.arange(KEYS, device=DEVICE).expand(2, -1) > 0, device=DEVICE
    )
    out, _ = attend(layer(), query, key, value, mask, sinks=sinks)
    scores = (query.double() @ key.double().mT / 4).where(
        TOP_LEFT & (torch.arange(KEYS, device=DEVICE) > 0), -torch.inf
    )
    expected = (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value.double()).transpose(1, 2).float()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, noise(*y.shape)) for y in (out, expected)))


def test_chosen_keys_narrow_the_mask(qkv):
    indices = torch.tensor([0, 3, -1], dtype=torch.int32, device=DEVICE).expand(2, QUERIES, -1)
    chosen = torch.tensor([1, 0, 0, 1, 0, 0, 0], dtype=torch.bool, device=DEVICE)
    mask = make_mask(2, QUERIES, KEYS, device=DEVICE)
    assert_attends(attend(layer(), *qkv, mask, indices=indices), qkv, TOP_LEFT & chosen)


def test_each_head_has_its_own_chosen_blocks(qkv):
    blocks = torch.tensor([[0, 2], [1, -1]], device=DEVICE)[None, :, None].expand(2, -1, QUERIES, -1)
    chosen = torch.tensor([[1, 1, 1, 0, 0, 0, 1], [0, 0, 0, 1, 1, 1, 0]], dtype=torch.bool, device=DEVICE)
    result = attend(layer(indexer=layer(block_size=3)), *qkv, None, block_indices=blocks)
    assert_attends(result, qkv, chosen[None, :, None])


@pytest.mark.parametrize("biased", [False, True])
def test_a_padded_prefill_with_holes(biased):
    qkv = noise(2, 2, 20, 16), noise(2, 1, 20, 16), noise(2, 1, 20, 32)
    real = noise(2, 20) > -0.3
    real[:, 0] = True
    seen = torch.ones(20, 20, dtype=torch.bool, device=DEVICE).tril() & real[:, None, None]
    bias = noise(1, 2, 20, 20) if biased else None
    poisoned = [rows.where(real[:, None, :, None], torch.nan) for rows in qkv[1:]]
    mask = make_mask(2, 20, 20, attention_mask=real, device=DEVICE)
    result = attend(layer(), qkv[0], *poisoned, mask, position_bias=bias)
    assert_attends(result, qkv, bias.where(seen, -torch.inf) if biased else seen)


def offsets(*bounds):
    return torch.tensor(bounds, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("extra", ["nothing", "padding", "bias"])
def test_offsets_keep_sequences_apart(extra, monkeypatch):
    qkv = noise(2, 2, KEYS, 16), noise(2, 1, KEYS, 16), noise(2, 1, KEYS, 32)
    bounds, sequence = offsets(0, 5, 7, 7, 9, 14), offsets(0, 0, 0, 0, 0, 1, 1, 3, 3, 4, 4, 4, 4, 4).view(2, 1, KEYS, 1)
    seen = torch.ones(KEYS, KEYS, dtype=torch.bool, device=DEVICE).tril().triu(-2) & (sequence == sequence.mT)
    real = bias = None
    if extra == "padding":
        real = torch.arange(KEYS, device=DEVICE).expand(2, -1) != 3
        seen = seen & real[:, None, None]
    elif extra == "bias":
        bias = noise(1, 2, KEYS, KEYS)
        seen = bias.where(seen, -torch.inf)
    else:
        monkeypatch.delattr(_attention, "attention_by_head")  # plain packing takes the ragged call, without spans
    window = sliding_window_causal_mask_function(3)
    mask = make_mask(2, KEYS, KEYS, mask_function=window, attention_mask=real, device=DEVICE)
    result = attend(layer(), *qkv, mask, position_bias=bias, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    assert_attends(result, qkv, seen)


def test_offsets_align_causality_with_the_end_of_each_sequence(qkv):
    qkv = [operand[:1] for operand in qkv]
    first, second = (torch.ones(queries, queries + 1, device=DEVICE).tril(1) for queries in (2, 3))
    result = attend(layer(is_causal=True), *qkv, None, cu_seq_lens_q=offsets(0, 2, 5), cu_seq_lens_k=offsets(0, 3, 7))
    assert_attends(result, qkv, torch.block_diag(first, second).bool())


def test_bad_offsets_are_refused_by_name(qkv):
    queries, keys = offsets(0, 5, 10), offsets(0, 7, 14)
    with pytest.raises(TypeError, match="`cu_seq_lens_k` as a tensor"):
        attend(layer(), *qkv, None, cu_seq_lens_q=queries)
    with pytest.raises(ValueError, match="`cu_seq_lens_q` must have shape"):
        attend(layer(), *qkv, None, cu_seq_lens_q=queries[None], cu_seq_lens_k=keys)
    with pytest.raises(NotImplementedError, match="with a cache"):
        attend(layer(is_causal=True), *qkv, None, position_bias=noise(KEYS), cu_seq_lens_q=queries, cu_seq_lens_k=keys)


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process's use of it")
def test_offsets_meant_for_other_tokens_are_refused(qkv):
    with pytest.raises(RuntimeError, match="`cu_seq_lens_k` must run from 0 to the number of tokens"):
        attend(layer(), *qkv, None, cu_seq_lens_q=offsets(0, 5, 10), cu_seq_lens_k=offsets(0, 5, 10))


def test_weft_verify_names_the_layer(qkv, monkeypatch, caplog):
    monkeypatch.setattr(verify, "_period", lambda: 1)
    monkeypatch.setattr(verify, "find_fault", lambda *arguments: "a planted fault")
    attend(layer(layer_idx=3), *qkv, None)
    assert "Module 3 differs from the reference" in caplog.text


def test_dropout_acts_in_training_alone(qkv):
    with pytest.raises(AssertionError):
        assert_attends(attend(layer().train(), *qkv, None, dropout=0.1), qkv)
    assert_attends(attend(layer(), *qkv, None, dropout=0.1), qkv)


def test_asking_for_the_weights_warns(qkv):
    with pytest.warns(UserWarning, match="output_attentions"):
        attend(layer(), *qkv, None, output_attentions=True)


def mean_of_seen(values, queries, mask):
    """With q = 0, each row is the mean of the values that it sees."""
    v = torch.tensor(values, dtype=torch.float32, device=DEVICE)[None, None, :, None].repeat(1, 1, 1, 16)
    out, _ = attend(layer(), v.new_zeros(1, 1, queries, 16), v, v, mask)
    return out[0, :, 0, 0].tolist()


def test_padding_reaches_the_kernels():
    mask = make_mask(1, 4, 4, attention_mask=torch.tensor([[False, False, True, True]], device=DEVICE), device=DEVICE)
    assert mean_of_seen([1, 2, 3, 4], 4, mask) == pytest.approx([0, 0, 3, 3.5])


def test_the_unfilled_slots_of_a_static_cache_are_not_attended():
    mask = make_mask(1, 1, 8, q_offset=torch.tensor(2, device=DEVICE), device=DEVICE)
    assert mean_of_seen([1, 2, 3, 0, 0, 0, 0, 0], 1, mask) == pytest.approx([2])
