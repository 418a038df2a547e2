"""The indexer's writer, scores and top-k, against float64. Run as a script, it compiles them for each chip."""

import math
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from weft_attn import telemetry
from weft_attn._host import indexer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAGE, DIM, FP8 = indexer.PAGE_SIZE, indexer.HEAD_DIM, torch.float8_e4m3fn
CHIPS = "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def quantise(keys):
    scales = 2 ** (keys.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil()
    return (keys.float() / scales).to(FP8), scales


class Batch:
    """Requests of (new tokens, all tokens) on shuffled pages, with another layer's between. All else is NaN."""

    def __init__(self, shapes, heads, k, packed=False):
        torch.manual_seed(0)
        self.longest, self.k, self.packed = max(total for _, total in shapes), k, packed
        width = math.ceil(self.longest / PAGE)
        self.table = torch.randperm(len(shapes) * width, device=DEVICE).int().view(len(shapes), width)
        self.cache = torch.full((self.table.numel(), 2, PAGE, DIM + 4), 255, dtype=torch.uint8, device=DEVICE)[:, 1]
        self.keys = []
        for pages, (_, total) in zip(self.table, shapes, strict=True):
            keys = torch.randn(total, DIM, device=DEVICE) * torch.rand(total, 1, device=DEVICE).add(0.5)
            (codes, scales), position = quantise(keys), torch.arange(total, device=DEVICE)
            words = scales.view(torch.int32)
            page, slot = pages[position // PAGE].long(), position % PAGE
            self.codes()[page, slot] = codes.view(torch.uint8)
            self.scales()[page, slot] = ((words >> 23) * 0x01010101 if packed else words)[:, 0]
            self.keys.append(codes.double() * scales)
        self.requests = integers([request for request, (new, _) in enumerate(shapes) for _ in range(new)])
        self.lengths = integers([length for new, total in shapes for length in range(total - new + 1, total + 1)])
        self.q = torch.randn(len(self.lengths), heads, DIM, device=DEVICE).to(FP8)
        self.weights = torch.randn(len(self.lengths), heads, device=DEVICE)
        self.lists = torch.full((len(self.lengths), k + 3), -7, dtype=torch.int32, device=DEVICE)

    def codes(self):
        return self.cache.flatten(1)[:, : PAGE * DIM].unflatten(1, (PAGE, DIM))

    def scales(self):
        return self.cache.flatten(1)[:, PAGE * DIM :].view(torch.int32)

    def select(self, **options):
        options = {"max_length": self.longest, "scratch_bytes": 1 << 28, "packed_scales": self.packed} | options
        layout = self.table, self.requests, self.lengths
        indexer.select_keys(self.q, self.weights, self.cache, *layout, self.lists[:, : self.k], **options)

    def check(self, listed_scores=None):
        """A listed key may lose to another only by rounding. Hopper truncates each of 128 FP8 products to 14 bits."""
        assert (self.lists[:, self.k :] == -7).all()
        for token, (request, length) in enumerate(zip(self.requests.tolist(), self.lengths.tolist(), strict=True)):
            listed, rest = self.lists[token, : self.k].long().tensor_split([length])
            assert (rest == -1).all() and len(listed.unique()) == len(listed)
            if not length:
                continue
            assert 0 <= listed.min() and listed.max() < length
            products = self.q[token].double() @ self.keys[request][:length].T
            exact, weights = self.weights[token].double() @ products.relu(), self.weights[token].double()
            rounding = (2**-10 if DEVICE.type == "cuda" else 2**-20) * (weights.abs() @ products.abs()).max()
            assert exact[listed].min() >= exact.topk(len(listed)).values[-1] - rounding
            if listed_scores is not None:
                assert (listed_scores[token, : len(listed)] - exact[listed]).abs().max() <= rounding
                assert (listed_scores[token, len(listed) :] == -math.inf).all()


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's, on the unused part of a page
@pytest.mark.parametrize(("heads", "packed"), [(64, False), (24, True), (4, False)])
def test_tiles_of_tokens_that_span_requests(heads, packed):
    batch = Batch([(1, 330), (4, 130), (1, 1), (3, 17)], heads, k=16, packed=packed)
    batch.select()
    batch.check()


def test_a_decode_with_padding_and_the_scores_of_short_lists():
    batch = Batch([(1, 600), (1, 5), (1, 64), (1, 1)], heads=32, k=8)
    batch.lengths[-1] = 0
    batch.select(one_token_each=True, listed_scores=(scores := torch.empty(4, 8, device=DEVICE)))
    batch.check(scores)


def test_tokens_go_in_chunks_that_fit_the_scratch(monkeypatch):
    batch, sizes, empty = Batch([(5, 100)], heads=16, k=8), [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, **kind: sizes.append(empty(*size, **kind)) or sizes[-1])
    batch.select(scratch_bytes=1400)
    batch.check()
    scores, *gathered = (tensor.nbytes for tensor in sizes[:4])
    assert len(gathered) == 3 and scores + max(gathered) <= 1400
    with pytest.raises(ValueError, match="one token with 128 keys takes 640 bytes of scratch; got 600"):
        batch.select(scratch_bytes=600)


def test_scores_and_top_k_are_one_sample_and_the_writer_another():
    def totals(kernel):
        telemetry.flush()
        activity = telemetry.snapshot().activity.get(telemetry.Series(kernel, "portable"))
        sizes = activity.sizes.values() if activity else ()
        return sum((np.array([size.latency.count, size.bytes, size.flops]) for size in sizes), np.zeros(3))

    batch, before = Batch([(3, 40), (1, 8), (2, 20)], heads=4, k=8), [totals("indexer"), totals("write_cache")]
    batch.lengths[-1] = 0  # padding, which is in the last request
    batch.select()
    indexer.write_keys(torch.ones(2, DIM, dtype=torch.float16, device=DEVICE), batch.cache, integers([0, 1]))
    moved, flops = (6 * 4 + 40 + 19) * (DIM + 4), 2 * (38 + 39 + 40 + 19) * 4 * DIM
    assert (totals("indexer") - before[0]).tolist() == [1, moved, flops]
    assert (totals("write_cache") - before[1]).tolist() == [1, 2 * (3 * DIM + 4), 0]


@pytest.mark.parametrize("k", [1, 12, *([2048] if DEVICE.type == "cuda" else [])])
def test_top_k_equals_a_sort_whatever_the_order_and_the_ties(k):
    torch.manual_seed(0)
    room = 2 * 2 ** math.ceil(math.log2(k))
    position = torch.arange(7 * room + 1, device=DEVICE).float()
    noise = torch.randn_like(position)
    crowded = position + 1e6 * (position % room < k - 1)  # the best share a few places, and so overflow the room
    extremes = noise.where(noise.abs() < 1, noise * math.inf)
    scores = torch.stack([noise, -noise.abs(), position, -position, 0 * position, noise.round() + 0, crowded, extremes])
    lengths = [len(position)] * len(scores) + [0, k, k + 1, room, room + 1]
    scores = torch.cat([scores, noise.expand(5, -1)])
    scores[position >= integers(lengths)[:, None]] = math.nan
    lists = torch.empty(len(scores), k, dtype=torch.int32, device=DEVICE)
    indexer.top_k(scores, integers(lengths), lists)
    for row, length, listed in zip(scores, lengths, lists, strict=True):
        expected = row[:length].sort(stable=True).indices[-k:].tolist()
        assert sorted(listed.tolist()) == [-1] * (k - len(expected)) + sorted(expected)


@pytest.mark.parametrize("packed", [False, True])
def test_the_writer_stores_deepseeks_quantisation_and_nothing_else(packed):
    batch = Batch([(1, 2 * PAGE)], heads=1, k=1)
    sizes = torch.tensor([1, 0, 1e-6, 300, 1, 1, 1, 1, 1, 448], device=DEVICE)[:, None]
    keys = (torch.randn(10, DIM + 8, device=DEVICE).clamp(-1, 1) * sizes).half()[:, 8:].add_(0)
    slots = torch.tensor([3, 127, 64, 0, -1, 63, 9, 70, 71, 8], device=DEVICE)
    (codes, scales), written = quantise(keys[slots >= 0]), (slots[slots >= 0] // PAGE, slots[slots >= 0] % PAGE)
    expected_codes, expected_scales, words = batch.codes().clone(), batch.scales().clone(), scales.view(torch.int32)
    expected_codes[written] = codes.view(torch.uint8)
    expected_scales[written] = ((words >> 23) * 0x01010101 if packed else words)[:, 0]
    indexer.write_keys(keys, batch.cache, slots, packed_scales=packed)
    assert torch.equal(batch.codes().view(FP8).float(), expected_codes.view(FP8).float())
    assert torch.equal(batch.scales(), expected_scales)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q.half(), "q must .*float8_e4m3fn"),
        ("q", lambda q: q[..., :64], r"q must have shape \[2, 4, 128\]"),
        ("weights", lambda weights: weights[:1], r"weights must have shape \[2, 4\]"),
        ("lengths", lambda lengths: lengths.long(), "lengths must .*int32"),
        ("cache", lambda cache: cache[:, :32], r"cache must have shape \[1, 64, 132\]"),
        ("lists", lambda lists: lists.T.contiguous().T, "each row of lists must be contiguous"),
    ],
)
def test_a_bad_argument_is_named(name, change, message):
    batch = Batch([(2, 9)], heads=4, k=4)
    setattr(batch, name, change(getattr(batch, name)))
    with pytest.raises((TypeError, ValueError), match=message):
        batch.select()


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [None, 80], ids=["own products", "float16 products"])
@pytest.mark.parametrize("heads", [64, 32, 16])
def test_deepseeks_sizes(monkeypatch, heads, capability):
    if capability:
        chip = indexer.Chip.of(DEVICE)._replace(capability=capability)
        monkeypatch.setattr(indexer.Chip, "of", lambda device: chip)
    batch = Batch([(1, 70_000), (3, 4097), (1, 1), (300, 2200), (129, 20_000)], heads, k=2048)
    batch.select(scratch_bytes=1 << 26)
    batch.check()


@pytest.mark.gpu
def test_a_graph_replays_other_lengths():
    batch = Batch([(1, 40_000), (1, 9000), (1, 3000)], heads=64, k=2048)
    lengths, graph = batch.lengths.clone(), torch.cuda.CUDAGraph()
    batch.lengths.fill_(1)
    batch.select(one_token_each=True)
    with torch.cuda.graph(graph):
        batch.select(one_token_each=True)
    for divisor in 1, 3, 10_000:
        batch.lengths.copy_(lengths // divisor)
        graph.replay()
        batch.check()


def test_they_compile_for_every_chip_and_fit():
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    plain = "_write_index_keys _index_scores _index_top_k _quantize_index_queries"
    pooled = "_write_index_pools _update_index_rings _expand_index_pools"
    assert run.stdout.splitlines() == [f"{chip} {plain} {pooled}" for chip in CHIPS]


def compile_for(chip):
    """A long list is slow to compile, so one chip has it."""
    kernels, k = ahead_of_time.pretend(chip), 2048 if chip == "sm_80" else 128
    batch = Batch([(1, k + 1)], heads=64, k=k)
    key, slot = torch.zeros(1, DIM, dtype=torch.bfloat16), torch.tensor([0])
    indexer.write_keys(key, batch.cache, slot)
    batch.select()
    indexer.quantize_queries(key.expand(1, 32, DIM), torch.ones(1, 32), 1.0, rotated=True)
    indexer.write_pools(
        key, key, torch.zeros(4, DIM), key.new_zeros(1, 2, 8, DIM), slot, batch.lengths, batch.cache, slot
    )
    indexer.expand_pools(batch.lists[:, : k // 4], batch.lengths, batch.lists, 4)
    assert all(kernel.metadata.shared <= ahead_of_time.CHIPS[chip][1].shared_memory for kernel in kernels)
    return " ".join([chip, *(kernel.name for kernel in kernels)])


if __name__ == "__main__":
    import ahead_of_time

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # Triton keeps its first target
        print(*pool.map(compile_for, ahead_of_time.CHIPS, chunksize=1), sep="\n")
