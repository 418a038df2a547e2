"""Sparse attention's lists of keys, and its work items, which follow from the batch's size and need no planner.

An item is one token's heads against a range of entries of its list.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.tiles.items import Item, first_head


class Lists(NamedTuple):
    """For each token, the rows of the cache that it attends to."""

    indices: tl.tensor  # [tokens, width]
    counts: tl.tensor | None  # [tokens]: only so many first entries count
    stride: tl.tensor
    width: tl.tensor
    cache_rows: tl.tensor  # an entry that names none of these is no key


class Shares(NamedTuple):
    """How workers divide the tokens. A worker has one program for each block of heads, so those read together.

    Each takes a whole token in each of `rounds`. The other tokens go by stream-K: their lists are cut into `parts`,
    and each worker takes the next `share` of those.
    """

    tokens: int
    workers: int
    rounds: int
    parts: int
    share: int


@triton.jit
def item_count(shares: Shares, program: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    first = program // TILING.head_blocks * shares.share
    stop = tl.minimum(first + shares.share, (shares.tokens - shares.rounds * shares.workers) * shares.parts)
    return shares.rounds + tl.where(first < stop, (stop - 1) // shares.parts - first // shares.parts + 1, 0)


@triton.jit
def list_length(lists: Lists, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    if lists.counts is None:
        return tl.where(live, lists.width + token * 0, 0)
    else:
        return tl.minimum(tl.maximum(tl.load(lists.counts + token, live, 0), 0), lists.width).to(tl.int32)


@triton.jit
def list_item(lists: Lists | None, shares: Shares, program: tl.tensor, index: tl.tensor, TILING: tl.constexpr) -> Item:
    """A program's `index`-th item. Without `lists` it has no keys."""
    worker, block, zero = program // TILING.head_blocks, program % TILING.head_blocks, program * 0
    token, first, stop = index * shares.workers + worker, zero, zero + shares.parts
    first_worker, splits = worker, zero + 1
    if index >= shares.rounds:
        begin = worker * shares.share
        ordinal = begin // shares.parts + index - shares.rounds
        token, origin = shares.rounds * shares.workers + ordinal, ordinal * shares.parts
        first, stop = tl.maximum(begin - origin, 0), tl.minimum(begin + shares.share - origin, shares.parts)
        first_worker = origin // shares.share
        splits = (origin + shares.parts - 1) // shares.share - first_worker + 1
    # A worker ends at most one split list and begins one, so two slots each keep a list's slots consecutive.
    first_slot = 2 * (block * shares.workers + first_worker)
    keys = zero if lists is None else list_length(lists, token, True)
    tiles = (keys + TILING.keys - 1) // TILING.keys
    begin, end = first * tiles // shares.parts * TILING.keys, stop * tiles // shares.parts * TILING.keys
    return Item(
        zero, token, zero + 1, zero + 1, zero, keys, zero, first_head(block, TILING), begin, tl.minimum(end, keys),
        splits, first_slot, first_slot + worker - first_worker, zero,
    )  # fmt: skip


@triton.jit
def load_entries(lists: Lists, item: Item, position: tl.tensor) -> tl.tensor:
    """Of the item's list, and -1 past its range."""
    return tl.load(lists.indices + item.first_row.to(tl.int64) * lists.stride + position, position < item.end, -1)


@triton.jit
def is_key(lists: Lists, entry: tl.tensor) -> tl.tensor:
    return (entry >= 0) & (entry < lists.cache_rows)
