"""The Hopper backward pass, in each of its forms. Every test also checks that no other kernel stood in for it."""

import math

import pytest
import torch
from batches import DEVICE, Batch, ints, launches
from gradients import check, gradients, randn

import weft_attn
from weft_attn import telemetry

pytestmark = pytest.mark.hopper

MIXED = [(300, 700), (129, 129), (0, 9), (17, 1500), (200, 90), (40, 0), (1100, 1100)]
forms = pytest.mark.parametrize("dim", [64, 128, 256])


def backward_fallbacks():
    return {reason: n for reason, n in telemetry.snapshot().fallbacks.items() if reason.startswith("backward")}


@pytest.fixture(autouse=True)
def _only_the_hopper_kernel():
    before, fallbacks = launches("backward", "hopper"), backward_fallbacks()
    yield
    assert launches("backward", "hopper") > before
    assert backward_fallbacks() == fallbacks


def from_kernels(batch, **options):
    return gradients(batch, lambda **given: batch.run(out=None, **given), options)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"),
    [(4, 2, 128, 128), (4, 2, 64, 64), (4, 2, 256, 256), (2, 2, 192, 128), (7, 1, 80, 40), (3, 3, 136, 200)],
)
def test_ragged_batches(heads, kv_heads, dim, value_dim):
    batch = Batch("ragged", MIXED, heads, kv_heads, dim, value_dim, torch.bfloat16, padding=3)
    check(batch, causal=True)


@forms
def test_windows_sinks_and_softcap(dim):
    check(Batch("ragged", MIXED, dim=dim, padding=3), causal=True, window=(200, 0), sinks=randn(4), softcap=5.0)


@forms
def test_no_mask_and_scales(dim):
    check(Batch("dense", [(333, 700)] * 2, dim=dim, head_major=True), scale=-0.1, k_scale=0.5, v_scale=3.0)


@forms
def test_rows_and_keys_outside_the_band_may_hold_nan(dim):
    batch = Batch("ragged", [(100, 1000), (500, 210)], dim=dim)
    batch.k[:700] = batch.v[:700] = batch.q[100:390] = math.nan
    found = check(batch, causal=True, window=(200, 0), sinks=randn(4), softcap=5.0)
    assert not found["k"][:700].any() and not found["q"][100:390].any()


@forms
def test_padding_of_nan(dim):
    batch, true = Batch("dense", [(300, 400)] * 3, dim=dim), [(300, 400), (70, 270), (9, 0)]
    for request, (queries, keys) in enumerate(true):
        batch.q[request, queries:] = batch.k[request, keys:] = batch.v[request, keys:] = math.nan
    query_lengths, key_lengths = ints(true).T
    check(batch, causal="top_left", query_lengths=query_lengths, key_lengths=key_lengths)


@forms
@pytest.mark.parametrize("shuffled", [False, True])
def test_spans_with_nan_in_their_gaps(dim, shuffled):
    batch, token = Batch("dense", [(900, 1200)] * 2, dim=dim), torch.arange(900, device=DEVICE)
    token = token[torch.randperm(900)] if shuffled else token
    starts, blind = token // 300 * 400 + 10, (token >= 290) & (token < 440)
    batch.q[:, blind] = math.nan
    for gap in slice(0, 10), slice(380, 410), slice(780, 810), slice(1180, 1200):
        batch.k[:, gap] = batch.v[:, gap] = math.nan
    check(batch, key_spans=(starts, torch.where(blind, 0, starts + 370)))


@forms
def test_huge_scores_give_each_query_to_one_key(dim):
    batch = Batch("dense", [(333, 700)] * 2, dim=dim, head_major=True)
    batch.k = batch.k * 1000
    batch.q = batch.k[:, torch.randint(700, (333,))].repeat_interleave(2, 2)  # no other key comes near
    found = from_kernels(batch, v_scale=3.0)
    assert all(gradient.isfinite().all() for gradient in found.values())
    torch.testing.assert_close(found["v"], gradients(batch, batch.reference, {"v_scale": 3.0})["v"])


@forms
@pytest.mark.parametrize("window", [None, (500, 0)])
def test_bits_repeat_in_a_batch_that_fills_the_chip(dim, window):
    """No group is split, and each program takes several items."""
    batch = Batch("ragged", [(3000, 3000), *[(700, 1500)] * 30], dim=dim, dtype=torch.bfloat16, padding=3)
    repeats = [from_kernels(batch, causal=True, window=window) for _ in range(20)]
    found = check(batch, causal=True, window=window)
    assert all(torch.equal(again[name], found[name]) for again in repeats for name in found)


def test_a_graph_replays_with_other_lengths():
    batch, other = (
        Batch("ragged", lengths, dim=128, dtype=torch.bfloat16, padding=3) for lengths in (MIXED, MIXED[::-1])
    )
    upstream = randn(*batch.q.shape).to(batch.dtype)

    def step(each):
        leaves = [x.detach().requires_grad_() for x in each.arguments[:3]]
        return torch.autograd.grad(weft_attn.ragged_attention(*leaves, *each.index, causal=True), leaves, upstream)

    want = step(other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(batch)
    for target, source in zip(batch.arguments, other.arguments, strict=True):
        target.copy_(source)
    graph.replay()
    assert all(map(torch.equal, found, want))
