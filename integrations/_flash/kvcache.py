"""`flash_attn_with_kvcache`: append the new tokens to a cache, paged or not, and attend to it."""

from typing import Any

import torch
from torch import Tensor

import weft_attn
from weft_attn.integrations._checks import DENSE, PACKED, check_axes, check_index, check_range
from weft_attn.integrations._flash.options import Options, bound_queries
from weft_attn.integrations._flash.packing import Packing, even_offsets
from weft_attn.integrations._flash.rotary import Rotary, embed
from weft_attn.integrations._flash.spans import dense_spans, packed_spans

_BATCH = ("batch",)
_CACHE = "batch or pages", "tokens", "heads", "dim"


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, rotary: Rotary | None,
    cache_seqlens: int | Tensor | None, cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None,
    table: Tensor | None, options: Options, cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    attention_chunk: int = 0,
) -> Any:  # fmt: skip
    """Returns what Weft's functions do, in q's layout."""
    check_axes("k_cache", k_cache, _CACHE)
    check_axes("v_cache", v_cache, _CACHE)
    rows, queries = _pack("q", q, "cu_seqlens_q", cu_seqlens_q)
    batch = queries.offsets.shape[0] - 1
    table = _page_table(k_cache, table, cache_batch_idx, batch)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths = _cached_lengths(cache_seqlens, q, batch, room)
    if cache_leftpad is not None:
        check_index("cache_leftpad", cache_leftpad, _BATCH, q, batch)

    if k is not None and v is not None and cache_seqlens is not None:
        (k, keys), (v, _) = (_pack(name, x, "cu_seqlens_k_new", cu_seqlens_k_new) for name, x in (("k", k), ("v", v)))
        _check_new_keys(k, keys, k_cache, batch)
        cached, lengths = _as_tensor(lengths, q, batch), lengths + keys.lengths()
        if isinstance(lengths, int):
            _check_length("cache_seqlens plus the new tokens", lengths, room)
        if rotary is not None:
            is_local = "causal" in options or "window" in options or bool(attention_chunk)
            rows, k = embed(rotary, rows, queries, k, keys, cached, is_local)
        weft_attn.write_cache(k, v, k_cache, v_cache, _slots(keys, cached, table, k_cache.shape[1], room))
    elif k is not None or v is not None:
        raise ValueError("k and v go together, and cache_seqlens must say where they are written")
    elif rotary is not None or cu_seqlens_k_new is not None:
        raise ValueError(f"{'cu_seqlens_k_new' if rotary is None else 'rotary_cos'} needs new tokens in k and v")

    if table is None and cache_leftpad is None and cu_seqlens_q is None and not isinstance(lengths, Tensor):
        k_cache, v_cache = k_cache[:, :lengths], v_cache[:, :lengths]  # a dense batch, which needs no planner
        if attention_chunk:
            options["key_spans"] = dense_spans(q, k_cache, attention_chunk)
        return weft_attn.attention(q if rotary is None else rows.view(q.shape), k_cache, v_cache, **options)

    lengths = _as_tensor(lengths, q, batch)
    if attention_chunk or cache_leftpad is not None:
        options["key_spans"] = packed_spans(queries, queries.lengths(), lengths, attention_chunk, cache_leftpad)
    bound_queries(options, queries.each)
    result = _attend_packed(rows, queries, k_cache, v_cache, lengths, table, options)
    if queries.each is None:
        return result
    if "return_lse" in options:
        return tuple(x.view(batch, queries.each, *x.shape[1:]) for x in result)
    return result.view(batch, queries.each, *result.shape[1:])


def _pack(name: str, x: Tensor, offsets_name: str, offsets: Tensor | None) -> tuple[Tensor, Packing]:
    if offsets is not None:
        check_axes(name, x, PACKED)
        check_index(offsets_name, offsets, ("batch + 1",), x)
        return x, Packing(offsets, x.shape[0])
    check_axes(name, x, DENSE)
    batch, each, _, _ = x.shape
    return x.flatten(0, 1), Packing(even_offsets(batch, each, x), batch * each, each)


def _page_table(k_cache: Tensor, table: Tensor | None, cache_batch_idx: Tensor | None, batch: int) -> Tensor | None:
    """A cache without pages is one page a request. Its table is None if request b has page b."""
    if table is not None:
        check_index("the page table", table, ("batch", "pages"), k_cache, batch if cache_batch_idx is None else None)
    if cache_batch_idx is not None:
        check_index("cache_batch_idx", cache_batch_idx, _BATCH, k_cache, batch)
        rows = (k_cache if table is None else table).shape[0]
        check_range("cache_batch_idx", cache_batch_idx, rows - 1, "the cache's last row")
        return cache_batch_idx.unsqueeze(1) if table is None else table.index_select(0, cache_batch_idx)
    if table is None and k_cache.shape[0] != batch:
        raise ValueError(f"k_cache has {k_cache.shape[0]} rows for a batch of {batch}, so cache_batch_idx is needed")
    return table


def _cached_lengths(cache_seqlens: int | Tensor | None, q: Tensor, batch: int, room: int) -> int | Tensor:
    if cache_seqlens is None:
        return room
    if isinstance(cache_seqlens, int):
        _check_length("cache_seqlens", cache_seqlens, room)
    else:  # the attention call checks what it holds
        check_index("cache_seqlens", cache_seqlens, _BATCH, q, batch)
    return cache_seqlens


def _check_length(name: str, length: int, room: int) -> None:
    if not 0 <= length <= room:
        raise ValueError(f"{name} must lie between 0 and {room}, the room in the cache; got {length}")


def _check_new_keys(k: Tensor, keys: Packing, k_cache: Tensor, batch: int) -> None:
    if keys.offsets.shape[0] != batch + 1:
        raise ValueError(f"k has a batch of {keys.offsets.shape[0] - 1}, but q has one of {batch}")
    if k_cache.itemsize == 1 and k.dtype != k_cache.dtype:  # it would be stored without its descale
        raise TypeError(f"k must have the dtype of an 8-bit k_cache, {k_cache.dtype}; got {k.dtype}")


def _as_tensor(lengths: int | Tensor, q: Tensor, batch: int) -> Tensor:
    return lengths if isinstance(lengths, Tensor) else q.new_full((batch,), lengths, dtype=torch.int32)


def _slots(keys: Packing, cached: Tensor, table: Tensor | None, page_size: int, room: int) -> Tensor:
    places, requests = keys.count_from(cached), keys.requests()
    check_range("the new tokens' places, from cache_seqlens on,", places, room - 1, "the last in the cache")
    if table is None:
        return keys.fill_unowned(places.add(requests, alpha=page_size), -1)
    return keys.fill_unowned((places % page_size).add(table[requests, places // page_size], alpha=page_size), -1)


def _attend_packed(
    q: Tensor, queries: Packing, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, table: Tensor | None,
    options: Options,
) -> Any:  # fmt: skip
    if table is None:
        batch, room, _, _ = k_cache.shape
        if queries.each == 1 and all(x.stride(0) == room * x.stride(1) for x in (k_cache, v_cache)):
            # As pages, each size of cache would compile a decode of its own, and be searched for shared prefixes.
            k, v, offsets = k_cache.flatten(0, 1), v_cache.flatten(0, 1), even_offsets(batch, room, q)
            return weft_attn.ragged_attention(q, k, v, queries.offsets, offsets, key_lengths=lengths, **options)
        table = even_offsets(batch, 1, q)[:-1, None]
    return weft_attn.paged_attention(q, k_cache, v_cache, queries.offsets, lengths, table, **options)
