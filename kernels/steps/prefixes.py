"""Shared prefixes, as a decode launch sees them.

The leading pages that requests have in common form a tree. A shared item is a tile of the rows below one of its nodes,
against one split of that node's keys. It leaves a partial result for each row, which the row's own item merges.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.steps.softmax import Softmax, add_partial, as_partial, empty_softmax
from weft_attn.kernels.steps.split_k import merge_partials, store_partials
from weft_attn.kernels.tiles.items import Item, Queue, Rows, item_rows, load_records


class Sharing(NamedTuple):
    items: Any  # int32 [capacity, ITEM_SIZE]; their `first_row` and `tokens` index `members`
    members: Any  # a Member for each query token that shares
    prefixes: Any  # a Prefix for each request
    progress: Any  # int64 [2], counted over all launches of a step
    outputs: Any  # float32 [slots, heads, padded width]
    lses: Any  # as in `Partials`, by [slots, heads]
    tall_header: Any  # these two are a `Queue` of the same work in taller tiles, for a launch before the decode.
    tall_items: Any  # It is empty unless that is the faster way


class Member(NamedTuple):
    request: tl.tensor
    first_row: tl.tensor
    token: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    first_slot: tl.tensor


class Prefix(NamedTuple):
    """Each token of a request has a slot for each split above it, and one in which its own keys' result may wait."""

    splits: tl.tensor  # 0 if it shares nothing
    first_slot: tl.tensor


CLAIMED, FINISHED = map(tl.constexpr, range(2))
MEMBER_SIZE, PREFIX_SIZE = tl.constexpr(len(Member._fields)), tl.constexpr(len(Prefix._fields))


@triton.jit
def tall_queue(sharing: Sharing) -> Queue:
    return Queue(sharing.tall_header, sharing.tall_items)


@triton.jit
def is_shared(item: Item) -> tl.tensor:
    """Unless requests are padded, only a shared item has no queries of its own."""
    return item.queries == 0


@triton.jit
def load_prefix(sharing: Sharing, item: Item, wanted: tl.tensor) -> Prefix:
    return Prefix(*load_records(sharing.prefixes, item.request, wanted, PREFIX_SIZE))


@triton.jit
def prefix_offsets(prefix: Prefix, rows: Rows, HEADS: tl.constexpr) -> tl.tensor:
    """Of the rows' first splits. The others follow, HEADS apart."""
    return (prefix.first_slot + rows.token * (prefix.splits + 1)) * HEADS + rows.head


@triton.jit
def own_offsets(prefix: Prefix, rows: Rows, TILING: tl.constexpr) -> tl.tensor:
    """Where a tile that is not split leaves the result of its own keys for a merge."""
    HEADS: tl.constexpr = TILING.kv_heads * TILING.group
    return prefix_offsets(prefix, rows, HEADS) + prefix.splits * HEADS


@triton.jit
def claim_item(sharing: Sharing, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index of a shared item, or one past `count`; and where FINISHED will stand when this launch's are done.

    Every program claims until it misses, so each launch counts equally far, and the counters need no reset.
    """
    ticket, claims = tl.atomic_add(sharing.progress + CLAIMED, 1, sem="relaxed"), count + tl.num_programs(0)
    return (ticket % claims).to(tl.int32), (ticket // claims + 1) * count


@triton.jit
def gather_members(sharing: Sharing, item: Item, row: tl.tensor, TILING: tl.constexpr) -> tuple[Item, Rows, tl.tensor]:
    """A shared item with a request for each row, its rows, and their offsets among the partial results."""
    tile = item_rows(item, row, TILING)
    request, first_row, token, queries, keys, first_slot = load_records(
        sharing.members, item.first_row + tile.token, tile.live, MEMBER_SIZE
    )
    gathered = Item(
        request, first_row, queries, queries, item.first_key, keys, item.token, item.head, item.begin, item.end,
        item.splits, item.first_slot, item.slot, item.successor,
    )  # fmt: skip
    offset = (first_slot + item.slot) * (TILING.kv_heads * TILING.group) + tile.head
    return gathered, Rows(request, first_row, token, tile.head, tile.live), offset


@triton.jit
def shared_epilogue(sharing: Sharing, offset: tl.tensor, rows: Rows, softmax: Softmax, TILING: tl.constexpr) -> None:
    store_partials(sharing, offset, rows.live, softmax, TILING.keeps_row_sums)
    tl.atomic_add(sharing.progress + FINISHED, 1, sem="release")


@triton.jit
def add_prefix(
    softmax: Softmax, sharing: Sharing, prefix: Prefix, goal: tl.tensor, rows: Rows, TILING: tl.constexpr
) -> tuple[Softmax, tl.tensor]:
    """Merge the shared items' results for these rows. Returns the goal too, which is 0 once it has been reached.

    The wait cannot deadlock: this program has missed a claim, so every shared item is with a program that is running.
    """
    HEADS: tl.constexpr = TILING.kv_heads * TILING.group
    if prefix.splits > 0:
        while goal > 0:
            goal = tl.where(tl.atomic_add(sharing.progress + FINISHED, 0, sem="acquire") < goal, goal, 0)
        shared, offset = empty_softmax(*softmax.acc.shape), prefix_offsets(prefix, rows, HEADS)
        shared = merge_partials(shared, sharing, offset, rows.live, prefix.splits, HEADS, TILING.keeps_row_sums)
        softmax = add_partial(softmax, as_partial(shared, TILING.keeps_row_sums))
    return softmax, goal
