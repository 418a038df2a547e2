"""The caches that go by name, in plain PyTorch. This defines what their codes and scales mean."""

import torch
from torch import Tensor

from weft_attn.kernels.tiles import formats
from weft_attn.kernels.tiles.formats import AFFINE, INT4, INT4_SIGNS, LLOYD_MAX, NVFP4_BLOCK, CacheFormat
from weft_attn.kernels.tiles.nibbles import E2M1_LEVELS, LLOYD_MAX_LEVELS, column_axes

_FP8 = torch.float8_e4m3fn


def _rotation(stored: CacheFormat, dim: int, like: Tensor) -> Tensor:
    """The orthonormal matrix by which rows are multiplied."""
    block, matrix = formats.rotation_block(stored.encoding.value, dim), torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < block:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) * 0.5**0.5, matrix)
    if stored.encoding == INT4:
        matrix *= matrix.new_tensor([1 - 2 * (INT4_SIGNS >> row & 1) for row in range(block)])[:, None]
    return torch.block_diag(*[matrix] * (dim // block)).to(like)


def _parts(cache: Tensor, stored: CacheFormat) -> tuple[Tensor, Tensor]:
    """Views of the bytes of codes and of scales, both [pages, page_size, heads, bytes]."""
    page_size, dim = cache.shape[1], stored.dim(cache.shape[3])
    codes, scales = cache.transpose(1, 2).flatten(2).tensor_split([page_size * dim * stored.bits // 8], 2)
    return codes.unflatten(2, (page_size, -1)).transpose(1, 2), scales.unflatten(2, (page_size, -1)).transpose(1, 2)


def _columns(stored: CacheFormat, dim: int, device: torch.device) -> Tensor:
    """The column of each nibble of a row."""
    return (
        torch.arange(dim, device=device)
        .view(column_axes(stored.encoding.value, 1, dim))
        .permute(0, 1, 3, 5, 2, 4)
        .flatten()
    )


def _level_of(codes: Tensor, levels: tuple[float, ...]) -> Tensor:
    return torch.tensor([*levels, *(-level for level in levels)], dtype=torch.float16, device=codes.device)[codes]


def _nearest(x: Tensor, levels: tuple[float, ...]) -> Tensor:
    midpoints = x.new_tensor(levels).unfold(0, 2, 1).mean(1)
    down, up = (torch.bucketize(x.abs().contiguous(), midpoints, right=right) for right in (False, True))
    return torch.where(down % 2 == 0, down, up) + 8 * (x < 0)


def _round_half_up(x: Tensor) -> Tensor:
    return (x + 0.5).clamp(0, 15).int()


def read(cache: Tensor, stored: CacheFormat, dtype: torch.dtype) -> Tensor:
    """The real values, but for a scale that the caller gives."""
    exact = torch.promote_types(dtype, torch.float32)
    if stored.bits == 8:
        return cache.view(_FP8).to(dtype)
    pairs, scales = (part.clone(memory_format=torch.contiguous_format) for part in _parts(cache, stored))
    dim = 2 * pairs.shape[-1]
    codes = (
        torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[..., _columns(stored, dim, cache.device).argsort()].int()
    )
    if stored.encoding == INT4:
        bits, gain = scales.view(torch.int32), formats.rotation_block(INT4.value, dim) ** 0.5
        rows = (codes - (bits & 15)) * (bits & -16).view(torch.float32).to(exact) / gain
    elif stored.encoding == AFFINE:
        step, lowest = scales.view(torch.float16).to(exact).split(1, -1)
        rows = codes * step + lowest
    elif stored.encoding == LLOYD_MAX:
        rows = _level_of(codes, LLOYD_MAX_LEVELS.value) * scales.view(torch.float16).to(exact)
    else:
        rows = _level_of(codes, E2M1_LEVELS.value) * scales.view(_FP8).to(exact).repeat_interleave(
            NVFP4_BLOCK.value, -1
        )
    return (rows @ _rotation(stored, dim, rows).T if stored.rotates else rows).to(dtype)


def _quantise(rows: Tensor, stored: CacheFormat) -> tuple[Tensor, Tensor]:
    dim, lowest, highest = rows.shape[-1], rows.amin(-1, keepdim=True), rows.amax(-1, keepdim=True)
    if stored.encoding == INT4:
        gain = formats.rotation_block(INT4.value, dim) ** 0.5
        lowest, highest = gain * lowest.clamp(max=0), gain * highest.clamp(min=0)
        scale = ((highest - lowest) / 15).clamp(min=1e-6)
        zero = _round_half_up(-lowest / scale)
        return _round_half_up(gain * rows / scale + zero), scale.view(torch.int32) & -16 | zero
    if stored.encoding == AFFINE:
        step = ((highest - lowest) / 15).clamp(min=1e-8)
        return _round_half_up((rows - lowest) / step), torch.cat([step, lowest], -1).half()
    if stored.encoding == LLOYD_MAX:
        length, levels = rows.norm(dim=-1, keepdim=True), LLOYD_MAX_LEVELS.value
        codes = _nearest(rows / (length + 1e-8) * dim**0.5, levels)
        step = length / _level_of(codes, levels).float().norm(dim=-1, keepdim=True)
        return codes, step.clamp(max=stored.largest / levels[-1]).half()
    blocks = rows.unflatten(-1, (-1, NVFP4_BLOCK.value))
    scales = (blocks.abs().amax(-1) * (1 / E2M1_LEVELS.value[-1])).clamp(max=torch.finfo(_FP8).max).to(_FP8)
    return _nearest((blocks / scales.float()[..., None]).nan_to_num(0, 0, 0), E2M1_LEVELS.value).flatten(-2), scales


def write(rows: Tensor, cache: Tensor, index: tuple[Tensor, Tensor], stored: CacheFormat) -> None:
    """Store float32 rows at (page, token). They saturate, and NaN becomes 0."""
    assert stored.largest is not None
    rows = rows.nan_to_num().clamp(-stored.largest, stored.largest)
    if stored.bits == 8:
        cache[index] = rows.to(_FP8).view(torch.uint8)
        return
    if stored.rotates:
        rows = (rows @ _rotation(stored, rows.shape[-1], rows)).clamp(-stored.largest, stored.largest)
    codes, scales = _quantise(rows, stored)
    low, high = codes[..., _columns(stored, rows.shape[-1], rows.device)].byte().unflatten(-1, (-1, 2)).unbind(-1)
    for part, values in zip(_parts(cache, stored), (low | high << 4, scales), strict=True):
        part[index] = values.contiguous().view(torch.uint8)
