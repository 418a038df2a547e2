"""The indexer's quantised queries and its pools of keys, against float64."""

import pytest
import torch
from batches import ints

from weft_attn import telemetry
from weft_attn._host import indexer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
PAGE, DIM, FP8 = indexer.PAGE_SIZE, indexer.HEAD_DIM, torch.float8_e4m3fn


def rotate(rows):
    matrix = torch.ones(1, 1, dtype=torch.float64, device=DEVICE)
    while len(matrix) < DIM:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return rows.double() @ matrix / DIM**0.5


def assert_quantised(codes, scales, exact):
    """To the nearest code, after up to two roundings to 16 bits, and under the least power of two that fits."""
    rounding, peaks = 2 * torch.finfo(DTYPE).eps * exact.norm(dim=-1, keepdim=True) / DIM**0.5, codes.float().abs()
    assert ((codes.double() * scales - exact).abs() <= (exact.abs() / 16).maximum(scales / 1024) + 2 * rounding).all()
    assert (scales.frexp().mantissa == 0.5).all() and (peaks.amax(-1) >= 224).all()


@pytest.mark.parametrize("rotated", [False, True])
def test_queries_are_quantised_and_their_scales_join_the_weights(rotated):
    torch.manual_seed(0)
    q = (torch.randn(7, 5, DIM, device=DEVICE) * 10 ** torch.randn(7, 5, 1, device=DEVICE).clamp(-2, 2)).to(DTYPE)
    weights = torch.randn(7, 9, device=DEVICE).to(DTYPE)[:, 4:]
    codes, scaled = indexer.quantize_queries(q, weights, 0.25, rotated=rotated)
    scales = (scaled / weights / 0.25)[..., None]
    assert_quantised(codes, scales, rotate(q) if rotated else q.double())
    if not rotated:
        assert torch.equal(codes.float(), (q.float() / scales).to(FP8).float())


class Pools:
    """Request r has ring 1 + r and page r, with other layers' between. All else is NaN."""

    def __init__(self, pool, ring, requests=3):
        torch.manual_seed(0)
        self.pool, self.ring, self.bias = pool, ring, torch.randn(pool, DIM, device=DEVICE)
        self.rings = torch.full((1 + requests, 3, ring, DIM), torch.nan, dtype=DTYPE, device=DEVICE)[:, 1:]
        self.cache = torch.full((requests, 2, PAGE, DIM + 4), 255, dtype=torch.uint8, device=DEVICE)[:, 1]
        self.tokens = [torch.empty(0, 2, DIM, dtype=DTYPE, device=DEVICE)] * requests  # each one's key and gates

    def step(self, spans):
        """A span may begin before the last one ended, as after a rejected draft. Padding takes the last ring."""
        places = [(request, position) for request, span in spans.items() for position in range(*span)]
        new = (2 * torch.randn(len(places) + self.ring, 2, DIM, device=DEVICE)).to(DTYPE)
        for request, (start, _) in spans.items():
            own = [row for row, place in enumerate(places) if place[0] == request]
            self.tokens[request] = torch.cat([self.tokens[request][:start], new[own]])
        slots = [r * PAGE + p // self.pool if (p + 1) % self.pool == 0 else -1 for r, p in places] + [-1] * self.ring
        lengths = [position + 1 for _, position in places] + [0] * self.ring
        places += [(places[-1][0], position) for position in range(self.ring)]
        ring_slots = [(1 + request) * self.ring + position % self.ring for request, position in places]
        self.arguments = {"k": new[:, 0], "gates": new[:, 1], "bias": self.bias, "rings": self.rings}
        self.arguments |= {"ring_slots": ints(ring_slots), "lengths": ints(lengths), "slots": ints(slots)}
        indexer.write_pools(**self.arguments, cache=self.cache)

    def check(self):
        for page, tokens in zip(self.cache.flatten(1), self.tokens, strict=True):
            count = len(tokens) // self.pool
            keys, gates = tokens[: count * self.pool].double().view(count, self.pool, 2, DIM).unbind(2)
            codes, scales = page[: PAGE * DIM].view(PAGE, DIM), page[PAGE * DIM :].view(torch.float32)[:, None]
            exact = rotate(((gates + self.bias).softmax(1) * keys).sum(1))
            assert_quantised(codes[:count].view(FP8), scales[:count], exact)
            assert (codes[count:] == 255).all() and scales[count:].isnan().all()
        assert self.rings[0].isnan().all()


@pytest.mark.parametrize(("pool", "ring"), [(4, 4), (4, 8), (16, 16)])
def test_pools_that_span_chunks_and_decodes(pool, ring):
    pools = Pools(pool, ring)
    pools.step({0: (0, 1), 1: (0, 2 * ring + 3), 2: (0, pool - 1)})
    pools.step({2: (pool - 1, pool), 0: (1, 2), 1: (2 * ring + 3, 4 * ring + 2)})
    for position in range(2, pool + 1):
        pools.step({0: (position, position + 1), 1: (4 * ring + position, 4 * ring + position + 1)})
    pools.check()


def test_a_pool_is_written_again_after_its_drafts_are_rejected():
    pools, start = Pools(pool=4, ring=8, requests=1), 6
    pools.step({0: (0, start)})
    for accepted in 1, 1, 3, 2, 4:
        pools.step({0: (start, start + 4)})
        start += accepted
    pools.check()


def test_both_launches_of_the_writer_are_one_sample():
    def samples():
        telemetry.flush()
        activity = telemetry.snapshot().activity.get(telemetry.Series("write_cache", "portable"))
        return sum(size.latency.count for size in activity.sizes.values()) if activity else 0

    before = samples()
    Pools(4, 4).step({0: (0, 5)})
    assert samples() == before + 1


@pytest.mark.parametrize(("pool", "listed", "width"), [(4, 3, 15), (2, 300, 640)])
def test_a_list_holds_its_pools_and_the_open_one(pool, listed, width):
    torch.manual_seed(0)
    lengths = [0, 1, pool, pool + 1, listed * pool - 1, 3 * listed * pool, 3 * listed * pool + pool - 1]
    pools = torch.full((len(lengths), listed), -1, dtype=torch.int32, device=DEVICE)
    for row, length in zip(pools, lengths, strict=True):
        chosen = torch.randperm(length // pool, device=DEVICE)[:listed].int()
        row[torch.randperm(listed, device=DEVICE)[: len(chosen)]] = chosen
    lists = torch.full((len(lengths), width + 1), -7, dtype=torch.int32, device=DEVICE)
    indexer.expand_pools(pools, ints(lengths), lists[:, :width], pool)
    for chosen, length, row in zip(pools.tolist(), lengths, lists.tolist(), strict=True):
        expected = [position for position in range(length) if position // pool in (*chosen, length // pool)]
        assert sorted(row) == [-7] + [-1] * (width - len(expected)) + expected


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bias", lambda bias: bias[:3], "pools must be a power of two; got 3"),
        ("gates", lambda gates: gates.float(), "gates must "),
        ("rings", lambda rings: rings[:, :, :6], "hold whole pools of 4"),
        ("ring_slots", lambda slots: slots[1:], r"ring_slots must have shape \[9\]"),
    ],
)
def test_a_bad_argument_of_the_writer_is_named(name, change, message):
    pools = Pools(4, 8)
    pools.step({0: (0, 1)})
    with pytest.raises((TypeError, ValueError), match=message):
        indexer.write_pools(**pools.arguments | {name: change(pools.arguments[name])}, cache=pools.cache)


def test_a_list_needs_room_for_the_open_pool():
    with pytest.raises(ValueError, match=r"1 contiguous rows of 11 or more; got \[1, 8\]"):
        indexer.expand_pools(ints([[0, 1]]), ints([9]), ints([[0] * 8]), 4)
