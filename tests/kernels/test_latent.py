"""Decode over a latent cache (MLA) on the Hopper tier, and the portable kernel on the same plans."""

import pytest
import torch
from batches import DEVICE, Batch, ints, launches, nans

import weft_attn
from weft_attn import telemetry
from weft_attn._dispatch import attention
from weft_attn.kernels.runtime.launch import CompileError
from weft_attn.telemetry import _recorder

pytestmark = pytest.mark.hopper

RAGGED = [(1, 64), (1, 1), (1, 0), (0, 70), (1, 65), (1, 9000), (1, 333), (1, 1500)]
SPECULATIVE = [(1, 64), (4, 3), (3, 130), (16, 700), (5, 4100), (2, 65)]


@pytest.fixture(autouse=True)
def _no_fallbacks_yet(monkeypatch):
    monkeypatch.setattr(_recorder, "_fallbacks", _recorder.Counter())
    monkeypatch.setattr(attention, "_failures", {})


def latent(lengths, **settings):
    sizes = {"heads": 16, "kv_heads": 1, "dim": 576, "value_dim": 512, "page_size": 64}
    return Batch("paged", lengths, **sizes | {"latent": True, "dtype": torch.bfloat16} | settings)


def check(batch, **options):
    before = launches("decode", "hopper")
    result = batch.check(max_query_length=max(queries for queries, _ in batch.lengths), **options)
    assert launches("decode", "hopper") == before + 1
    assert not telemetry.snapshot().fallbacks
    return result


@pytest.mark.parametrize(
    ("heads", "page_size", "dtype"),
    [(16, 64, torch.bfloat16), (128, 16, torch.float16), (5, 48, torch.float16), (96, 256, torch.bfloat16)],
)
def test_one_token_a_request(heads, page_size, dtype):
    check(latent(RAGGED, heads=heads, page_size=page_size, dtype=dtype, padding=3), causal=True)


@pytest.mark.parametrize(("heads", "causal"), [(16, True), (128, True), (21, False)])
def test_several_tokens_a_request(heads, causal):
    check(latent(SPECULATIVE, heads=heads), causal=causal)


@pytest.mark.parametrize("heads", [16, 128])
def test_short_chunks_beside_decodes(heads):
    check(latent([(1, 900), (128, 3000), (40, 40), (1, 70), (77, 200)], heads=heads), causal=True)


def test_window_sinks_and_scales():
    sinks = torch.randn(16, device=DEVICE)
    check(latent(SPECULATIVE, page_size=16), causal=True, window=(1000, 0), sinks=sinks, scale=0.1, v_scale=0.5)


@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize("left", [0, 5, 100])
def test_keys_behind_a_window_may_hold_nan(left, page_size):
    batch = latent([(1, 128), (1, 140), (3, 131), (2, 200), (1, 1000)], page_size=page_size)
    for request, (queries, keys) in enumerate(batch.lengths):
        batch.fill(batch.k, request, nans(keys - queries - left, 1, 1))
    check(batch, causal=True, window=(left, 0))


def test_huge_scores_give_all_the_weight_to_the_best_key():
    batch = latent([(1, 300), (1, 70)], dtype=torch.float16)
    batch.q *= 10000
    batch.k *= 10000
    assert torch.equal(batch.run(max_query_length=1)[0], batch.reference()[0].half())


@pytest.mark.parametrize("heads", [16, 128])
def test_a_request_cut_into_many_parts_repeats_bit_for_bit(heads):
    batch = latent([(1, 40000)], heads=heads, dtype=torch.float16)
    out, lse = check(batch, causal=True)
    for _ in range(10):
        again = batch.run(causal=True, max_query_length=1)
        assert torch.equal(again[0], out) and torch.equal(again[1], lse)


def test_decodes_beside_a_prefill():
    before = launches("decode", "hopper")
    latent([(1, 900), (140, 190), (16, 300)]).check(causal=True)
    assert launches("decode", "hopper") == before + 1


def test_a_graph_replays_other_lengths():
    batch = latent([(1, 3000)] * 4)
    offsets, lengths, table = batch.index
    plan = weft_attn.plan_attention(*batch.arguments, causal=True, max_query_length=1)
    out, graph = nans(4, 16, 512, dtype=batch.dtype), torch.cuda.CUDAGraph()
    check(batch, causal=True)
    with torch.cuda.graph(graph):
        plan.update(offsets, lengths, table)
        result = batch.run(plan=plan, out=out)
    for keys in [3000, 1, 0, 2049], [5, 64, 7, 1], [0, 0, 0, 0], [3000] * 4:
        lengths.copy_(ints(keys))
        graph.replay()
        batch.check(result, causal=True)


@pytest.mark.parametrize(
    ("reason", "settings", "options"),
    [
        ("mla_head_size", {"dim": 320, "value_dim": 256}, {}),
        ("mla_page_size", {"page_size": 8}, {}),
        ("mla_num_splits", {}, {"num_splits": 2}),
        ("mla_options", {"heads": 128}, {"softcap": 20.0}),
        ("mla_layout", {"latent": False}, {}),
    ],
)
def test_fallbacks_are_logged_once_and_counted(reason, settings, options, caplog):
    batch = latent(RAGGED, **settings)
    batch.check(max_query_length=1, **options)
    batch.check(max_query_length=1, **options)
    assert telemetry.snapshot().fallbacks == {reason: 2}
    assert caplog.text.count("decode on its slower portable kernel") == 1


def test_a_compile_error_falls_back(monkeypatch, caplog):
    def broken(*arguments):
        raise CompileError("Gluon moved")

    monkeypatch.setattr("weft_attn.kernels.hopper.mla.kernel.describe_keys", broken)
    latent(RAGGED).check(causal=True, max_query_length=1)
    assert telemetry.snapshot().fallbacks == {"mla_compile_error": 1}
    assert "Gluon moved" in caplog.text


@pytest.mark.parametrize("q_too", [False, True])
@pytest.mark.parametrize(
    ("heads", "page_size", "dtype", "lengths", "by"),
    [
        (16, 64, torch.bfloat16, RAGGED, "tensor"),
        (128, 16, torch.float16, RAGGED, "head"),
        (21, 48, torch.bfloat16, RAGGED, "number"),
        (16, 64, torch.bfloat16, SPECULATIVE, "head"),
    ],
)
def test_an_fp8_cache(heads, page_size, dtype, lengths, by, q_too):
    batch = latent(lengths, heads=heads, page_size=page_size, dtype=dtype, padding=3)
    check(batch, causal=True, **batch.quantise(torch.float8_e4m3fn, by, q_too=q_too))
