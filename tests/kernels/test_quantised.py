"""FP8 and INT8 in and out, and MLA's latent cache."""

import math

import pytest
import torch
from batches import DEVICE, LAYOUTS, QUANTISED, Batch, ints

import weft_attn

FP8 = torch.float8_e4m3fn
MIXED = [(1, 300), (40, 90), (3, 65)]


@pytest.mark.parametrize(
    ("layout", "dtype", "by"),
    [
        ("paged", FP8, "tensor"),
        ("paged", torch.int8, "token"),
        ("ragged", torch.float8_e5m2, "head"),
        ("dense", FP8, "token"),
        ("dense", torch.int8, "number"),
    ],
)
def test_caches(layout, dtype, by):
    batch = Batch(layout, [(3, 200)] * 2 if layout == "dense" else MIXED)
    batch.check(causal=True, softcap=8.0, **batch.quantise(dtype, by))


@pytest.mark.parametrize(("dtype", "largest"), [(FP8, 448), (torch.int8, 127)])
def test_in_and_out(dtype, largest):
    batch = Batch("ragged", MIXED, padding=2)
    out_scale = (1 + torch.rand(4, device=DEVICE)) / largest
    out, _ = batch.check(out_dtype=dtype, out_scale=out_scale, **batch.quantise(dtype, "head", q_too=True))
    assert out.dtype == dtype


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", QUANTISED)
def test_every_code_is_read_exactly(dtype):
    v = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(dtype).view(1, 1, 1, 256)
    out = weft_attn.attention(torch.zeros(v.shape, device=DEVICE), torch.zeros_like(v), v)
    torch.testing.assert_close(out, v.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("queries", "num_splits"), [(1, None), (1, 2), (20, None)])
def test_no_path_ignores_a_scale(layout, queries, num_splits):
    batch = Batch(layout, [(queries, 2)], 1, 1, 64)
    first = torch.eye(1, 64)
    batch.q[:] = 2 * first
    batch.fill(batch.k, 0, torch.tensor([0.0, 4.0])[:, None, None] * first)
    batch.fill(batch.v, 0, torch.tensor([2.0, 4.0])[:, None, None])
    batch.q, batch.k, batch.v = (x.to(FP8) for x in (batch.q, batch.k, batch.v))
    out, _ = batch.run(scale=1.0, q_scale=0.5, k_scale=0.25, v_scale=0.5, num_splits=num_splits)
    assert out.unique().tolist() == pytest.approx([(1 + 2 * math.e) / (1 + math.e)], rel=1e-3)


def test_output_saturates():
    v = torch.tensor([-1e4, 1e4], device=DEVICE).view(1, 1, 1, 2)
    assert weft_attn.attention(v * 0, v * 0, v, out_dtype=FP8).float().flatten().tolist() == [-448, 448]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_long_sums_stay_accurate(dtype):
    ones = torch.ones(1, 131072, 1, 64, device=DEVICE).to(dtype)
    out = weft_attn.attention(ones[:, :128], ones, ones, num_splits=1, out_dtype=torch.float32)
    torch.testing.assert_close(out, torch.ones_like(out), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("heads", "dim", "fp8"), [(16, 576, False), (128, 576, True), (20, 320, False)])
def test_mla_decode(heads, dim, fp8):
    batch = Batch("paged", [(1, 200), (2, 70), (1, 0)], heads, 1, dim, dim - 64, latent=True, page_size=64, padding=1)
    batch.check(causal=True, max_query_length=2, scale=0.07, **batch.quantise(FP8, "tensor") if fp8 else {})


def test_mla_widths_with_a_separate_v():
    Batch("paged", [(1, 100), (20, 50)], 4, 1, 576, 512).check(causal=True)


def test_a_cache_written_with_scales_by_token_reads_back():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 20, 2, 32, device=DEVICE).half()
    v = v * torch.logspace(-2, 2, 20, device=DEVICE).half()[:, None, None]
    caches = torch.zeros(2, 2, 16, 2, 32, dtype=torch.int8, device=DEVICE)
    k_scale, v_scale = torch.full((2, 2, 16, 2), math.nan, device=DEVICE)
    weft_attn.write_cache(k, v, *caches, ints(range(20)), k_scale, v_scale)
    layout = ints([0, 20]), ints([20]), ints([[0, 1]])
    out = weft_attn.paged_attention(q, *caches, *layout, causal=True, k_scale=k_scale, v_scale=v_scale)
    exact = weft_attn.ragged_attention(q, k, v, layout[0], causal=True)
    assert ((out - exact).float().norm(dim=-1) / exact.float().norm(dim=-1)).max() < 4 / 127
