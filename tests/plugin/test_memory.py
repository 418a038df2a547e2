"""Tensors that share memory, or whose memory does not hold their values."""

import pytest
import torch
from batches import DEVICE, LAYOUTS, Batch, ints
from torch.testing._internal.two_tensor import TwoTensor

import weft_attn
from weft_attn._base import chip


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


@pytest.mark.parametrize("name", ["k", "v", "bias", "sinks"])
def test_out_may_not_overlap_an_input(name):
    given = {name: randn(1, 16, 1, 16) for name in "qkv"} | {"bias": randn(16, 16)}
    out = randn(1, 16, 1, 16)
    given[name] = out.flatten()[-1:] if name == "sinks" else out.view_as(given[name])
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        weft_attn.attention(**given, out=out)


def test_out_may_not_be_other_rows_of_q():
    rows = randn(1, 5, 1, 16)
    with pytest.raises(ValueError, match="out overlaps q"):
        weft_attn.attention(rows[:, :4], *randn(2, 1, 4, 1, 16), out=rows[:, 1:])


def test_out_may_not_overlap_itself():
    with pytest.raises(ValueError, match="elements share memory"):
        weft_attn.attention(*randn(3, 1, 4, 1, 16), out=randn(40).unfold(0, 16, 8)[None, :, None])


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_may_be_q(layout):
    batch = Batch(layout, [(40, 200)] * 2, dim=64)
    q = batch.q.clone()
    out, lse = batch.run(causal=True, num_splits=2, out=batch.q)
    batch.q = q
    batch.check((out, lse), causal=True)


def test_out_may_lie_between_the_rows_of_the_inputs():
    *operands, out = randn(9, 4, 2, 16).unbind(1)
    weft_attn.ragged_attention(*operands, ints([0, 9]), out=out)
    assert torch.equal(out, weft_attn.ragged_attention(*operands, ints([0, 9])))


def test_combine_may_not_write_over_a_part():
    outputs = randn(2, 4, 1, 16)
    with pytest.raises(ValueError, match="out overlaps outputs"):
        weft_attn.combine(outputs, randn(2, 4, 1), out=outputs[1])


@pytest.fixture(params=["kernels", "reference"])
def either_writer(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(chip, "_describe", lambda device: None)


@pytest.mark.usefixtures("either_writer")
def test_write_cache_refuses_what_would_depend_on_its_order():
    (k_cache, v_cache), rows, slots = randn(2, 2, 16, 1, 16), randn(2, 16, 1, 16), ints(range(8, 24))
    with pytest.raises(ValueError, match="k_cache overlaps k"):
        weft_attn.write_cache(k_cache[0], rows[1], k_cache, v_cache, slots)
    with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
        weft_attn.write_cache(*rows, k_cache, k_cache, slots)
    with pytest.raises(ValueError, match="v_scale overlaps k_scale"):
        weft_attn.write_cache(*rows, k_cache.char(), v_cache.char(), slots, *[randn(2, 16, 1)] * 2)


@pytest.mark.usefixtures("either_writer")
def test_a_latent_may_be_written_as_both_k_and_v():
    rows, cache = randn(16, 1, 48), randn(1, 16, 1, 48)
    weft_attn.write_cache(rows, rows[..., :32], cache, cache[..., :32], ints(range(16)))
    assert torch.equal(cache[0], rows)


def test_a_negated_view_is_refused():
    negated = torch.randn(1, 4, 1, 16, dtype=torch.complex64, device=DEVICE).conj().imag
    for call in (
        lambda: weft_attn.attention(*randn(2, 1, 4, 1, 16), negated),
        lambda: weft_attn.attention(*randn(3, 1, 4, 1, 16), out=negated),
        lambda: weft_attn.attention(*randn(3, 1, 4, 1, 16), bias=negated[0, :, 0, :4]),
        lambda: weft_attn.write_cache(negated[0], negated[0], *randn(2, 1, 4, 1, 16), ints(range(4))),
        lambda: weft_attn.combine(negated, randn(1, 4, 1)),
    ):
        with pytest.raises(ValueError, match="resolve_neg"):
            call()


def test_a_tensor_that_wraps_others_is_refused():
    q, k, v = randn(3, 1, 4, 1, 16)
    with pytest.raises(TypeError, match="v is a TwoTensor"):
        weft_attn.attention(q, k, TwoTensor(v, v))
