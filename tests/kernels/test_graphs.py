"""One captured graph serves every batch that fits its plan."""

import os

import pytest
import torch
import triton
from batches import Batch, launches, nans

import weft_attn

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("tier")]

SHAPE = {"heads": 8, "kv_heads": 2, "dim": 128, "dtype": torch.bfloat16}


def padded(lengths, requests=8, tokens=400):
    return Batch(
        "paged", lengths + [(0, 0)] * (requests - len(lengths)), **SHAPE, padding=tokens - sum(q for q, _ in lengths)
    )


@pytest.mark.parametrize("is_small", [False, True])
def test_any_mix_replays(is_small, monkeypatch):
    """On Hopper, a small batch's decodes go with its prefills."""
    if not is_small:
        monkeypatch.setattr("weft_attn._heuristics.schedules._SMALL_BATCH_BYTES", 0)
    static = padded([(1, 6000)] * 8)
    plan, out = weft_attn.plan_attention(*static.arguments, causal=True), nans(400, 8, 128, dtype=torch.bfloat16)
    static.run(plan=plan, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.update(*static.index)
        result = static.run(plan=plan, out=out)

    before = launches("decode")
    mixes = [[(1, 5000), (300, 900), (3, 70)], [(1, 17)], [(200, 200), (199, 4000), (1, 1)], [(4, 3000)] * 8]
    for lengths in mixes:
        batch = padded(lengths)
        for target, source in zip(static.arguments, batch.arguments, strict=True):
            target[tuple(map(slice, source.shape))] = source
        out.fill_(torch.nan)
        graph.replay()
        batch.check(result, causal=True)
    has_decode_launch = not is_small or os.environ["WEFT_TIER"] == "portable"
    assert launches("decode") == before + len(mixes) * has_decode_launch


def test_dense_and_unplanned_calls_replay():
    for batch in (
        Batch("dense", [(1, 4000)], **SHAPE),
        Batch("dense", [(300, 300)], **SHAPE),
        padded([(50, 90), (1, 999)]),
    ):
        batch.run(causal=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = batch.run(causal=True)
        for _ in range(2):
            batch.q.neg_()
            graph.replay()
            batch.check(result, causal=True)


def test_a_graph_keeps_its_scratch():
    small = Batch("paged", [(1, 1024)], **SHAPE)
    small.run(causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = small.run(causal=True)
    Batch("paged", [(1, 1024)] * 64, **SHAPE).run(causal=True)
    torch.cuda.empty_cache()
    bystanders = [torch.full((2**size,), 7, device="cuda") for size in range(2, 22) for _ in range(4)]
    graph.replay()
    small.check(result, causal=True)
    assert all((tensor == 7).all() for tensor in bystanders)


def test_a_step_neither_allocates_nor_waits(monkeypatch):
    batch = padded([(1, 5000), (300, 900)])
    plan = weft_attn.plan_attention(*batch.arguments, causal=True)
    out, _ = batch.run(plan=plan)
    monkeypatch.setenv("WEFT_CHECK", "0")
    weft_attn.paged_attention(*batch.arguments, plan, out=out)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        plan.update(*batch.index)
        weft_attn.paged_attention(*batch.arguments, plan, out=out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.parametrize(("spans", "num_splits"), [(False, None), (True, None), (False, 3)])
def test_new_batches_compile_nothing(spans, num_splits, monkeypatch):
    def run(lengths):
        batch = Batch("paged", lengths, **SHAPE)
        ends = torch.randint(1000, batch.q.shape[:1], device="cuda")
        batch.run(causal=True, key_spans=(ends // 2, ends) if spans else None, num_splits=num_splits)

    run([(1, 50), (30, 50)])
    run([(1, 50), (90, 90)])  # small, and mostly prefill
    run([(1, 9000), (30, 9000), (1, 9000)])  # large enough to look for shared prefixes
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for requests in 1, 2, 16, 17:
        for lengths in (1, 1), (1, 16), (16, 17), (100, 1000), (1, 9000), (40, 9000):
            run([lengths] * requests)
    assert not compiled
