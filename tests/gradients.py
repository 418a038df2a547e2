"""Gradients against the float64 reference's, within twice the error of plain PyTorch at the same precision."""

import torch
from batches import DEVICE


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def gradients(batch, attend, options):
    """Of a loss that takes in both results, but no log-sum-exp so low that the reference loses its digits."""
    leaves = {name: getattr(batch, name) for name in "qkv"}
    leaves |= {name: options[name] for name in ("bias", "sinks") if name in options}
    for leaf in leaves.values():
        leaf.requires_grad_()
    out, lse = attend(**options)
    torch.manual_seed(1)
    upstream = randn(*out.shape).to(batch.dtype).to(out.dtype), (randn(*lse.shape) * (lse > -1e30)).to(lse.dtype)
    return dict(zip(leaves, torch.autograd.grad((out, lse), list(leaves.values()), upstream), strict=True))


def check(batch, **options):
    """The kernels get the batch with its NaNs. Autograd would spread those, so the reference gets zeros."""
    batch.q, batch.k, batch.v = (x.detach() for x in (batch.q, batch.k, batch.v))
    got = gradients(batch, lambda **given: batch.run(out=None, **given), options)
    batch.q, batch.k, batch.v = (x.detach().nan_to_num(0) for x in (batch.q, batch.k, batch.v))
    plain = gradients(batch, lambda **given: batch.reference(batch.dtype, **given), options)
    batch.q, batch.k, batch.v = (x.detach().double() for x in (batch.q, batch.k, batch.v))
    exact = gradients(batch, batch.reference, options)
    for name, want in exact.items():
        error, peer_error = ((x[name].double() - want).abs().max().item() for x in (got, plain))
        rounding = 2 * torch.finfo(batch.dtype).eps * want.abs().max().item()
        assert error <= 2 * peer_error + rounding, f"d{name} is off by {error:.3g}, PyTorch by {peer_error:.3g}"
    return got
