"""Requests of a few queries over long contexts, as speculative decoding verifies them."""

import pytest
import torch
from batches import DEVICE, Batch, launches


@pytest.mark.gpu
@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize(
    ("lengths", "heads", "dim"),
    [
        ([(1, 9000), (1, 0), (1, 70), (1, 20000)], 16, 128),
        ([(8, 9000), (0, 5), (3, 130), (1, 4000), (8, 8)], 8, 128),
        ([(1, 20000)], 6, 256),
    ],
)
def test_tall_tiles_and_many_splits_are_merged_by_a_launch_of_their_own(lengths, heads, dim):
    batch = Batch("paged", lengths, heads, 2, dim, padding=3)
    options = {"causal": True, "max_query_length": max(lengths)[0], "sinks": torch.randn(heads, device=DEVICE)}
    out, _ = batch.check(**options)
    assert torch.equal(batch.run(**options)[0], out)


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("keys", [250, 1500])
def test_drafts_that_combine_their_own_splits(keys):
    """A tiny batch takes the lowest tiles, and has no launch for its merge. Nor has a mixed one of few heads."""
    lengths = [(7, keys), (3, 130), (6, 6)] + [(20, 20)] * (keys > 250)
    batch = Batch("paged", lengths, 6, 2, 128, padding=3)
    options = {"causal": True, "max_query_length": max(lengths)[0], "sinks": torch.randn(6, device=DEVICE)}
    out, _ = batch.check(**options)
    assert torch.equal(batch.run(**options)[0], out)


@pytest.mark.gpu
def test_long_decodes_of_many_heads_beside_a_prefill():
    batch = Batch("paged", [(1, 30000), (40, 1900), (3, 9000), (1, 0), (1, 300)], 12, 1, 128, padding=3)
    out, _ = batch.check(causal=True)
    assert torch.equal(batch.run(causal=True)[0], out)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("layout", "heads", "fp8", "options"),
    [
        ("paged", 16, False, {"causal": True}),
        ("paged", 14, False, {"window": (3000, 0), "softcap": 20.0}),
        ("paged", 8, True, {"causal": True}),
        ("ragged", 10, False, {}),
        ("paged", 30, False, {"causal": True}),
    ],
)
def test_long_drafts_run_on_the_hopper_kernel(layout, heads, fp8, options):
    lengths = [(16, 9000), (0, 5), (3, 130), (1, 4000), (16, 16), (9, 135), (7, 0), (12, 5), *[(13, 700)] * 90]
    batch, before = Batch(layout, lengths, heads, 2, 128, padding=3), launches("decode", "hopper")
    scales = batch.quantise(torch.float8_e4m3fn, q_too=True) if fp8 else {}
    batch.check(max_query_length=16, sinks=torch.randn(heads, device=DEVICE), **options, **scales)
    assert launches("decode", "hopper") == before + 1


@pytest.mark.hopper
@pytest.mark.parametrize("longest", [1000, 9000], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("settings", "stored", "options"),
    [
        ({"heads": 16, "dim": 128, "dtype": torch.bfloat16}, None, {"causal": True}),
        ({"heads": 14, "dim": 72}, None, {"window": (70, 0), "softcap": 20.0}),
        ({"heads": 18, "dim": 64, "page_size": 64}, None, {}),
        ({"heads": 8, "dim": 128}, (torch.float8_e4m3fn, "head", True), {"causal": True}),
        ({"heads": 14, "dim": 64}, (torch.float8_e4m3fn, "head", True), {"causal": True}),
        ({"heads": 8, "dim": 48, "page_size": 256}, (torch.float8_e4m3fn, "tensor", True), {"softcap": 20.0}),
        ({"heads": 2, "dim": 192}, (torch.float8_e4m3fn, "tensor", True), {"causal": True}),
        ({"heads": 16, "dim": 96, "dtype": torch.bfloat16}, (torch.int8,), {"causal": True}),
    ],
)
def test_low_tiles_whose_keys_the_warpgroups_split(settings, stored, options, longest):
    """A request's keys end on either side of the middle of a tile, and each program takes several items."""
    edges = [(7, keys) for keys in (0, 3, 7, 63, 64, 65, 70, 127, 128, 129, 134, 192, 193, 255, 256, 257, 262, 385)]
    lengths = [(7, longest), (0, 5), *edges, *((1 + n % 7, 1 + 37 * n % 400) for n in range(250))]
    batch, before = Batch("paged", lengths, padding=3, **settings), launches("decode", "hopper")
    options = {"max_query_length": 7, "sinks": torch.randn(batch.heads, device=DEVICE), **options}
    options |= batch.quantise(*stored) if stored else {}
    out, _ = batch.check(**options)
    assert launches("decode", "hopper") == before + 1
    assert torch.equal(batch.run(**options)[0], out)
