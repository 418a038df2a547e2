"""A derivative is right or refused, and autocast is followed."""

import pytest
import torch
from batches import DEVICE, Batch, ints
from torch.autograd import forward_ad

import weft_attn


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def paged(x, **options):
    return weft_attn.paged_attention(x[0], x.clone(), x.clone(), ints([0, 16]), ints([16]), ints([[0]]), **options)


def write(k, k_cache, v_cache, k_scale=None):
    weft_attn.write_cache(k[0], randn(16, 1, 16), k_cache, v_cache, ints(range(16)), k_scale)
    return k_cache


SHAPE = 1, 16, 1, 16
WRITES = {
    "attention": lambda x: weft_attn.attention(*randn(3, *SHAPE), out=x),
    "ragged_attention": lambda x: weft_attn.ragged_attention(*randn(3, *SHAPE[1:]), ints([0, 16]), out=x[0]),
    "paged_attention": lambda x: paged(randn(*SHAPE), out=x[0]),
    "combine": lambda x: weft_attn.combine(randn(2, *SHAPE), randn(2, *SHAPE[:-1]), out=x),
    "k_cache": lambda x: write(randn(*SHAPE), x, randn(*SHAPE)),
    "v_cache": lambda x: write(randn(*SHAPE), randn(*SHAPE), x),
}
READS = {
    "attention": lambda x: weft_attn.attention(x, x, x),
    "bias": lambda x: weft_attn.attention(*randn(3, *SHAPE), bias=x[0, :, 0]),
    "ragged_attention": lambda x: weft_attn.ragged_attention(x[0], x[0], x[0], ints([0, 16])),
    "paged_attention": paged,
    "k_scale": lambda x: paged(randn(*SHAPE), k_scale=x.abs().mean()),
    "out_scale": lambda x: paged(randn(*SHAPE), out_scale=x.abs().mean()),
    "combine": lambda x: weft_attn.combine(x, randn(*SHAPE[:-1]))[0],
    "write_cache": lambda x: write(x, randn(*SHAPE), randn(*SHAPE)),
    "written_scale": lambda x: write(randn(*SHAPE), randn(*SHAPE), randn(*SHAPE), x.abs().mean()),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_saved_tensor_that_is_overwritten_is_noticed(name):
    saved = randn(*SHAPE)
    loss = (randn(*SHAPE).requires_grad_() * saved).sum()
    WRITES[name](saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_scales_that_are_filled_count_as_written():
    scales, (k_cache, v_cache) = randn(*SHAPE[:-1]), randn(2, *SHAPE).char()
    write(randn(*SHAPE), k_cache, v_cache, scales)
    assert scales._version > 0


@pytest.mark.parametrize("name", WRITES)
def test_what_is_overwritten_passes_on_no_gradient(name):
    weight = randn(*SHAPE).requires_grad_()
    WRITES[name](written := weight * 2)
    if name in ("attention", "ragged_attention"):
        assert not torch.autograd.grad(written.sum(), weight)[0].any()
    else:
        with pytest.raises(NotImplementedError, match="backward pass"):
            written.sum().backward()


@pytest.mark.parametrize("name", sorted(READS.keys() - {"attention", "bias", "ragged_attention"}))
def test_a_gradient_that_is_not_computed_raises(name):
    x = randn(*SHAPE).requires_grad_()
    with pytest.raises(NotImplementedError, match="backward pass"):
        (READS[name](x).sum() + x.sum()).backward()


@pytest.mark.parametrize("name", READS)
def test_a_tangent_is_refused(name):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        READS[name](forward_ad.make_dual(*randn(2, *SHAPE)))


def test_a_tangent_that_arrives_in_the_backward_pass_is_refused():
    x = randn(*SHAPE).requires_grad_()
    with forward_ad.dual_level():
        out = READS["attention"](x)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.autograd.grad(out, x, forward_ad.make_dual(*randn(2, *SHAPE)))


def test_a_second_derivative_is_refused():
    x = randn(*SHAPE).requires_grad_()
    (gradient,) = torch.autograd.grad(READS["attention"](x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="_attention_backward"):
        (gradient.sum() + x.sum()).backward()


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms_are_refused(transform):
    with pytest.raises(NotImplementedError, match=r"Weft.*torch\.func"):
        transform(lambda x: READS["attention"](x.view(SHAPE)))(randn(*SHAPE))


@pytest.mark.parametrize("layout", ["dense", "ragged", "paged"])
def test_autocast_casts_mixed_operands(layout):
    batch = Batch(layout, [(2, 2)], 1, 1)
    batch.fill(batch.v, 0, torch.tensor([1, 2])[:, None, None])
    batch.q, batch.k = batch.q.zero_().float(), batch.k if layout == "paged" else batch.k.float()
    with torch.autocast(DEVICE, torch.float16):
        out, _ = batch.run(causal=True, out=None)
    assert out.dtype == torch.float16 and out[..., 0].flatten().tolist() == [1, 1.5]


def test_under_autocast_a_cache_sets_the_dtype():
    rows = randn(*SHAPE)
    with torch.autocast(DEVICE, torch.float16):
        assert torch.equal(write(rows, *randn(2, *SHAPE).half()), rows.half())
        assert paged(rows).dtype == torch.float32
