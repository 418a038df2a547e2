"""Seeded draws of shapes, strides, dtypes and options, against the float64 reference.

A variant fixes what a kernel is compiled for, and each of its draws has new lengths and values.
"""

import random

import pytest
import torch
from batches import DEVICE, DTYPES, LAYOUTS, QUANTISED, Batch, assert_accurate, ints

import weft_attn

VARIANTS, DRAWS = (63, 32) if DEVICE == "cuda" else (40, 2)


def draw_case(variant, seed):
    """Every third variant keeps to what the Hopper kernel takes."""
    fixed, draw, anything = random.Random(variant), random.Random(seed), variant % 3 != 0

    def sometimes(odds=0.25):
        return fixed.random() < odds and anything

    layout, kv_heads, dim = fixed.choice(LAYOUTS), fixed.choice([1, 2]), fixed.choice([32, 64, 80, 128])
    heads = kv_heads * fixed.choice([1, 3, 4])
    lengths = [(draw.choice([0, 1, 1, 2, 9, 33, 140]), draw.randrange(330)) for _ in range(draw.randint(1, 4))]
    if layout == "dense":
        lengths = [(fixed.choice([1, 1, 50, 50]), 2 * draw.randrange(1, 160) + 1)] * 2
    batch = Batch(
        layout,
        lengths,
        heads,
        kv_heads,
        dim,
        value_dim=fixed.choice([24, 48]) if sometimes() else dim,
        dtype=fixed.choice([dtype for dtype in DTYPES if anything or dtype != torch.float32]),
        page_size=fixed.choice([16, 48, 64, 5 if anything else 128]),
        padding=draw.choice([0, 5]),
        head_major=fixed.random() < 0.5,
        seed=seed,
    )
    left, right = 2 * draw.randrange(1, 75) + 1, 2 * draw.randrange(1, 20) + 1
    options = {
        "causal": fixed.choice([False, True, True, "top_left"]),
        "window": fixed.choice([None, None, (left, None), (left, right)]),
        "softcap": fixed.choice([None, None, 5.0]),
        "sinks": fixed.choice([None, torch.randn(heads, device=DEVICE)]),
    }
    pairs = (141, 331) if layout != "dense" else lengths[0]
    if sometimes():
        options["leading_keys"] = right
    if sometimes():
        options["alibi_slopes"] = torch.rand(heads, device=DEVICE) / 8
        options["alibi_sqrt"] = variant % 2 == 0
    if sometimes(0.15):
        options["bias"] = torch.randn(pairs, device=DEVICE)
    if sometimes(0.15):
        options["mask"] = torch.rand(pairs, device=DEVICE) < 0.7
    if sometimes(0.15):
        options["packed_mask"] = weft_attn.pack_mask(torch.rand(pairs[1], device=DEVICE) < 0.7)
    if sometimes(0.15):
        starts = torch.randint(0, 200, batch.q.shape[:-2], device=DEVICE)
        options["key_spans"] = starts, starts + torch.randint_like(starts, 130)
    if sometimes() and layout != "paged":
        true = [(draw.randint(0, queries), draw.randint(0, keys)) for queries, keys in lengths]
        options["query_lengths"], options["key_lengths"] = map(ints, zip(*true, strict=True))
    if sometimes(0.3):
        options |= batch.quantise(fixed.choice(QUANTISED), fixed.choice(["number", "tensor", "head", "token"]))
    if sometimes(0.2):
        options["batch_invariant"] = True
    else:
        options |= {"dropout_p": 0.2, "dropout_seed": seed} if sometimes() else {}
        options |= {"num_splits": fixed.choice([1, 2, 5])} if sometimes() else {}
    return batch, options


def joined(results):
    outs, lses = zip(*results, strict=True)
    return torch.cat([out.flatten(0, -3) for out in outs]), torch.cat([lse.flatten() for lse in lses])


@pytest.mark.parametrize("variant", range(VARIANTS))
def test_draws(variant):
    """PyTorch's error is taken over all of a variant's draws, since on a few rows it can be tiny by chance."""
    cases = (draw_case(variant, variant * DRAWS + draw) for draw in range(DRAWS))
    sources = zip(*(batch.compare(**options) for batch, options in cases), strict=True)
    assert_accurate(*map(joined, sources))
