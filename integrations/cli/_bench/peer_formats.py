"""The values that the peers' 4-bit caches stand for, in float32. Rows of bytes come in, and rows of a head go out."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import normalize

_INT4_SEED = 0x9E3779B9  # of the signs before its rotation
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def hadamard(size: int, device: torch.device | str) -> Tensor:
    """Orthonormal, and its own inverse. `size` is a power of two."""
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device)
    return functools.reduce(torch.kron, [step] * (size.bit_length() - 1)) * size**-0.5


def int4(rows: Tensor) -> Tensor:
    """Codes, then a float32 scale whose lowest four bits are the zero point. The rotation is not normalised."""
    codes, word = _codes(rows[..., :-4]), _numbers(rows[..., -4:], torch.int32)
    size = codes.shape[-1]
    signs = 2 * torch.bernoulli(torch.full((size,), 0.5), generator=torch.Generator().manual_seed(_INT4_SEED)) - 1
    rotated = (codes - (word & 15)) * (word & ~15).view(torch.float32)
    return rotated @ (hadamard(size, rows.device) * signs.to(rows.device) * size**-0.5)


def turboquant_keys(rows: Tensor, levels: Tensor) -> Tensor:
    """Codes that pick the levels of a rotated direction, then a float16 norm."""
    direction = normalize(levels[_codes(rows[..., :-2])], dim=-1)
    return direction @ hadamard(direction.shape[-1], rows.device) * _numbers(rows[..., -2:], torch.float16)


def turboquant_values(rows: Tensor) -> Tensor:
    """Codes, then a step and a minimum in float16."""
    step, minimum = _numbers(rows[..., -4:], torch.float16).float().split(1, -1)
    return _codes(rows[..., :-4]) * step + minimum


def nvfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Each scale serves 16 codes."""
    levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)], device=codes.device)
    return (levels[_codes(codes)].unflatten(-1, (-1, 16)) * scales.float()[..., None]).flatten(-2)


def _codes(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()


def _numbers(field: Tensor, dtype: torch.dtype) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format).view(dtype)
