"""`flash_attn_with_kvcache`: append the new tokens to a cache, paged or not, and attend to it."""

from typing import Any

import torch
from torch import Tensor

import weft_attn
from weft_attn._host.checks import DENSE, PACKED
from weft_attn._host.offsets import even_offsets
from weft_attn.integrations._checks import check_axes, check_index, check_range
from weft_attn.integrations._flash import calls
from weft_attn.integrations._flash.options import Options, bound_queries
from weft_attn.integrations._flash.packing import Packing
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
    only_reads = k is v is cu_seqlens_k_new is cache_batch_idx is cache_leftpad is None and rotary is None
    if only_reads and table is not None and isinstance(cache_seqlens, Tensor) and not attention_chunk:
        return _read(q, cu_seqlens_q, k_cache, v_cache, cache_seqlens, table, options)  # Weft checks all of these

    check_axes("k_cache", k_cache, _CACHE)
    check_axes("v_cache", v_cache, _CACHE)
    _check_alike("k_cache", k_cache, "v_cache", v_cache)
    queries = _packing("q", q, "cu_seqlens_q", cu_seqlens_q)
    batch = queries.offsets.shape[0] - 1
    if table is cache_batch_idx is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    table = _page_table(k_cache, table, cache_batch_idx, batch)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths = _cached_lengths(cache_seqlens, q, batch, room)
    if cache_leftpad is not None:
        check_index("cache_leftpad", cache_leftpad, _BATCH, q, batch)

    if k is not None and v is not None and cache_seqlens is not None:
        keys = _new_keys(k, v, cu_seqlens_k_new, k_cache, batch)
        cached, lengths, k = _as_tensor(lengths, q, batch), lengths + keys.lengths(), k.flatten(0, -3)
        if isinstance(lengths, int):
            _check_length("cache_seqlens plus the new tokens", lengths, room)
        if rotary is not None:
            is_masked = "causal" in options or "window" in options or bool(attention_chunk)
            rows, k = embed(rotary, q.flatten(0, -3), queries, k, keys, cached, queries_advance=is_masked)
            q = rows.view(q.shape)
        slots = _slots(keys, cached, table, k_cache.shape[1], room)
        weft_attn.write_cache(k, v.flatten(0, -3), k_cache, v_cache, slots)
    elif k is not None or v is not None:
        raise ValueError("k and v go together, and cache_seqlens must say where they are written")
    elif rotary is not None or cu_seqlens_k_new is not None:
        raise ValueError(f"{'cu_seqlens_k_new' if rotary is None else 'rotary_cos'} needs new tokens in k and v")

    if table is cache_leftpad is cu_seqlens_q is None and not isinstance(lengths, Tensor):
        k_cache, v_cache = k_cache[:, :lengths], v_cache[:, :lengths]  # a dense batch, which needs no planner
        if attention_chunk:
            options["key_spans"] = dense_spans(q, k_cache, attention_chunk)
        return weft_attn.attention(q, k_cache, v_cache, **options)
    lengths = _as_tensor(lengths, q, batch)
    if attention_chunk or cache_leftpad is not None:
        options["key_spans"] = packed_spans(queries, queries.lengths(), lengths, attention_chunk, cache_leftpad)
    return _read(q, cu_seqlens_q, k_cache, v_cache, lengths, table, options)


def _read(
    q: Tensor, offsets: Tensor | None, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, table: Tensor | None,
    options: Options,
) -> Any:  # fmt: skip
    if offsets is not None:
        return calls.paged(q, k_cache, v_cache, offsets, lengths, _own_pages(lengths, table), options)
    check_axes("q", q, DENSE)
    bound_queries(options, each := q.shape[1])
    if table is None and each == 1 and _lies_end_to_end(k_cache) and _lies_end_to_end(v_cache):
        return _decode_without_pages(q, k_cache, v_cache, lengths, options)
    return calls.paged_by_request(q, k_cache, v_cache, lengths, _own_pages(lengths, table), options)


def _decode_without_pages(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, options: Options) -> Any:
    """As pages, each size of cache would compile a decode of its own, and be searched for shared prefixes."""
    options["key_lengths"], batch = lengths, q.shape[0]
    offsets = even_offsets(batch, 1, q), even_offsets(batch, k_cache.shape[1], q)
    result = calls.ragged(q.flatten(0, 1), k_cache.flatten(0, 1), v_cache.flatten(0, 1), *offsets, options)
    return (result[0].unsqueeze(1), result[1].unsqueeze(1)) if "return_lse" in options else result.unsqueeze(1)


def _lies_end_to_end(cache: Tensor) -> bool:
    return cache.stride(0) == cache.shape[1] * cache.stride(1)


def _own_pages(lengths: Tensor, table: Tensor | None) -> Tensor:
    return even_offsets(lengths.shape[0], 1, lengths)[:-1, None] if table is None else table


def _packing(name: str, x: Tensor, offsets_name: str, offsets: Tensor | None) -> Packing:
    check_axes(name, x, DENSE if offsets is None else PACKED)
    if offsets is None:
        batch, each, _, _ = x.shape
        return Packing(even_offsets(batch, each, x), batch * each, each)
    check_index(offsets_name, offsets, ("batch + 1",), x)
    return Packing(offsets, x.shape[0])


def _page_table(k_cache: Tensor, table: Tensor | None, cache_batch_idx: Tensor | None, batch: int) -> Tensor | None:
    """A cache without pages is one page a request. Its table is None if request b has page b."""
    if table is not None:
        check_index("the page table", table, ("batch", "pages"), k_cache, batch if cache_batch_idx is None else None)
    if cache_batch_idx is not None:
        check_index("cache_batch_idx", cache_batch_idx, _BATCH, k_cache, batch)
        rows = (k_cache if table is None else table).shape[0]
        check_range("cache_batch_idx", cache_batch_idx, rows - 1, "the cache's last row")
        return cache_batch_idx.unsqueeze(1) if table is None else table.index_select(0, cache_batch_idx)
    if table is None and k_cache.shape[0] < batch:
        raise ValueError(f"k_cache has {k_cache.shape[0]} rows for a batch of {batch}, so cache_batch_idx is needed")
    if table is None and _autocast_would_copy(k_cache):
        return even_offsets(batch, 1, k_cache)[:-1, None]
    return table


def _autocast_would_copy(cache: Tensor) -> bool:
    """It casts the keys of a dense or ragged call, and never pages."""
    device = "cuda" if cache.is_cuda else "cpu"
    return torch.is_autocast_enabled(device) and cache.itemsize > 1 and cache.dtype != torch.get_autocast_dtype(device)


def _cached_lengths(cache_seqlens: int | Tensor | None, q: Tensor, batch: int, room: int) -> int | Tensor:
    if cache_seqlens is None:
        return room
    if isinstance(cache_seqlens, int):
        _check_length("cache_seqlens", cache_seqlens, room)
    else:
        check_index("cache_seqlens", cache_seqlens, _BATCH, q, batch)
    return cache_seqlens


def _check_length(name: str, length: int, room: int) -> None:
    if not 0 <= length <= room:
        raise ValueError(f"{name} must lie between 0 and {room}, the room in the cache; got {length}")


def _check_alike(k_name: str, k: Tensor, v_name: str, v: Tensor) -> None:
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"{k_name} {list(k.shape)} and {v_name} {list(v.shape)} may differ in the last axis alone")


def _as_tensor(lengths: int | Tensor, q: Tensor, batch: int) -> Tensor:
    return lengths if isinstance(lengths, Tensor) else q.new_full((batch,), lengths, dtype=torch.int32)


def _new_keys(k: Tensor, v: Tensor, offsets: Tensor | None, k_cache: Tensor, batch: int) -> Packing:
    keys = _packing("k", k, "cu_seqlens_k_new", offsets)
    check_axes("v", v, DENSE if offsets is None else PACKED)
    _check_alike("k", k, "v", v)
    if keys.offsets.shape[0] != batch + 1:
        raise ValueError(f"k has a batch of {keys.offsets.shape[0] - 1}, but q has one of {batch}")
    if k_cache.itemsize == 1 and k.dtype != k_cache.dtype:  # it would be stored without its descale
        raise TypeError(f"k must have the dtype of an 8-bit k_cache, {k_cache.dtype}; got {k.dtype}")
    return keys


def _slots(keys: Packing, cached: Tensor, table: Tensor | None, page_size: int, room: int) -> Tensor:
    places, requests = keys.count_from(cached), keys.requests()
    check_range("the new tokens' places, from cache_seqlens on,", places, room - 1, "the last in the cache")
    if table is None:
        return keys.fill_unowned(places.add(requests, alpha=page_size), -1)
    return keys.fill_unowned((places % page_size).add(table[requests, places // page_size], alpha=page_size), -1)
