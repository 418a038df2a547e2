"""Caches of named formats. Attention over one is held to float64 over its values, and the writer to the reference's."""

import math

import pytest
import torch
from batches import DEVICE, NAMED, Batch, ints

import weft_attn
from weft_attn._reference import attention as reference
from weft_attn.kernels.tiles.formats import NAMED_FORMATS

INT4, TURBOQUANT, K8V4, NVFP4 = NAMED
MIXED = [(1, 300), (40, 90), (3, 65), (1, 0)]
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def written(kv_dtype, k, v, writer=weft_attn.write_cache, **scales):
    """The values of a cache to which the rows were written."""
    caches = weft_attn.make_cache(-(-len(k) // 16), 16, *k.shape[1:], v.shape[2], kv_dtype=kv_dtype, device=DEVICE)
    writer(k, v, *caches, ints(range(len(k))), kv_dtype=kv_dtype, **scales)
    return [x.flatten(0, 1)[: len(k)] for x in reference.read_cache(*caches, kv_dtype, torch.float64)]


def write_in_pytorch(k, v, k_cache, v_cache, slots, kv_dtype, k_scale=None, v_scale=None):
    for each in zip(
        (k, v), (k_cache, v_cache), (slots, slots), (k_scale, v_scale), NAMED_FORMATS[kv_dtype], strict=True
    ):
        reference.write_cache(*each)


@pytest.mark.parametrize("kv_dtype", NAMED)
@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(128, 128, HALF), (64, 192, torch.float32), (256, 64, HALF)])
def test_a_mixed_batch(kv_dtype, dim, value_dim, dtype):
    batch = Batch("paged", MIXED, dim=dim, value_dim=value_dim, dtype=dtype, padding=2)
    batch.check(causal=True, **batch.compress(kv_dtype))


@pytest.mark.parametrize(
    ("kv_dtype", "dim"), [(INT4, 32), (INT4, 80), (INT4, 192), (NVFP4, 192), (K8V4, 96), (TURBOQUANT, 512)]
)
def test_head_sizes(kv_dtype, dim):
    batch = Batch("paged", [(1, 150), (20, 40)], dim=dim, dtype=HALF, page_size=48)
    batch.check(causal=True, **batch.compress(kv_dtype))


@pytest.mark.parametrize("kv_dtype", [INT4, TURBOQUANT, NVFP4])
def test_drafts_with_a_window_and_sinks(kv_dtype):
    batch = Batch("paged", [(4, 700), (2, 33), (1, 129)], 8, 2, 64, dtype=HALF, page_size=32)
    options = {"window": (200, 0), "sinks": torch.randn(8, device=DEVICE), "softcap": 9.0, "max_query_length": 4}
    batch.check(causal=True, **options, **batch.compress(kv_dtype))


def test_batch_invariance_with_leading_keys():
    batch = Batch("paged", [(1, 2100), (20, 90)], dim=64, dtype=HALF)
    batch.check(window=(2060, 0), leading_keys=3, batch_invariant=True, **batch.compress(INT4))


def test_masks_splits_and_scales():
    batch = Batch("paged", MIXED, dim=64, dtype=HALF)
    mask, by_head = torch.rand(40, 300, device=DEVICE) < 0.7, torch.tensor([0.5, 3.0], device=DEVICE)
    batch.check(mask=mask, num_splits=3, k_scale=by_head, v_scale=0.25, **batch.compress(NVFP4))


@pytest.mark.parametrize(
    ("kv_dtype", "dim", "value_dim"),
    [*((name, 128, 128) for name in NAMED), (INT4, 96, 48), (TURBOQUANT, 32, 80), (NVFP4, 192, 64)],
)
def test_the_writer_agrees_with_the_reference(kv_dtype, dim, value_dim):
    """A value on the edge between two codes may take either. Few of float32's are."""
    torch.manual_seed(0)
    sizes = torch.logspace(-1, 2, 40, device=DEVICE)[:, None, None]
    k, v = ((torch.randn(40, 3, width, device=DEVICE) + 0.1) * sizes for width in (dim, value_dim))
    scales = {"k_scale": 0.5, "v_scale": torch.tensor([1.0, 2.0, 0.25], device=DEVICE)}
    ours, theirs = (written(kv_dtype, k, v, writer, **scales) for writer in (weft_attn.write_cache, write_in_pytorch))
    for got, want, real in zip(ours, theirs, (k / 0.5, v / scales["v_scale"][:, None]), strict=True):
        assert ((got - want).norm(dim=-1) <= 1e-3 * want.norm(dim=-1)).double().mean() > 0.98
        assert ((got - real).norm(dim=-1) / real.float().norm(dim=-1)).max() < 0.2


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize("kv_dtype", NAMED)
def test_writes_saturate_and_drop_nan(kv_dtype):
    rows = torch.zeros(4, 1, 64, device=DEVICE)
    rows[1], rows[2, 0, 3], rows[3, 0, 5] = math.nan, math.inf, -1e30
    for writer in weft_attn.write_cache, write_in_pytorch:
        for got, stored in zip(written(kv_dtype, rows, rows, writer), NAMED_FORMATS[kv_dtype], strict=True):
            assert got[:2].abs().max() < 1e-5
            assert (got - rows.nan_to_num().clamp(-stored.largest, stored.largest)).abs().max() < 0.1 * stored.largest


@pytest.mark.parametrize("kv_dtype", NAMED)
def test_a_write_leaves_other_slots_alone(kv_dtype):
    torch.manual_seed(0)
    k, v = torch.randn(2, 32, 2, 64, device=DEVICE)
    caches = weft_attn.make_cache(2, 16, 2, 64, kv_dtype=kv_dtype, device=DEVICE)
    for parity in 0, 1:
        slots = ints([slot if slot % 2 == parity else -1 for slot in range(32)])
        weft_attn.write_cache(k, v, *caches, slots, kv_dtype=kv_dtype)
    in_two_writes = reference.read_cache(*caches, kv_dtype, torch.float64)
    assert all(torch.equal(x.flatten(0, 1), y) for x, y in zip(in_two_writes, written(kv_dtype, k, v), strict=True))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_q_may_lie_outside_the_range_of_float16(queries, size):
    batch = Batch("paged", [(queries, 100)], dim=64, dtype=HALF if DEVICE == "cuda" else torch.float32)
    batch.q *= size
    batch.check(scale=0.1 / size, **batch.compress(INT4))
