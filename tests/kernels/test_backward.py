"""The backward pass, with every option."""

import math

import pytest
import torch
from batches import DEVICE, DTYPES, Batch, ints
from gradients import check, gradients, randn

import weft_attn

layouts = pytest.mark.parametrize("layout", ["dense", "ragged"])
QUERIES, KEYS = 40, 140


def batch_of(layout):
    lengths = [(QUERIES, KEYS)] if layout == "dense" else [(20, 7), (0, 9), (QUERIES, KEYS), (3, 0)]
    return Batch(layout, lengths, 4, 1, padding=3)


OPTIONS = {
    "plain": lambda: {},
    "causal": lambda: {"causal": True, "sinks": randn(4), "softcap": 2.0},
    "window": lambda: {"causal": "top_left", "window": (30, None), "leading_keys": 3, "scale": -0.2},
    "two_sided": lambda: {"window": (70, 5), "alibi_slopes": randn(4).abs() / 8, "k_scale": 0.5, "v_scale": 3.0},
    "masks": lambda: {"mask": randn(QUERIES, KEYS) > -1, "packed_mask": weft_attn.pack_mask(randn(KEYS) > -1)},
    "dropout": lambda: {"causal": True, "dropout_p": 0.3, "dropout_seed": 5},
    "bias": lambda: {"causal": True, "bias": randn(4, QUERIES, KEYS), "sinks": randn(4)},
}


@layouts
@pytest.mark.parametrize("name", OPTIONS)
def test_options(layout, name):
    check(batch_of(layout), **OPTIONS[name]())


@pytest.mark.parametrize("dtype", DTYPES)
def test_tiles_that_need_no_mask(dtype, tier):
    check(Batch("dense", [(140, 200)], 2, 1, 64, dtype=dtype, head_major=True), causal=True)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "value_dim"), [(7, 1, 40, 24), (2, 2, 192, 128), (70, 1, 16, 16)])
def test_shapes(heads, kv_heads, dim, value_dim):
    check(Batch("dense", [(11, 40)], heads, kv_heads, dim, value_dim), causal=True)


@pytest.mark.parametrize("shape", [(2, 2, 20, 70), (2, 1, 1, 70), (20, 1), ()])
def test_a_broadcast_bias_gets_the_sum(shape):
    check(Batch("dense", [(20, 70)] * 2, 2, 1), bias=randn(*shape), sinks=randn(2))


@layouts
def test_spans(layout):
    batch = batch_of(layout)
    starts = torch.arange(batch.q.shape[-3], device=DEVICE) // 15 * 45
    check(batch, key_spans=(starts, starts + 20))


@layouts
def test_padding_of_nan_gets_zero_and_spoils_nothing(layout):
    batch, true = Batch(layout, [(40, 90)] * 3), [(40, 90), (2, 70), (9, 0)]
    for request, (length, keys) in enumerate(true):
        batch.q.view(3, 40, 4, 32)[request, length:] = math.nan
        for cache in batch.k, batch.v:
            batch.fill(cache, request, torch.full((90 - keys, 1, 1), math.nan), first=keys)
    query_lengths, key_lengths = ints(true).T
    found = check(batch, causal=True, query_lengths=query_lengths, key_lengths=key_lengths)
    assert not found["q"].view(3, 40, -1)[1, 2:].any()


def test_left_padding_hides_whole_rows_and_keys_of_nan():
    batch = Batch("dense", [(40, 40)])
    batch.k[0, :9] = batch.v[0, :9] = math.nan
    found = check(batch, causal=True, softcap=3.0, mask=torch.arange(40, device=DEVICE) >= 9)
    assert not found["q"][0, :9].any()


def test_rows_that_an_additive_mask_hides_whole_weigh_every_key_alike():
    bias = torch.zeros(20, 70, device=DEVICE)
    bias[:5] = bias[:, :9] = torch.finfo(torch.float32).min
    # On one request, the ratio of two float32 errors is chance: it follows the order in which each side sums.
    check(Batch("dense", [(20, 70)] * 4, dtype=torch.float32), bias=bias)


@pytest.mark.parametrize("lengths", [(0, 5), (3, 0)])
def test_empty_inputs(lengths):
    batch = Batch("dense", [lengths])
    found = gradients(batch, lambda **given: batch.run(out=None, **given), {"bias": randn(4, 1, 1)})
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.gpu
def test_a_training_shape_and_repeatable_bits(tier):
    batch, options = Batch("dense", [(2000, 2000)] * 2, 8, 2, 128, dtype=torch.bfloat16), {"causal": True}
    repeats = [gradients(batch, lambda **given: batch.run(out=None, **given), options) for _ in range(20)]
    found = check(batch, **options)
    assert all(torch.equal(again[name], found[name]) for again in repeats for name in found)


BLIND = {  # each leaves the first 15 of 40 queries no key
    "mask": lambda token: {"mask": token[:, None] >= 15},
    "bias": lambda token: {"bias": torch.where(token[:, None] >= 15, 0.0, -math.inf)},
    "spans": lambda token: {"key_spans": (token * 0, token - 14)},
    "causal": lambda token: {"causal": True},
    "together": lambda token: {"causal": "top_left", "mask": token[:25] >= 15},
}


@pytest.mark.parametrize("name", BLIND)
def test_queries_that_see_no_key_may_hold_nan(name):
    batch = Batch("dense", [(40, 25)], 2, 1)
    batch.q[0, :15] = math.nan
    found = check(batch, softcap=5.0, sinks=randn(2), **BLIND[name](torch.arange(40, device=DEVICE)))
    assert not found["q"][0, :15].any()


def test_keys_between_spans_may_hold_nan():
    batch, starts = Batch("dense", [(40, 90)]), torch.arange(40, device=DEVICE) // 20 * 50
    batch.k[0, 30:50] = batch.v[0, 30:50] = math.nan
    assert not check(batch, key_spans=(starts, starts + 30))["k"][0, 30:50].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("factor", [1000, 8000])
@pytest.mark.parametrize("length", [20, 200])
def test_huge_scores_give_each_query_to_one_key(dtype, factor, length, tier):
    batch = Batch("dense", [(length, length)], 2, 2, 64, dtype=dtype)
    batch.q, batch.k = batch.q * factor, batch.k * factor
    found = gradients(batch, lambda **given: batch.run(out=None, **given), {})
    want = gradients(batch, batch.reference, {})["v"]
    assert all(gradient.isfinite().all() for gradient in found.values())
    torch.testing.assert_close(found["v"], want)
