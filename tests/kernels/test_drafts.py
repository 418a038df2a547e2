"""Requests of a few queries over long contexts, as speculative decoding verifies them."""

import pytest
import torch
from batches import DEVICE, Batch, launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "heads"),
    [([(1, 9000), (1, 0), (1, 70), (1, 20000)], 16), ([(8, 9000), (0, 5), (3, 130), (1, 4000), (8, 8)], 8)],
)
def test_tall_tiles_and_many_splits_are_merged_by_a_launch_of_their_own(lengths, heads):
    batch = Batch("paged", lengths, heads, 2, 128, padding=3)
    options = {"causal": True, "max_query_length": max(lengths)[0], "sinks": torch.randn(heads, device=DEVICE)}
    out, _ = batch.check(**options)
    assert torch.equal(batch.run(**options)[0], out)


@pytest.mark.parametrize("keys", [250, 1500])
def test_drafts_that_combine_their_own_splits(keys):
    """A tiny batch takes the lowest tiles, and has no launch for its merge. Nor has a mixed one."""
    lengths = [(7, keys), (3, 130), (6, 6)] + [(20, 20)] * (keys > 250)
    batch = Batch("paged", lengths, 6, 2, 128, padding=3)
    options = {"causal": True, "max_query_length": max(lengths)[0], "sinks": torch.randn(6, device=DEVICE)}
    out, _ = batch.check(**options)
    assert torch.equal(batch.run(**options)[0], out)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("layout", "heads", "fp8", "options"),
    [
        ("paged", 16, False, {"causal": True}),
        ("paged", 14, False, {"window": (3000, 0), "softcap": 20.0}),
        ("paged", 8, True, {"causal": True}),
        ("ragged", 10, False, {}),
    ],
)
def test_long_drafts_run_on_the_hopper_kernel(layout, heads, fp8, options):
    lengths = [(16, 9000), (0, 5), (3, 130), (1, 4000), (16, 16), (9, 135), (7, 0), (12, 5), *[(13, 700)] * 90]
    batch, before = Batch(layout, lengths, heads, 2, 128, padding=3), launches("decode", "hopper")
    scales = batch.quantise(torch.float8_e4m3fn, q_too=True) if fp8 else {}
    batch.check(max_query_length=16, sinks=torch.randn(heads, device=DEVICE), **options, **scales)
    assert launches("decode", "hopper") == before + 1
