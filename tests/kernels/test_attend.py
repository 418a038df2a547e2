"""Prefill and decode against the float64 reference."""

import math
from unittest.mock import Mock

import pytest
import torch
from batches import DEVICE, DTYPES, LAYOUTS, Batch, ints, nans

from weft_attn import Chip
from weft_attn.kernels.portable import kernel

pytestmark = pytest.mark.usefixtures("tier")

MIXED = [(1, 300), (0, 0), (70, 200), (3, 65), (1, 0), (40, 40), (20, 7), (0, 9), (1, 1)]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "top_left": {"causal": "top_left"},
    "sliding": {"causal": True, "window": (37, 0)},
    "two_sided": {"window": (70, 5)},
    "top_left_window": {"causal": "top_left", "window": (3, None)},
    "softcap": {"causal": True, "softcap": 2.0, "scale": 0.4},
    "negative_scale": {"causal": True, "scale": -0.2},
    "splits": {"causal": True, "num_splits": 3},
}


def mixed(layout, **settings):
    """The same kinds of request in each layout; a dense batch holds one kind at a time."""
    if layout == "dense":
        return [Batch(layout, [lengths] * 2, **settings) for lengths in [(1, 300), (70, 200), (20, 7)]]
    return [Batch(layout, MIXED, padding=3, **settings)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(layout, name):
    for batch in mixed(layout):
        batch.check(**OPTIONS[name])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_with_sinks(layout, dtype):
    sinks = torch.tensor([3.0, -1.0, -math.inf, 0.5], dtype=dtype, device=DEVICE)
    for batch in mixed(layout, dtype=dtype, head_major=True, index_dtype=torch.int64, page_size=64):
        batch.check(causal=True, sinks=sinks)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (10, 2), (14, 2), (12, 2), (48, 1), (150, 1)])
def test_group_sizes(heads, kv_heads):
    Batch("paged", [(1, 150), (5, 70), (10, 33)], heads, kv_heads).check(causal=True)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 3), (40, 40), (64, 64), (80, 96), (128, 128), (192, 128), (512, 512)]
)
def test_head_sizes(dim, value_dim):
    Batch("paged", [(1, 150), (40, 140)], 2, 1, dim, value_dim).check(causal=True)


@pytest.mark.parametrize("seed", range(8 if DEVICE == "cuda" else 1))
@pytest.mark.parametrize(("dim", "value_dim"), [(256, 256), (320, 320), (512, 512), (576, 512)])
def test_wide_float32_decodes(dim, value_dim, seed):
    Batch("paged", [(1, 150), (2, 40)], 8, 1, dim, value_dim, torch.float32, seed=seed).check(max_query_length=2)


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 24), (32, 16), (16, 128), (80, 80)])
def test_narrow_tiles_beside_wide_ones_with_loads_that_are_not_pipelined(dim, value_dim):
    """ptxas once miscompiled these: with odd strides, K and V take turns in one buffer of shared memory."""
    batch = Batch("ragged", [(140, 300), (33, 70)], 4, 1, dim, value_dim)
    batch.k, batch.v = (torch.nn.functional.pad(x, (0, 1))[..., :-1] for x in (batch.k, batch.v))
    batch.check(causal=True)


@pytest.mark.parametrize("page_size", [1, 7, 48, 128, 544])
def test_page_sizes(page_size):
    Batch("paged", [(1, 600), (40, 140)], 2, 1, page_size=page_size).check(causal=True)


@pytest.mark.skipif(not Chip.of(DEVICE).has_tma, reason="needs a copy engine")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_copy_engine_fetches_no_key_outside_a_window(layout, monkeypatch):
    monkeypatch.setenv("WEFT_TIER", "portable")
    describe = Mock(wraps=kernel.describe_tiles)
    monkeypatch.setattr(kernel, "describe_tiles", describe)
    batch = Batch(layout, [(40, 530)] * 2, dim=40, value_dim=24, page_size=128)
    for cache in batch.k, batch.v:
        batch.fill(cache, 1, nans(190, 1, 1))
    batch.check(causal=True, window=(300, 0), dropout_p=0.2, dropout_seed=3)
    assert describe.called


@pytest.mark.parametrize("queries", [1, 4, 16])
def test_decode_alone(queries):
    lengths = [(queries, 900), (1, 2), (0, 0), (queries, 64), (max(1, queries - 1), 130)]
    Batch("paged", lengths, 8, 2, padding=2).check(causal=True, max_query_length=queries)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bias_mask_and_alibi(layout):
    for batch in mixed(layout):
        count, (queries, keys) = len(batch.lengths), map(max, zip(*batch.lengths, strict=True))
        batch.check(
            bias=torch.randn(4, queries, keys, device=DEVICE),
            mask=torch.rand(count, 1, 1, keys, device=DEVICE) < 0.7,
            alibi_slopes=torch.rand(count, 4, device=DEVICE) / 8,
        )


@pytest.mark.parametrize("queries", [2, 70])
def test_key_spans(queries):
    batch = Batch("dense", [(queries, 400)] * 3)
    batch.k[0, :130] = batch.v[0, :130] = math.nan
    starts = ints([[130], [-5], [300]])
    batch.check(key_spans=(starts, torch.arange(queries, device=DEVICE) * 3 + 290))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_needs_to_be_contiguous(layout):
    batch = mixed(layout)[-1]
    batch.q, batch.k, batch.v = (torch.stack([x, x], -1)[..., 0] for x in (batch.q, batch.k, batch.v))
    batch.index = tuple(torch.stack([x, x], -1)[..., 0] for x in batch.index)
    spare = nans(*batch.q.shape, 2)
    out, _ = batch.check(batch.run(causal=True, out=spare[..., 0]), causal=True)
    assert out.data_ptr() == spare.data_ptr()
    assert spare[..., 1].isnan().all()


def test_output_dtype():
    batch = Batch("ragged", [(1, 30), (20, 20)])
    out, _ = batch.check(batch.run(out=None, out_dtype=torch.float32))
    assert out.dtype == torch.float32


def test_rows_before_the_first_offset_are_cleared():
    batch = Batch("paged", [(3, 5), (20, 30)])
    batch.index = tuple(x[1:] for x in batch.index)
    out, _ = batch.check()
    assert not out[:3].any()


@pytest.mark.parametrize(
    ("layout", "lengths", "padding"),
    [("dense", [(0, 5)], 0), ("dense", [(3, 0)], 0), ("dense", [(30, 0)], 0), ("paged", [], 0), ("paged", [], 20)],
)
def test_empty_inputs(layout, lengths, padding):
    out, _ = Batch(layout, lengths, padding=padding).check()
    assert not out.any()


def test_large_scores_stay_finite():
    batch = Batch("paged", [(1, 400), (40, 200)])
    batch.q *= 100
    batch.check(causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["ragged", "paged"])
@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([(2500, 2500), (700, 9001), (1, 40000), (4, 3000)] + [(1, 517)] * 40, id="mixed"),
        pytest.param([(n % 37, n * 7 % 300) for n in range(700)], id="many"),
    ],
)
def test_serving_shapes_and_repeatable_bits(layout, lengths, monkeypatch):
    batch = Batch(layout, lengths, 32, 8, 128, dtype=torch.bfloat16, page_size=64)
    out, lse = batch.check(causal=True)
    monkeypatch.setenv("WEFT_CHECK", "0")
    repeats = (batch.run(causal=True) for _ in range(1000))
    assert not sum((again != out).any() | (again_lse != lse).any() for again, again_lse in repeats)


@pytest.mark.gpu
def test_a_million_keys_and_a_long_prefill():
    Batch("paged", [(1, 2**20)], 4, 1, 128, dtype=torch.bfloat16, page_size=64).check(causal=True)

    batch = Batch("paged", [(2**17, 2**17)], 4, 1, 128, dtype=torch.bfloat16, page_size=64)
    (out, lse), q, table = batch.run(causal=True), batch.q, batch.index[2]
    for stop in 64, 70001, 2**17:
        batch.q, batch.index = q[stop - 64 : stop], (ints([0, 64]), ints([stop]), table)
        batch.check((out[stop - 64 : stop], lse[stop - 64 : stop]), causal=True)


@pytest.mark.gpu
def test_memory_grows_at_most_linearly():
    extra = {}
    for tokens in 16_000, 160_000:
        batch = Batch("paged", [(tokens, tokens)], 4, 1, 128, dtype=torch.bfloat16, page_size=64)
        out = torch.empty_like(batch.q)
        torch.cuda.reset_peak_memory_stats()
        batch.run(causal=True, out=out)
        extra[tokens] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra[160_000] <= 10 * extra[16_000]
