"""Attention in plain PyTorch. It defines every option, and serves CPU tensors.

Each function computes in the given `dtype`, on any device, and returns the real output and its log-sum-exp.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any

import torch
from torch import Tensor

from weft_attn._arguments.options import Options, Scale
from weft_attn._base.shape import QUANTISED
from weft_attn._reference import dropout, nibbles
from weft_attn.kernels.tiles.formats import NAMED_FORMATS, CacheFormat

_SCORES = 2**26  # held at once, so that memory is linear in the length

# Gives each request's tokens of K, of V or of their scales. Unlike a slice each, one split has a linear backward pass.
_Split = Callable[[Tensor], Iterable[Tensor]]
_TABLE_AXES = {"mask": 4, "packed_mask": 4, "bias": 4, "alibi_slopes": 2}


def real_values(stored: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
    values = stored.to(torch.promote_types(dtype, torch.float32))
    return (values if scale is None else values * (scale[..., None] if isinstance(scale, Tensor) else scale)).to(dtype)


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def stored(real: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
    """Real values as a tensor of `dtype` holds them. 8-bit elements saturate, and NaN becomes 0."""
    if scale is not None:
        real = real.float() / torch.as_tensor(scale, device=real.device)[..., None].float()
    if dtype in QUANTISED:
        real = real.float().nan_to_num().clamp(-_largest(dtype), _largest(dtype))
    return (real if dtype.is_floating_point else real.round()).to(dtype)


def _by_request(table: Tensor | None, axes: int, requests: int) -> Sequence[Tensor | None]:
    """Each request's part of a tensor that broadcasts to so many axes, the first of which is the batch."""
    if table is None:
        return [None] * requests
    parts = table[(None,) * (axes - table.ndim)].unbind()
    return parts * requests if len(parts) == 1 else parts


def _by_rows(packed: Tensor, offsets: list[int]) -> Sequence[Tensor]:
    """The rows before the first request, those of each, and those after the last."""
    return packed.split([end - begin for begin, end in pairwise([0, *offsets, len(packed)])])


def _select(table: Tensor, tokens: slice, keys: int) -> Tensor:
    """Of a tensor that broadcasts to [heads, queries, keys]."""
    return table[:, tokens if table.shape[1] > 1 else slice(None), :keys]


def _visible(options: Options, tokens: slice, distance: Tensor) -> Tensor:
    """[heads or 1, tokens, keys], given how far each key lies right of the diagonal."""
    (left, right), keys = options.reach, distance.shape[1]
    key = torch.arange(keys, device=distance.device)
    visible = torch.ones_like(distance, dtype=torch.bool)[None]
    if left is not None:
        visible = visible & ((distance >= -left) | (key < options.leading_keys))
    if right is not None:
        visible = visible & (distance <= right)
    if options.key_spans is not None:
        start, end = (bounds[tokens, None] for bounds in options.key_spans)
        visible = visible & (key >= start) & (key < end)
    if options.mask is not None:
        visible = visible & _select(options.mask, tokens, keys)
    if options.packed_mask is not None:
        visible = visible & (_select(options.packed_mask, tokens, keys)[..., key // 32] >> key % 32 & 1 == 1)
    if options.bias is not None:
        visible = visible & ~_select(options.bias, tokens, keys).isneginf()
    return visible


def softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights over the last axis, and its log-sum-exp. `sinks` broadcasts to the other axes."""
    logits = scores.to(torch.promote_types(scores.dtype, torch.float32))
    sink = logits.new_tensor(-math.inf) if sinks is None else sinks.to(logits.dtype)
    logits = torch.cat([logits, sink[..., None].expand(*logits.shape[:-1], 1)], -1)
    empty = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return weights[..., :-1].to(scores.dtype), logits.logsumexp(-1)


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, options: Options, seed: Tensor | None, request: int, tokens: slice
) -> tuple[Tensor, Tensor]:
    (queries, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    token, head, key = (torch.arange(size, device=q.device) for size in (queries, heads, keys))
    token = token[tokens, None]
    distance = key - (token if options.causal == "top_left" else token + keys - queries)

    # What nothing sees may hold NaN, which neither a weight nor a gradient of 0 would cancel.
    visible = _visible(options, tokens, distance)
    unseen = ~visible.any(1).expand(heads, keys).unflatten(0, (kv_heads, -1)).any(1).T[..., None]
    q, k, v = q[tokens].masked_fill(~visible.any(2).T[..., None], 0), k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)

    products = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (kv_heads, -1)), k).flatten(0, 1)
    scores = products * options.scale_for(dim)
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.alibi_slopes is not None:
        slopes = options.alibi_slopes[:, None, None]
        reach = distance.abs().double().sqrt().to(scores.dtype) if options.alibi_sqrt else distance.abs()
        scores = scores - slopes.to(scores.dtype) * reach
    if options.bias is not None:
        scores = scores + _select(options.bias, tokens, keys).to(scores.dtype)
    sinks = None if options.sinks is None else options.sinks[:, None]
    weights, lse = softmax(scores.masked_fill(~visible, -math.inf), sinks)
    if seed is not None:
        kept = dropout.kept_pairs(seed, options.dropout_p, (request, head[:, None, None], token), key)
        weights = weights * kept / (1 - options.dropout_p)
    return torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, (kv_heads, -1)), v).flatten(1, 2), lse.T


def _real_keys(cache: Tensor, scale: Scale, split: _Split, dtype: torch.dtype) -> Iterator[Tensor]:
    scales = split(scale) if isinstance(scale, Tensor) and scale.ndim > 1 else repeat(scale)
    return map(real_values, split(cache), scales, repeat(dtype))


def _options_by_request(options: Options, offsets: list[int], rows: int) -> Iterator[Options]:
    requests = len(offsets) - 1
    own: dict[str, Any] = {name: _by_request(getattr(options, name), n, requests) for name, n in _TABLE_AXES.items()}
    if options.key_spans is not None:
        own["key_spans"] = zip(*(_by_rows(x.expand(rows), offsets)[1:-1] for x in options.key_spans), strict=True)
    return (options._replace(**dict(zip(own, values, strict=True))) for values in zip(*own.values(), strict=True))


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, offsets: list[int], split: _Split, options: Options, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    def unattended(rows: Tensor) -> tuple[Tensor, Tensor]:
        _, lse = softmax(rows.new_zeros((*rows.shape[:2], 0)), options.sinks)
        return rows.new_zeros((*rows.shape[:2], v.shape[-1])), lse

    seed = dropout.seed_tensor(options.dropout_seed, q.device) if options.dropout_p else None
    before, *queries, after = _by_rows(real_values(q, options.q_scale, dtype), offsets)
    caches = _real_keys(k, options.k_scale, split, dtype), _real_keys(v, options.v_scale, split, dtype)
    requests = zip(queries, *caches, _options_by_request(options, offsets, len(q)), strict=True)
    results = [unattended(before)]
    for request, (rows, keys, values, own) in enumerate(requests):
        length = len(rows) if options.query_lengths is None else int(options.query_lengths[request])
        count = len(keys) if options.key_lengths is None else int(options.key_lengths[request])
        operands, block = (rows[:length], keys[:count], values[:count]), max(1, _SCORES // max(1, q.shape[1] * count))
        for first in range(0, length, block):
            results.append(_attend_block(*operands, own, seed, request, slice(first, min(first + block, length))))
        if length < len(rows):
            results.append(unattended(rows[length:]))
    outs, lses = zip(*results, unattended(after), strict=True)
    return torch.cat(outs), torch.cat(lses)


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    batch, queries = q.shape[:2]
    offsets = [request * queries for request in range(batch + 1)]
    if options.key_spans is not None:
        starts, ends = (bounds.expand(batch, queries).flatten() for bounds in options.key_spans)
        options = options._replace(key_spans=(starts, ends))
    out, lse = _attend_packed(q.flatten(0, 1), k, v, offsets, Tensor.unbind, options, dtype)
    return out.unflatten(0, (batch, queries)), lse.unflatten(0, (batch, queries))


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, options: Options, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _attend_packed(q, k, v, offsets.tolist(), lambda x: _by_rows(x, key_offsets.tolist())[1:-1], options, dtype)


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, offsets: Tensor, key_lengths: Tensor, page_table: Tensor,
    options: Options, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if options.kv_dtype is not None:  # only the pages in use are decoded
        in_use = torch.arange(page_table.shape[1], device=q.device) * k_cache.shape[1] < key_lengths[:, None]
        used, page_table = (page_table[: len(in_use)] * in_use).clamp(0, len(k_cache) - 1).unique(return_inverse=True)
        used, exact = used[: len(k_cache)], torch.promote_types(dtype, torch.float32)  # a cache may have no page
        k_cache, v_cache = read_cache(k_cache[used], v_cache[used], options.kv_dtype, exact)
    pages, page_size = k_cache.shape[:2]

    def gather(cache: Tensor) -> Iterator[Tensor]:
        for row, length, queries in zip(page_table, key_lengths.tolist(), offsets.diff().tolist(), strict=False):
            key = torch.arange(length if queries else 0, device=q.device)
            yield cache[row[key // page_size].clamp(0, pages - 1), key % page_size]  # freed pages have any number

    return _attend_packed(q, k_cache, v_cache, offsets.tolist(), gather, options, dtype)


def read_cache(k_cache: Tensor, v_cache: Tensor, kv_dtype: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values that a cache of a named format holds."""
    k_format, v_format = NAMED_FORMATS[kv_dtype]
    return nibbles.read(k_cache, k_format, dtype), nibbles.read(v_cache, v_format, dtype)


def write_cache(rows: Tensor, cache: Tensor, slots: Tensor, scale: Scale, named: CacheFormat) -> None:
    """Write K, or V. Only a cache of bytes needs its `named` format."""
    rows, slots = rows[slots >= 0], slots[slots >= 0]
    index = slots // cache.shape[1], slots % cache.shape[1]
    if cache.dtype == torch.uint8:
        return nibbles.write(stored(rows, scale, torch.float32), cache, index, named)
    if isinstance(scale, Tensor) and scale.ndim > 1:
        amax = rows.float().nan_to_num(0, 0, 0).abs().amax(-1).clamp(min=1e-30)
        scale[index] = amax / amax.new_tensor(_largest(cache.dtype))
        scale = scale[index]
    cache[index] = stored(rows, scale, cache.dtype)


def combine(outputs: Tensor, lses: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    weights, lse = softmax(lses.to(torch.promote_types(dtype, torch.float32)).movedim(0, -1), sinks)
    outputs = outputs.to(dtype).masked_fill(lses.isneginf()[..., None], 0)
    return (weights.to(dtype).movedim(-1, 0)[..., None] * outputs).sum(0), lse


def pack_rows(padded: Tensor, offsets: Tensor, rows: int, filler: float) -> Tensor:
    """From [splits, batch, tokens, ...] to [splits, rows, ...]."""
    packed = padded.new_full((len(padded), rows, *padded.shape[3:]), filler)
    for request, (begin, end) in enumerate(pairwise(offsets.tolist())):
        packed[:, begin:end] = padded[:, request, : end - begin]
    return packed
