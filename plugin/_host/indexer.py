"""The indexer of DeepSeek Sparse Attention, which lists the keys that `sparse_attention` then attends to.

Its cache is uint8 `[pages, 64, 132]`, in vLLM's layout. Nothing here waits for the GPU, and the grids follow from the
arguments' shapes, so a CUDA graph can replay any lengths.
"""

import torch
from torch import Tensor

from weft_attn._arguments.tensors import check_exact, check_size, check_tensor
from weft_attn._base.chip import Chip
from weft_attn._base.shape import FLOATS, INDICES
from weft_attn._base.values import parse_int
from weft_attn.kernels.indexer import cache as _cache
from weft_attn.kernels.indexer import pools as _pools
from weft_attn.kernels.indexer import queries as _queries
from weft_attn.kernels.indexer.quantization import DIM
from weft_attn.kernels.indexer.scores import Tokens, score_keys
from weft_attn.kernels.indexer.top_k import MAX_K, room, select_top_k
from weft_attn.kernels.runtime.launch import in_dry_run
from weft_attn.telemetry import _recorder

PAGE_SIZE, HEAD_DIM = _cache.PAGE.value, DIM.value
KEY_BYTES = HEAD_DIM + _cache.SCALE_BYTES.value
_MAX_HEADS, _MAX_POOL = 128, 64
_INT32 = (torch.int32,)


def quantize_queries(q: Tensor, weights: Tensor, scale: float, *, rotated: bool = False) -> tuple[Tensor, Tensor]:
    """`[tokens, heads, 128]` queries in e4m3, and their weights in float32, times `scale` and each head's own scale.

    `rotated` first applies the Hadamard transform, which `write_pools` applies to keys.
    """
    check_tensor("q", q, FLOATS, None, ("tokens", "heads", "dim"))
    check_size("q", q, (*q.shape[:2], HEAD_DIM))
    check_exact("weights", weights, FLOATS, q.device, tuple(q.shape[:2]))
    Chip.of(q.device)
    codes, scaled = q.new_empty(q.shape, dtype=torch.float8_e4m3fn), q.new_empty(weights.shape, dtype=torch.float32)
    if q.numel():
        weights = weights if weights.stride(1) == 1 else weights.contiguous()
        _queries.quantize_queries(q.contiguous(), weights, codes, scaled, float(scale), rotated)
    return codes, scaled


def write_keys(k: Tensor, cache: Tensor, slots: Tensor, *, packed_scales: bool = False) -> None:
    """Quantise `[tokens, 128]` keys into their slots. Tokens with a negative slot are skipped."""
    check_tensor("k", k, FLOATS, cache.device, ("tokens", "dim"))
    check_size("k", k, (len(k), HEAD_DIM))
    check_exact("slots", slots, INDICES, cache.device, (len(k),))
    Chip.of(cache.device)
    if len(k):
        k, timer = k if k.stride(1) == 1 else k.contiguous(), _recorder.timer(cache.device, "write_cache")
        _cache.write_keys(k, _pages(cache), slots.contiguous(), timer, packed_scales)


def write_pools(
    k: Tensor,
    gates: Tensor,
    bias: Tensor,
    rings: Tensor,
    ring_slots: Tensor,
    lengths: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    packed_scales: bool = False,
) -> None:
    """Write one key for each pool of `len(bias)` tokens that ends here. Only a pool's last token has a slot.

    The key is the Hadamard transform of the pool's `k`, averaged under `softmax(gates + bias)` in each column. `rings`
    is `[rings, 2, size, 128]`, and keeps each request's latest `k` and `gates` for the next call. A request's tokens
    are consecutive, and each has the ring slot `ring * size + position % size`. One that is padding has no slot, and a
    length of 0 or a negative ring slot.
    """
    device = cache.device
    check_tensor("k", k, FLOATS, device, ("tokens", "dim"))
    check_size("k", k, (len(k), HEAD_DIM))
    check_exact("gates", gates, (k.dtype,), device, tuple(k.shape))
    check_tensor("bias", bias, (torch.float32,), device, ("pool", "dim"))
    check_size("bias", bias, (_check_pool(len(bias)), HEAD_DIM))
    check_tensor("rings", rings, (k.dtype,), device, ("rings", "2", "size", "dim"))
    check_size("rings", rings, (len(rings), 2, rings.shape[2], HEAD_DIM))
    if rings.stride()[2:] != (HEAD_DIM, 1) or rings.shape[2] % len(bias) or not rings.shape[2]:
        raise ValueError(f"a ring must be contiguous, and hold whole pools of {len(bias)}; got {list(rings.shape)}")
    check_exact("ring_slots", ring_slots, INDICES, device, (len(k),))
    check_exact("lengths", lengths, _INT32, device, (len(k),))
    check_exact("slots", slots, INDICES, device, (len(k),))
    Chip.of(device)
    if len(k):
        k, gates, bias, ring_slots, lengths, slots = map(
            Tensor.contiguous, (k, gates, bias, ring_slots, lengths, slots)
        )
        timer = _recorder.timer(device, "write_cache")
        _pools.write_pools(k, gates, bias, rings, ring_slots, lengths, _pages(cache), slots, timer, packed_scales)


def select_keys(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    page_table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    lists: Tensor,
    *,
    max_length: int,
    scratch_bytes: int,
    one_token_each: bool = False,
    packed_scales: bool = False,
    listed_scores: Tensor | None = None,
) -> None:
    """Fill each token's row of `lists` with the positions of its best keys, in no order, and then with -1.

    Token t sees the first `lengths[t]` keys, at most `max_length`, of row `requests[t]` of the page table. `q` is e4m3
    `[tokens, heads, 128]`, and its scales are in `weights`. Tokens are taken in chunks whose scores fit in
    `scratch_bytes`. `one_token_each` says that no two tokens share a request, which makes a decode faster.
    `listed_scores` gets the score of each entry of `lists`, and -inf for none.
    """
    device, chip = cache.device, Chip.of(cache.device)
    check_tensor("q", q, (torch.float8_e4m3fn,), device, ("tokens", "heads", "dim"))
    count, heads = len(q), parse_int("the number of the indexer's heads", q.shape[1], 1, _MAX_HEADS)
    check_size("q", q, (count, heads, HEAD_DIM))
    check_exact("weights", weights, FLOATS, device, (count, heads))
    check_exact("requests", requests, _INT32, device, (count,))
    _check_lists(lists, lengths, count, device)
    check_tensor("page_table", page_table, _INT32, device, ("requests", "pages"))
    if listed_scores is not None:
        check_exact("listed_scores", listed_scores, (torch.float32,), device, tuple(lists.shape))

    k, pages = lists.shape[1], min(-(-parse_int("max_length", max_length, 1) // PAGE_SIZE), page_table.shape[1])
    width, unscored = pages * PAGE_SIZE, k if listed_scores is None else 0
    token_bytes = 4 * width + 8 * room(k)
    if scratch_bytes < token_bytes:
        raise ValueError(f"one token with {width} keys takes {token_bytes} bytes of scratch; got {scratch_bytes}")
    chunk = scratch_bytes // token_bytes
    everything = Tokens(q.contiguous(), weights.float().contiguous(), requests.contiguous(), lengths.contiguous())
    keys, page_table = _pages(cache), page_table if page_table.stride(1) == 1 else page_table.contiguous()
    scratch = torch.empty(min(chunk, count), width, dtype=torch.float32, device=device)
    timer = _recorder.timer(device, "indexer")
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        tokens, scores = Tokens(*(each[rows] for each in everything)), scratch[: count - start]
        score_keys(
            tokens, keys, page_table, scores, timer, unscored=unscored, one_token_each=one_token_each,
            processors=chip.processors, native=chip.converts_fp8, packed=packed_scales,
        )  # fmt: skip
        select_top_k(scores, tokens.lengths, lists[rows], timer)
        if listed_scores is not None and not in_dry_run():  # which leaves the lists undefined
            torch.gather(scores, 1, lists[rows].long().clamp_(min=0), out=listed_scores[rows])
            listed_scores[rows].masked_fill_(lists[rows] < 0, -torch.inf)


def top_k(scores: Tensor, lengths: Tensor, lists: Tensor) -> None:
    """Fill each row of `lists` with the columns of the highest among a row's first `lengths` scores, and then -1."""
    check_tensor("scores", scores, (torch.float32,), None, ("tokens", "keys"))
    _check_lists(lists, lengths, len(scores), scores.device)
    Chip.of(scores.device)
    if len(scores):
        select_top_k(scores.contiguous(), lengths.contiguous(), lists)


def expand_pools(pools: Tensor, lengths: Tensor, lists: Tensor, pool: int) -> None:
    """Fill each row of `lists` with the positions in its listed pools, and in the open pool that ends its length.

    A pool of -1 leaves -1 in its places, which may lie amid a row.
    """
    check_tensor("pools", pools, _INT32, None, ("tokens", "k"))
    check_exact("lengths", lengths, _INT32, pools.device, (len(pools),))
    check_tensor("lists", lists, _INT32, pools.device, ("tokens", "width"))
    width = (pools.shape[1] + 1) * _check_pool(pool) - 1
    if len(lists) != len(pools) or lists.shape[1] < width or lists.stride(1) != 1:
        raise ValueError(f"lists must have {len(pools)} contiguous rows of {width} or more; got {list(lists.shape)}")
    Chip.of(pools.device)
    if len(pools):
        _pools.expand_pools(pools.contiguous(), lengths.contiguous(), lists, pool)


def _check_pool(pool: int) -> int:
    if parse_int("the size of the indexer's pools", pool, 2, _MAX_POOL) & pool - 1:
        raise ValueError(f"the size of the indexer's pools must be a power of two; got {pool}")
    return pool


def _check_lists(lists: Tensor, lengths: Tensor, tokens: int, device: torch.device) -> None:
    check_exact("lengths", lengths, _INT32, device, (tokens,))
    check_tensor("lists", lists, _INT32, device, ("tokens", "k"))
    check_size("lists", lists, (tokens, parse_int("the indexer's top-k", lists.shape[1], 1, MAX_K)))
    if lists.stride(1) != 1:
        raise ValueError(f"each row of lists must be contiguous; got strides {lists.stride()}")


def _pages(cache: Tensor) -> _cache.KeyCache:
    check_tensor("the indexer's cache", cache, (torch.uint8,), None, ("pages", "page_size", "bytes"))
    check_size("the indexer's cache", cache, (len(cache), PAGE_SIZE, KEY_BYTES))
    if cache.stride()[1:] != (KEY_BYTES, 1) or cache.stride(0) % 4 or cache.storage_offset() % 4:
        raise ValueError("the indexer's cache holds float32 scales, so its pages must be contiguous and 4-byte aligned")
    return _cache.KeyCache(cache, cache.stride(0))
