"""Sparse attention against float64, with NaN in every row that is not listed."""

import math
import random

import pytest
import torch
from batches import DEVICE, launches
from lists import Sparse

import weft_attn
from weft_attn import telemetry
from weft_attn._base import settings
from weft_attn._heuristics.sparse import share_out

ON_GPU = DEVICE == "cuda"
HALF = torch.bfloat16 if ON_GPU else torch.float16


@pytest.mark.parametrize(
    ("cache", "dim", "heads", "dtype", "q_split"),
    [
        ("plain", 576, 16, HALF, 512),
        ("ds_mla", 576, 16, HALF, 512),
        ("fp8", 576, 20, HALF, None),
        ("plain", 512, 5, torch.float16, None),
        ("ds_mla", 512, 40, HALF, None),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                ("fp8", 576, 8, HALF, None),
                ("plain", 576, 128, HALF, None),
                ("ds_mla", 576, 128, HALF, None),
                ("ds_mla", 576, 32, torch.float16, 512),
                ("fp8", 512, 96, torch.float16, None),
            ]
        ),
    ],
)
@pytest.mark.parametrize("seed", range(12 if ON_GPU else 1))
def test_random_lists_over_a_latent(cache, dim, heads, dtype, q_split, seed, tier):
    """They are empty, short, repeated and unsorted, and hold entries outside the cache."""
    draw = random.Random(seed)
    tokens, longest = (draw.choice([1, 2, 7, 67, 140, 300]), draw.choice([70, 700, 2176])) if ON_GPU else (2, 150)
    lengths = [longest] + [
        draw.choice([0, 1, 63, 64, 65, draw.randint(0, longest), longest]) for _ in range(tokens - 1)
    ]
    batch = Sparse(
        draw.sample(lengths, tokens), heads, dim=dim, dtype=dtype, cache=cache, rows=draw.choice([40, 3000]),
        holes=draw.choice([0, 0.02, 0.7]), has_counts=True, q_split=q_split, seed=seed,
    )  # fmt: skip
    before = launches("sparse", ran := "hopper" if settings.tier() == "auto" else "portable")
    batch.check(sinks=torch.randn(heads, device=DEVICE) + 3)
    assert launches("sparse", ran) == before + 1


@pytest.mark.parametrize("num_splits", [None, 1, 2, 7, 70])
def test_lists_without_counts_in_any_number_of_splits(num_splits, tier):
    sizes = {"heads": 16, "dtype": HALF} if ON_GPU else {"dim": 32}
    Sparse([0, 200, 1] if num_splits != 70 else [900], holes=0.1, **sizes).check(num_splits=num_splits)


def test_a_list_of_strays_gives_zero_and_minus_infinity(tier):
    out, lse = Sparse([70, 0], 16, dtype=HALF, holes=1.0).run()
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 6, "kv_heads": 3, "dim": 48, "value_dim": 32, "index_dtype": torch.int64},
        {"heads": 2, "kv_heads": 2, "dim": 192, "value_dim": 128, "q_split": 100},
        {"heads": 4, "kv_heads": 2, "dim": 32, "value_dim": 16, "dtype": torch.float32},
        {"heads": 3, "dim": 64, "value_dim": 64, "cache": "fp8"},
    ],
)
def test_keys_and_values_of_any_heads(sizes):
    Sparse([90, 3, 0, 40], holes=0.1, **sizes).check(scale=-0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_scales_far_from_one(size, tier):
    Sparse([100, 5], 16, dtype=HALF, cache="ds_mla", size=size).check()


def test_scales_that_are_no_powers_of_two(tier):
    Sparse([100, 5], 16, dtype=HALF, cache="ds_mla", rounds_scales=False).check()


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [3.0, 1e6, 4e6, 1e12])
@pytest.mark.parametrize(("heads", "cache"), [(16, "ds_mla"), (128, "plain")])
def test_large_scores(heads, cache, scale, tier):
    Sparse([400, 5], heads, dtype=HALF, cache=cache).check(scale=scale)


def test_a_repeated_row_counts_each_time():
    k, v = torch.zeros(2, 1, 16, device=DEVICE), torch.eye(2, 16, device=DEVICE)[:, None]
    indices = torch.tensor([[1, 0, -1, 1, 1]], device=DEVICE)
    out, lse = weft_attn.sparse_attention(k[:1], k, v, indices, return_lse=True)
    assert out[0, 0, :2].tolist() == [0.25, 0.75] and lse.item() == pytest.approx(math.log(4))


@pytest.mark.parametrize("tokens", [1, 5, 65, 67, 131, 132, 133, 1000])
@pytest.mark.parametrize("tiles", [0, 1, 7, 32, 5000])
def test_shares_cover_each_list_once_and_keep_no_worker_long(tokens, tiles):
    _, workers, rounds, parts, share = share_out(tokens, tiles, 132, None)
    assert workers <= 132 and rounds * workers <= tokens and (tokens - rounds * workers) * parts <= workers * share
    assert (rounds + share / parts * (tokens > rounds * workers)) * tiles <= 1.01 * tokens * tiles / 132 + 5


def test_the_cost_counts_each_listed_row():
    def work():
        telemetry.flush()
        activity = telemetry.snapshot().activity.get(("sparse", "portable"))
        return sum(measured.flops for measured in activity.sizes.values()) if activity else 0

    before = work()
    Sparse([30, 0, 12], 4, dim=32, has_counts=True).run()
    assert work() - before == 42 * 4 * 2 * (32 + 32)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["plain", "ds_mla"])
def test_later_calls_and_graphs_follow_their_tensors(cache, tier, monkeypatch):
    monkeypatch.setenv("WEFT_CHECK", "0")

    def batch(lengths, seed):
        return Sparse(lengths, 16, dtype=HALF, cache=cache, has_counts=True, q_split=512, seed=seed)

    sinks = torch.randn(16, device=DEVICE)
    for seed, lengths in enumerate([[900] * 4, [900, 0, 3, 64], [5] * 4, [5, 4, 0, 1], [700, 900, 2, 0]]):
        (captured := batch(lengths, seed)).check(sinks=sinks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = captured.run(sinks=sinks)
    replayed = batch([1, 333, 900, 65], 9)
    for name in "q", "k", "indices", "counts":
        getattr(captured, name).copy_(getattr(replayed, name))
    graph.replay()
    replayed.check(result, sinks=sinks)


@pytest.mark.gpu
def test_rows_past_four_gibibytes(tier):
    batch = Sparse([200], 16, dtype=HALF, cache="ds_mla", has_counts=True, q_split=512)
    cache = torch.empty(2**23, 1, 656, dtype=torch.uint8, device=DEVICE)
    cache[-batch.rows :], (q, _, _, indices, counts) = batch.k, batch.arguments
    sinks = torch.zeros(16, device=DEVICE)
    far = indices + len(cache) - batch.rows
    batch.check(weft_attn.sparse_attention(q, cache, None, far, counts, sinks=sinks, return_lse=True), sinks=sinks)
