"""Sparse attention in plain PyTorch, and the meaning of an `fp8_ds_mla` row."""

import math

import torch
from torch import Tensor

from weft_attn._arguments.options import Options, Scale
from weft_attn._reference.attention import real_values, softmax
from weft_attn.kernels.tiles.formats import DS_MLA_BLOCK, DS_MLA_LATENT, DS_MLA_ROTARY_AT, is_ds_mla

_GATHERED = 2**26  # elements held at once


def _decode_ds_mla(rows: Tensor) -> Tensor:
    codes, scales, rotary = rows.tensor_split([DS_MLA_LATENT.value, DS_MLA_ROTARY_AT.value], -1)
    scales = scales.contiguous().view(torch.float32).repeat_interleave(DS_MLA_BLOCK.value, -1)
    return torch.cat([codes.double() * scales, rotary.contiguous().view(torch.bfloat16)], -1)


def _gather(cache: Tensor, entries: Tensor, listed: Tensor) -> Tensor:
    """What is not listed may hold NaN, so it is not read."""
    rows = cache.new_zeros(*entries.shape, *cache.shape[1:])
    rows[listed] = cache[entries[listed]]
    return rows


def _real_rows(cache: Tensor, scale: Scale, entries: Tensor, listed: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(scale, Tensor) and scale.ndim > 1:
        scale = _gather(scale, entries, listed)
    return real_values(_gather(cache, entries, listed), scale, dtype)


def sparse_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor, counts: Tensor | None, q_rotary: Tensor | None,
    options: Options, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q = (q if q_rotary is None else torch.cat([q, q_rotary], -1)).to(dtype)
    (rows, kv_heads, key_dim), width, dim = k_cache.shape, indices.shape[1], q.shape[-1]
    listed = (indices >= 0) & (indices < rows)
    if counts is not None:
        listed &= torch.arange(width, device=q.device) < counts[:, None]
    block, results = max(1, _GATHERED // max(1, width * max(kv_heads * key_dim, q.shape[1]))), []
    for queries, entries, live in zip(q.split(block), indices.split(block), listed.split(block), strict=True):
        if is_ds_mla(key_dim):
            k = _decode_ds_mla(_gather(k_cache, entries, live))[..., :dim].to(dtype)
            v = k[..., : v_cache.shape[-1]]
        else:
            k = _real_rows(k_cache, options.k_scale, entries, live, dtype)
            v = _real_rows(v_cache, options.v_scale, entries, live, dtype)
        products = torch.einsum("thgd,tkhd->thgk", queries.unflatten(1, (kv_heads, -1)), k).flatten(1, 2)
        weights, lse = softmax(
            (products * options.scale_for(dim)).masked_fill(~live[:, None], -math.inf), options.sinks
        )
        results.append((torch.einsum("thgk,tkhd->thgd", weights.unflatten(1, (kv_heads, -1)), v).flatten(1, 2), lse))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses)
