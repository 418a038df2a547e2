"""The item iterator. One of a program's partitions claims each next item, and tells the others which it is."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import gl, jit
from weft_attn.kernels.hopper.head512.pipeline import KEYS, ClaimPipeline, pop_claim, push_claim
from weft_attn.kernels.hopper.tickets import claim
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.items import SHARED_ITEMS, Item, Lengths, Queue, dense_item, key_tiles, load_item


class ItemIterator(NamedTuple):
    """Items come from a planned queue, or else from the shape of a dense batch."""

    queue: Queue
    sharing: Sharing | None
    claims: ClaimPipeline | None  # under stream-K, each partition follows the items' successors
    count: gl.tensor
    queries: gl.tensor
    keys: gl.tensor
    splits: gl.tensor
    band: Band
    run: gl.tensor  # the keys of one copy, a power of two


@jit
def _take(
    STEP: gl.constexpr, arguments: gl.tuple, items: ItemIterator, item: Item, n: gl.tensor, SHARED: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    # No copy pads both ends, so keys inside a run start a tile.
    first = gl.where(item.begin ^ item.end < items.run, item.begin, item.begin // KEYS * KEYS)
    tiles = key_tiles(item.begin, item.end, KEYS)
    STEP(*arguments, item, first, tiles, n, SHARED, TILING)
    return n + tiles


@jit
def for_each_item(
    STEP: gl.constexpr, arguments: gl.tuple, items: ItemIterator, CONFIG: gl.constexpr, CLAIMS: gl.constexpr = False
) -> gl.tensor:
    """For each item, `STEP(*arguments, item, first key, its key tiles, n, SHARED, TILING)`; n counts those before.

    Returns the count of key tiles. Shared items go round-robin, and nothing waits for them but the merge.
    """
    TILING: gl.constexpr = CONFIG.tiling
    index, ordinal, n = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    if items.sharing is not None:
        SHARED_TILING: gl.constexpr = CONFIG.shared.tiling
        for shared in range(index, gl.load(items.queue.header + SHARED_ITEMS), gl.num_programs(0)):
            n = _take(STEP, arguments, items, load_item(items.sharing.items, shared), n, True, SHARED_TILING)
    busy = index < items.count
    while busy:
        if items.queue.items is None:
            item = dense_item(index, items.queries, items.keys, Lengths(), items.splits, items.band, TILING)
        else:
            item = load_item(items.queue.items, index)
        n = _take(STEP, arguments, items, item, n, False, TILING)
        if items.claims is None:
            index = item.successor
        elif CLAIMS:
            index = claim(items.queue.header, items.count, gl.num_programs(0), None)
            push_claim(items.claims, ordinal, index)
        else:
            index = pop_claim(items.claims, ordinal)
        ordinal, busy = ordinal + 1, index != 0 if items.claims is None else index < items.count
    return n
