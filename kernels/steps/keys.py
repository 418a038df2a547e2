"""Key sources: where a tile's keys lie, and their positions. Keys are paged, or contiguous if PAGE_SIZE is None."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.tiles.items import Item
from weft_attn.kernels.tiles.views import Table, View, row_starts


class Place(NamedTuple):
    """Where the rows of a key tile lie."""

    outer: tl.tensor
    token: tl.tensor
    head: tl.tensor
    offset: tl.tensor  # of each row from `token`. Kept apart, its addresses are worked out only once


@triton.jit
def at_place(tensor: View | Table, place: Place) -> tl.tensor:
    return row_starts(tensor, place.outer, place.token, place.head) + place.offset.to(tl.int64) * tensor.strides[1]


@triton.jit
def request_pages(page_table: tl.tensor | None, table_stride: tl.tensor, request: tl.tensor) -> tl.tensor:
    """A pointer to the request's page numbers. Contiguous keys get an unused 0, since Triton 3.6 returns no None."""
    return 0 if page_table is None else page_table + request.to(tl.int64) * table_stride


@triton.jit
def key_positions(start: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Of the tile's keys within their request: what masks, ALiBi and dropout see."""
    return start + tl.arange(0, TILING.keys)


@triton.jit
def locate_run(pages: tl.tensor, item: Item, start: tl.tensor, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """The (outer, token) of the key at `start`. Those after it follow, up to the end of its page."""
    if PAGE_SIZE is None:
        outer, token = item.request, item.first_key + start
    else:
        page = start // PAGE_SIZE
        outer, token = tl.load(pages + page, live), start - page * PAGE_SIZE
    return outer, token


@triton.jit
def locate_keys(
    pages: tl.tensor, item: Item, start: tl.tensor, live: tl.tensor, PAGE_SIZE: tl.constexpr, TILING: tl.constexpr
) -> Place:
    """Find the key tile at `start`."""
    offset = tl.arange(0, TILING.keys)
    if PAGE_SIZE is None or PAGE_SIZE % TILING.keys == 0:
        outer, token = locate_run(pages, item, start, None, PAGE_SIZE)
    else:
        entries, token = pages + (start + offset) // PAGE_SIZE, item.first_key * 0
        outer = tl.load(entries, live, 0)
        offset = (offset if tl.constexpr(TILING.keys) % PAGE_SIZE == 0 else start + offset) % PAGE_SIZE
    return Place(outer, token, item.head // TILING.group, offset)
