"""Dropout's keep-mask in PyTorch, bit for bit as the kernels draw it."""

import torch
from torch import Tensor

from weft_attn._base.limits import MAX_SEED
from weft_attn._base.values import parse_int, parse_probability

_WORD = 2**32 - 1


def dropout_mask(
    seed: int, dropout_p: float, shape: tuple[int, int, int, int], device: torch.device | str = "cpu"
) -> Tensor:
    """The weights that a call with this `dropout_seed` keeps: booleans of shape [batch, heads, queries, keys].

    Queries and keys are counted within each request, in ragged and paged batches too.
    """
    if not isinstance(shape, tuple | list) or len(shape) != 4:
        raise TypeError(f"shape must be (batch, heads, queries, keys); got {shape!r}")
    axes = (torch.arange(parse_int("each size in shape", size, 0), device=device) for size in shape)
    request, head, token, key = axes
    seeds = torch.tensor(parse_int("seed", seed, 0, MAX_SEED), device=device)
    rows = request[:, None, None, None], head[:, None, None], token[:, None]
    return kept_pairs(seeds, parse_probability("dropout_p", dropout_p), rows, key)


def threshold(dropout_p: float) -> int:
    return round(dropout_p * 2**24)


def seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    """Without a seed, torch's generator draws one on the device, so that each replay of a CUDA graph has its own."""
    if isinstance(seed, Tensor):
        return seed
    return torch.randint(MAX_SEED, (), device=device) if seed is None else torch.full((), seed, device=device)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def kept_pairs(seed: Tensor, dropout_p: float, rows: tuple[Tensor | int, ...], key: Tensor) -> Tensor:
    """`rows` holds the request, head and token, which broadcast with `key`."""
    first, second = _mix(seed + 1), _mix(seed >> 32 ^ seed ^ 0x5BD1E995)
    for index in rows:
        first, second = _mix(first + index), _mix(second + index)
    return _mix(_mix(first ^ key) + second) >> 8 >= threshold(dropout_p)
