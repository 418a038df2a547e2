"""Random requests, and what FlashAttention's documentation says that they give."""

import math
from typing import NamedTuple

import torch
from batches import assert_accurate


class Request(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


def draw(lengths, heads=4, kv_heads=2, dim=16, dtype=torch.float16, seed=0, device="cpu"):
    """A request for each (queries, keys). On the CPU by default: on a GPU, each case would compile its own kernels."""
    torch.manual_seed(seed)

    def randn(tokens, heads):
        return torch.randn(tokens, heads, dim, device=device).to(dtype)

    return [Request(randn(queries, heads), randn(keys, kv_heads), randn(keys, kv_heads)) for queries, keys in lengths]


def attend(
    request, dtype, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    attention_chunk=0, s_aux=None,
):  # fmt: skip
    """Output and LSE, with tokens first. A query that sees no key gives 0 and -inf."""
    q, k, v = (x.to(dtype) for x in request)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    key, own = torch.arange(len(k), device=q.device), torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(dtype)[:, None, None] * (key - own).abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    visible = (own - key <= left) & (key - own <= (0 if causal else right))
    if attention_chunk:
        visible &= key // attention_chunk == own // attention_chunk
    scores = scores.masked_fill(~visible, -math.inf).to(torch.promote_types(dtype, torch.float32))
    lse = scores.logsumexp(-1) if s_aux is None else scores.logsumexp(-1).logaddexp(s_aux[:, None].to(scores))
    weights = (scores - lse.nan_to_num(neginf=0)[..., None]).exp()
    return torch.einsum("hqk,khd->qhd", weights.to(dtype), v), lse.T


def attend_all(requests, dtype, **arguments):
    return [torch.cat(parts) for parts in zip(*(attend(each, dtype, **arguments) for each in requests), strict=True)]


def assert_textbook(result, requests, **arguments):
    exact, plain = (attend_all(requests, dtype, **arguments) for dtype in (torch.float64, result[0].dtype))
    assert_accurate(result, exact, plain)


def rotary_tables(positions, rotary_dim, like):
    angles = torch.rand(positions, rotary_dim // 2) * math.tau
    return angles.cos().to(like), angles.sin().to(like)


def rotate(x, cos, sin, positions, interleaved):
    """Each pair of columns is a complex number, and is multiplied by one of its position."""
    pairs = torch.arange(2 * cos.shape[1], device=x.device)
    real, imaginary = pairs.view(-1, 2).T if interleaved else pairs.view(2, -1)
    turns = torch.complex(cos.double(), sin.double())[positions, None]
    turned, x = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turns, x.clone()
    x[..., real], x[..., imaginary] = turned.real.to(x), turned.imag.to(x)
    return x
