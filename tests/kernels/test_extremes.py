"""NaN that nothing sees, and numbers at the ends of float32's range."""

import math

import pytest
import torch
from batches import DEVICE, LAYOUTS, Batch, ints

import weft_attn

LOWEST = torch.finfo(torch.float32).min


def spans_with_gaps(queries, keys):
    """Runs of queries, out of order, each with its own keys. Some see none, and some keys are nobody's."""
    run = torch.arange(queries, device=DEVICE) // max(1, queries // 7) * 3 % 8
    starts = run * (keys // 8) + 3
    return starts, torch.where(run == 4, 0, starts + keys // 16 + torch.arange(queries, device=DEVICE) % 3)


def hide(batch, seen):
    """Put NaN in the keys of the first request that no query sees."""
    for key in (~seen).nonzero().flatten().tolist():
        for cache in batch.k, batch.v:
            batch.fill(cache, 0, torch.full((1, 1, 1), math.nan), first=key)


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize(
    ("layout", "queries", "options"),
    [
        ("dense", 2, {}),
        ("dense", 150, {}),
        ("ragged", 150, {"num_splits": 3}),
        ("paged", 9, {}),
        ("paged", 150, {"causal": True}),
        ("dense", 40, {"window": (30, 0), "leading_keys": 200}),
        ("paged", 40, {"batch_invariant": True}),
    ],
)
@pytest.mark.parametrize("heads", [1, 4])
def test_keys_between_spans_may_hold_nan(layout, queries, options, heads):
    batch, (starts, ends) = Batch(layout, [(queries, 400)], heads, 1, 64), spans_with_gaps(queries, 400)
    key = torch.arange(400, device=DEVICE)
    hide(batch, ((key >= starts[:, None]) & (key < ends[:, None])).any(0))
    batch.check(key_spans=(starts, ends), **options)


@pytest.mark.hopper
def test_gaps_in_a_short_chunk_whose_keys_the_planner_splits():
    batch, spans = Batch("paged", [(70, 20000)], dim=128), spans_with_gaps(70, 20000)
    batch.fill(batch.v, 0, torch.full((1000, 1, 1), math.nan), first=1400)
    batch.check(key_spans=spans)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("limit", ["causal", "window", "key_spans"])
def test_keys_that_a_mask_and_another_option_hide_together_may_hold_nan(layout, limit):
    batch, token = Batch(layout, [(40, 40)], 2, 1), torch.arange(40, device=DEVICE)
    hide(batch, token < 25)
    options = {"causal": True, "window": (3, 0), "key_spans": (token * 0, token + 1)}
    batch.check(mask=token[:, None] < 25, **{limit: options[limit]})


@pytest.mark.parametrize("bias", [LOWEST, -1e30, -1e9, 3e38])
@pytest.mark.parametrize(
    ("layout", "keys", "options"),
    [("dense", 300, {"num_splits": 2}), ("paged", 300, {}), ("paged", 2100, {"batch_invariant": True})],
)
def test_parts_under_a_huge_bias_weigh_by_their_keys(layout, keys, options, bias):
    batch = Batch(layout, [(1, keys)], 1, 1, 16, dtype=torch.float32)
    batch.q.zero_()
    batch.fill(batch.v, 0, torch.arange(keys)[:, None, None])
    out, lse = batch.run(bias=torch.full((keys,), bias, device=DEVICE), max_query_length=1, **options)
    assert out.flatten().tolist() == pytest.approx([(keys - 1) / 2] * 16, rel=1e-5)
    assert lse.item() == pytest.approx(bias)


@pytest.mark.parametrize(
    ("lses", "weights"), [([LOWEST, LOWEST], [0.5, 0.5]), ([LOWEST, -3e38], [0, 1]), ([3e38, 0.0], [1, 0])]
)
def test_combine_takes_any_finite_lse(lses, weights):
    outputs = torch.eye(2, 16, device=DEVICE)[:, None]
    out, lse = weft_attn.combine(outputs, torch.tensor(lses, device=DEVICE)[:, None])
    assert out[0, :2].tolist() == weights and lse.item() == pytest.approx(max(lses))


@pytest.mark.usefixtures("tier")
def test_huge_sinks_take_all_the_weight_or_none():
    batch = Batch("dense", [(20, 20)], 2, 1, 64)
    out, lse = batch.run(sinks=torch.tensor([3e38, LOWEST], device=DEVICE))
    assert not out[:, :, 0].any() and lse[0, :, 0].tolist() == pytest.approx([3e38] * 20)
    assert torch.equal(out[:, :, 1], batch.run()[0][:, :, 1])


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("softcap", [1e17, 3e38, 1e300])
def test_a_huge_softcap_changes_nothing(softcap):
    batch = Batch("dense", [(20, 20)], dim=64)
    batch.check(batch.run(softcap=softcap))


@pytest.mark.parametrize(
    "options", [{"scale": 1e39}, {"scale": 1e-46}, {"softcap": 1e-45}, {"v_scale": 1e20, "out_scale": 1e-20}]
)
def test_a_factor_that_float32_cannot_hold_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* must lie between"):
        Batch("dense", [(2, 2)]).run(**options)


@pytest.mark.parametrize("keys", [4, 32])
def test_a_packed_mask_broadcasts_over_keys(keys):
    batch, mask = Batch("dense", [(4, keys)]), ints([[1], [0], [1], [1]]).bool()
    batch.check(batch.run(packed_mask=weft_attn.pack_mask(mask)), mask=mask)


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("options", [{}, {"scale": -0.1}, {"scale": 300.0}], ids=str)
@pytest.mark.parametrize("queries", [1, 40])
def test_huge_scores_give_all_the_weight_to_the_best_key(queries, options):
    batch = Batch("dense", [(queries, 300)], 2, 1, 64)
    batch.q *= 10000
    batch.k *= 10000
    want, _ = batch.reference(**options)
    assert torch.equal(batch.run(**options)[0], want.half())
