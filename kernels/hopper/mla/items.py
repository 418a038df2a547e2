"""The item iterator. Each of a program's partitions runs its own copy, and so meets the same items."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import gl, jit
from weft_attn.kernels.hopper.mla.pipeline import KEYS, Pipeline
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, SHARED_ITEMS, Item, Queue, key_tiles, load_item


class ItemIterator(NamedTuple):
    queue: Queue
    sharing: Sharing | None


@jit
def for_each_item(STEP: gl.constexpr, arguments: gl.tuple, items: ItemIterator, CONFIG: gl.constexpr) -> None:
    """For each item, `n = STEP(*arguments, item, n, ...)`, where n counts key tiles.

    Shared items go round-robin, and nothing waits for them: the merge joins them with each request's own keys.
    """
    TILING: gl.constexpr = CONFIG.tiling
    index, n = gl.program_id(0), gl.to_tensor(0)
    if items.sharing is not None:
        SHARED_TILING: gl.constexpr = CONFIG.shared.tiling
        for shared in range(index, gl.load(items.queue.header + SHARED_ITEMS), gl.num_programs(0)):
            n = STEP(*arguments, load_item(items.sharing.items, shared), n, items.sharing, True, SHARED_TILING)
    busy = index < gl.load(items.queue.header + BUSY_PROGRAMS)
    while busy:
        item = load_item(items.queue.items, index)
        n = STEP(*arguments, item, n, items.sharing, False, TILING)
        index, busy = item.successor, item.successor != 0


@jit
def tile_span(pipe: Pipeline, item: Item) -> tuple[gl.tensor, gl.tensor]:
    """The first keys of an item's first and last tiles. No copy pads both ends, so keys inside a run start a tile."""
    first = gl.where(item.begin ^ item.end < pipe.run, item.begin, item.begin // KEYS * KEYS)
    return first, first + (key_tiles(item.begin, item.end, KEYS) - 1) * KEYS
