"""With batch_invariant, a token's bits depend on its own request alone."""

import numpy as np
import pytest
import torch
from batches import DEVICE, Batch, ints

import weft_attn

KEYS, TAIL = 4100, 19  # three segments; the last tokens straddle the start of the third
SHAPE = (
    {"heads": 8, "kv_heads": 2, "dim": 128, "dtype": torch.bfloat16}
    if DEVICE == "cuda"
    else {"heads": 2, "kv_heads": 1}
)


@pytest.fixture(
    scope="module", params=[{}, {"window": (2500, 0), "leading_keys": 4, "softcap": 20.0}], ids=["plain", "window"]
)
def options(request):
    return {"causal": True, "batch_invariant": True} | request.param


@pytest.fixture(scope="module", autouse=True)
def _rows_multiply_alike():
    """As on a GPU. The interpreter multiplies with BLAS, whose sums depend on a row's place in the matrix."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj->ij", a.astype(dtype), b.astype(dtype)))
        yield


@pytest.fixture(scope="module")
def batch():
    return Batch("paged", [(TAIL, KEYS), (1, 8192), (100, 100)], **SHAPE)


@pytest.fixture(scope="module")
def whole(batch, options):
    """The first request's results, as one prefill among other requests."""
    return [x[:TAIL] for x in batch.check(**options)]


def test_alone_in_chunks_and_one_by_one(batch, options, whole):
    for first, stop in (0, TAIL), (0, 1), (5, 16), (TAIL - 1, TAIL):
        layout = ints([0, stop - first]), ints([KEYS - TAIL + stop]), batch.index[2][:1]
        for longest in [None, stop - first] if DEVICE == "cuda" else [None]:  # there a decode has lower tiles
            arguments = batch.q[first:stop], batch.k, batch.v, *layout
            alone = weft_attn.paged_attention(*arguments, return_lse=True, max_query_length=longest, **options)
            assert all(torch.equal(got, want[first:stop]) for got, want in zip(alone, whole, strict=True))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dim", "heads", "dtype", "masked"),
    [(64, 8, torch.float16, True), (80, 1, torch.bfloat16, False), (256, 6, torch.bfloat16, False)],
)
def test_decode_tiles_give_the_bits_of_prefill_tiles(dim, heads, dtype, masked):
    batch = Batch("dense", [(70, 5000)] * 2, heads, 1, dim, dtype=dtype)
    options = {"causal": True, "batch_invariant": True, "return_lse": True}
    options["alibi_slopes"] = torch.rand(heads, device=DEVICE) / 500
    if masked:
        options["mask"] = torch.rand(5000, device=DEVICE) < 0.7
    prefill = weft_attn.attention(*batch.arguments, **options)
    for tokens in 1, 4:
        decode = weft_attn.attention(batch.q[:, -tokens:], batch.k, batch.v, **options)
        assert all(torch.equal(got, want[:, -tokens:]) for got, want in zip(decode, prefill, strict=True))


def test_dense_keys_give_the_same_bits(batch, options, whole):
    k, v = (cache[batch.index[2][0]].flatten(0, 1)[None, :KEYS] for cache in (batch.k, batch.v))
    assert torch.equal(weft_attn.attention(batch.q[None, TAIL - 2 : TAIL], k, v, **options)[0], whole[0][-2:])


@pytest.mark.gpu
def test_in_a_batch_too_large_to_split(batch, options, whole):
    count = 3000
    q, table = batch.q[TAIL - 1].expand(count, -1, -1), batch.index[2][0].repeat(count, 1)
    out = weft_attn.paged_attention(q, batch.k, batch.v, ints(range(count + 1)), ints([KEYS] * count), table, **options)
    assert (out == whole[0][-1]).all()
