import math

import pytest
import torch
from batches import DEVICE, DTYPES, Batch, assert_accurate, ints, nans

import weft_attn
from weft_attn._reference import attention as reference


def draw_parts(*shape, dtype=torch.float16):
    """A third of the parts are empty, and hold NaN."""
    torch.manual_seed(0)
    outputs, lses = torch.randn(shape, device=DEVICE).to(dtype), 3 * torch.randn(shape[:-1], device=DEVICE)
    empty = torch.rand_like(lses) < 1 / 3
    return outputs.masked_fill(empty[..., None], math.nan), lses.masked_fill(empty, -math.inf)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 3, 8), (2, 5, 3, 40), (9, 2, 3, 3, 128)])
def test_matches_the_reference(dtype, shape):
    outputs, lses = draw_parts(*shape, dtype=dtype)
    for sinks in None, torch.randn(3, device=DEVICE):
        exact, plain = (reference.combine(outputs, lses, sinks, precision) for precision in (torch.float64, dtype))
        assert_accurate(weft_attn.combine(outputs, lses, sinks), exact, plain)


@pytest.mark.parametrize(
    ("parts", "expected"), [([(0, -math.inf)] * 2, (0, -math.inf)), ([(math.nan, -math.inf), (5, 0)], (5, 0))]
)
def test_empty_parts(parts, expected):
    outputs, lses = torch.tensor(parts, device=DEVICE).T
    out, lse = weft_attn.combine(outputs[:, None, None], lses[:, None])
    assert (out.item(), lse.item()) == expected


def test_halves_of_the_keys_give_the_whole():
    batch, sinks = Batch("dense", [(3, 90)] * 2, dtype=torch.float32), torch.randn(4, device=DEVICE)
    halves = zip(batch.k.chunk(2, 1), batch.v.chunk(2, 1), strict=True)
    parts = [weft_attn.attention(batch.q, k, v, return_lse=True) for k, v in halves]
    batch.check(weft_attn.combine(*map(torch.stack, zip(*parts, strict=True)), sinks), sinks=sinks)


def test_offsets_pack_the_rows():
    (outputs, lses), offsets = draw_parts(3, 3, 4, 2, 16), ints([0, 4, 4, 6])
    padded = weft_attn.combine(outputs, lses)
    packed = weft_attn.combine(outputs, lses, input_row_offsets=offsets)
    for got, whole in zip(packed, padded, strict=True):
        assert torch.equal(got, torch.cat([whole[0], whole[2, :2]]))

    out, lse = weft_attn.combine(outputs, lses, input_row_offsets=offsets, out=nans(8, 2, 16))
    assert torch.equal(out[:6], packed[0])
    assert not out[6:].any()
    assert lse[6:].isneginf().all()
