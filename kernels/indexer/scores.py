"""The indexer's scores: for a token and a key, the sum over the heads of `weight * relu(q . k)`.

A program holds the heads of a few tokens, and streams pages of keys past them. Keys lie along the product's rows and
heads along its columns, so that most of the sum over the heads stays within a thread. Prefill reads the pages in place,
as decode does. Each token has its own request and length, so the tokens may be any selection of a step's.

This launch starts the indexer's timer, and the top-k that follows it stops it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.indexer.cache import PAGE, SCALE_BYTES, KeyCache, codes_at, load_scales
from weft_attn.kernels.indexer.quantization import DIM
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer
from weft_attn.kernels.tiles.formats import E4M3, decode

_COLUMNS = 128  # of a product, where tokens share their keys
_FEWEST_COLUMNS = 16
_FEWEST_PAGES = tl.constexpr(4)  # of a split, for which it loads q
_PROGRAMS_PER_PROCESSOR = 16  # far more than run at once, since the splits of short requests end at once
_STAGES = tl.constexpr(5)  # the pages take every other one. Given to the loop, they load the scales ahead too
_COUNTED = tl.constexpr(1024)  # tokens at a time
_NO_REQUEST = tl.constexpr(2**31 - 1)


class Tokens(NamedTuple):
    q: torch.Tensor  # e4m3 [tokens, heads, DIM]
    weights: torch.Tensor  # float32 [tokens, heads]
    requests: torch.Tensor  # int32 [tokens]: a row of the page table
    lengths: torch.Tensor  # int32 [tokens]: the token sees so many of its request's first keys


@triton.jit
def _operand(codes: tl.tensor, live: tl.tensor | None, NATIVE: tl.constexpr) -> tl.tensor:
    """Tensor cores that lack FP8 multiply in float16, which holds each code exactly."""
    if NATIVE:
        codes = codes.to(tl.pointer_type(tl.float8e4nv))
    tile = tl.load(codes) if live is None else tl.load(codes, live, 0.0)
    return tile if NATIVE else decode(tile, E4M3)


@triton.jit
def _cost(
    requests: tl.tensor, lengths: tl.tensor, tokens: tl.tensor, width: tl.tensor, unscored: tl.tensor,
    HEADS: tl.constexpr,
) -> Cost:  # fmt: skip
    """Each token's q and weights move once, and so do the keys of the last of a request's consecutive tokens."""
    keys, pairs = tl.zeros([_COUNTED], tl.float32), tl.zeros([_COUNTED], tl.float32)
    for first in range(0, tokens, _COUNTED):
        token = tl.arange(0, _COUNTED) + first
        length = tl.minimum(tl.load(lengths + token, token < tokens, 0), width)
        scored = tl.where(length > unscored, length, 0).to(tl.float32)
        has_next = token + 1 < tokens
        shares_keys = tl.load(requests + token, has_next, 0) == tl.load(requests + token + 1, has_next, -1)
        keys += tl.where(shares_keys & (tl.load(lengths + token + 1, has_next, 0) >= length), 0.0, scored)
        pairs += scored
    moved = tokens.to(tl.float32) * (HEADS * (DIM + 4)) + tl.sum(keys, 0) * (DIM + SCALE_BYTES)
    return Cost(moved, tl.sum(pairs, 0) * (2 * HEADS * DIM))


@Launcher
@triton.jit(
    do_not_specialize=["weights", "requests", "lengths", "page_table", "table_stride", "tokens", "unscored", "splits"]
)
def _index_scores(
    q: tl.tensor, weights: tl.tensor, requests: tl.tensor, lengths: tl.tensor, cache: KeyCache, page_table: tl.tensor,
    table_stride: tl.tensor, scores: tl.tensor, width: tl.tensor, tokens: tl.tensor, unscored: tl.tensor,
    splits: tl.tensor, timer: Timer | None, HEADS: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
    NATIVE: tl.constexpr, PACKED: tl.constexpr,
) -> None:  # fmt: skip
    if timer is not None and tl.program_id(0) == 0:
        start_timer(timer, clock(), True, _cost(requests, lengths, tokens, width, unscored, HEADS))
    first_token, split = (tl.program_id(0) // splits).to(tl.int64) * TOKENS, tl.program_id(0) % splits
    token, slot, dim = first_token + tl.arange(0, TOKENS), tl.arange(0, PAGE), tl.arange(0, DIM)
    owner = tl.load(requests + token, token < tokens, 0)
    pending = tl.minimum(tl.load(lengths + token, token < tokens, 0), width)
    pending = tl.where(pending > unscored, pending, 0)

    column = tl.arange(0, TOKENS * PADDED)
    head = (first_token + column // PADDED) * HEADS + column % PADDED
    live = (column % PADDED < HEADS) & (first_token + column // PADDED < tokens)
    while tl.max(pending, 0) > 0:  # once for each request that has a token here
        request = tl.min(tl.where(pending > 0, owner, _NO_REQUEST), 0)
        ends = tl.where(owner == request, pending, 0)
        pending -= ends
        pages = tl.cdiv(tl.max(ends, 0), PAGE)
        share = tl.maximum(tl.cdiv(pages, splits), _FEWEST_PAGES)
        if split * share < pages:
            queries = _operand(q + head[None, :] * DIM + dim[:, None], live[None, :], NATIVE)
            weight = tl.load(weights + head, live, 0.0)
            table = page_table + request.to(tl.int64) * table_stride
            for index in tl.range(split * share, tl.minimum(split * share + share, pages), num_stages=_STAGES):
                page = tl.load(table + index)
                keys = _operand(codes_at(cache, page, slot)[:, None] + dim[None, :], None, NATIVE)
                weighted = tl.maximum(tl.dot(keys, queries), 0.0) * weight[None, :]
                score = tl.sum(weighted.reshape(PAGE, TOKENS, PADDED), 2) * load_scales(cache, page, PACKED)[:, None]
                position = (slot + index * PAGE)[:, None]
                tl.store(scores + token[None, :] * width + position, score, position < ends[None, :])


def score_keys(
    tokens: Tokens, cache: KeyCache, page_table: torch.Tensor, scores: torch.Tensor, timer: Timer | None, *,
    unscored: int, one_token_each: bool, processors: int, native: bool, packed: bool,
) -> None:  # fmt: skip
    """Fills each row of `scores` up to its token's length, unless that is at most `unscored`."""
    (count, heads, _), width = tokens.q.shape, scores.shape[1]
    padded = max(triton.next_power_of_2(heads), _FEWEST_COLUMNS)
    together = 1 if one_token_each else max(_COLUMNS // padded, 1)
    tiles, most_splits = triton.cdiv(count, together), triton.cdiv(width, _FEWEST_PAGES.value * PAGE.value)
    splits = min(triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, tiles), most_splits)
    _index_scores(
        tiles * splits, *tokens, cache, page_table, page_table.stride(0), scores, width, count, unscored, splits,
        timer, heads, padded, together, native, packed, num_warps=4,
    )  # fmt: skip
