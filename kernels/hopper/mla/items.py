"""The items that a program takes. Each of its partitions goes through them by itself."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import gl, jit
from weft_attn.kernels.hopper.mla.pipeline import KEYS
from weft_attn.kernels.steps.prefixes import Sharing, load_shared_item
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, SHARED_ITEMS, Item, Queue, key_tiles, load_item


class Tour(NamedTuple):
    queue: Queue
    sharing: Sharing | None


@jit
def take_items(STEP: gl.constexpr, tools: gl.tuple, tour: Tour, CONFIG: gl.constexpr) -> None:
    """For each item, `n = STEP(*tools, item, n, ...)`, where n counts key tiles.

    Shared items are dealt in turn, and nothing waits for them: the merge joins them with each request's own keys.
    """
    TILING: gl.constexpr = CONFIG.tiling
    index, n = gl.program_id(0), 0
    if tour.sharing is not None:
        SHARED_TILING: gl.constexpr = CONFIG.shared.tiling
        for shared in range(index, gl.load(tour.queue.header + SHARED_ITEMS), gl.num_programs(0)):
            n = STEP(*tools, load_shared_item(tour.sharing, shared), n, tour.sharing, True, SHARED_TILING)
    busy = index < gl.load(tour.queue.header + BUSY_PROGRAMS)
    while busy:
        item = load_item(tour.queue, index)
        n = STEP(*tools, item, n, tour.sharing, False, TILING)
        index, busy = item.successor, item.successor != 0


@jit
def tile_span(item: Item) -> tuple[gl.tensor, gl.tensor]:
    """The first keys of an item's first and last tiles."""
    first = item.begin // KEYS * KEYS
    return first, first + (key_tiles(item.begin, item.end, KEYS) - 1) * KEYS
