"""The accuracy check has to fail on planted faults, and pass honest rounding."""

import pytest
import torch
from batches import Batch, assert_accurate


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16])
def batch(request):
    return Batch("ragged", [(1, 40000), (100, 100)], 4, 1, dtype=request.param)


def check(batch, out, lse):
    results = out.to(batch.dtype), lse.float()
    assert_accurate(results, batch.reference(causal=True), batch.reference(batch.dtype, causal=True))


def test_rounding_passes(batch):
    check(batch, *batch.reference(causal=True))


@pytest.mark.parametrize("factor", [0.0, 0.9])
def test_a_long_decode_cannot_hide_beside_a_prefill(batch, factor):
    out, lse = batch.reference(causal=True)
    out[0] *= factor
    with pytest.raises(AssertionError, match="off by"):
        check(batch, out, lse)


def test_a_softmax_scale_that_is_a_tenth_off_fails(batch):
    out, lse = batch.reference(causal=True)
    out[0] = batch.reference(causal=True, scale=1.1 * batch.dim**-0.5)[0][0]
    with pytest.raises(AssertionError, match="off by"):
        check(batch, out, lse)
