"""The warpgroup that takes the loaders' place over an 8-bit cache: it copies key tiles, and turns them into 16 bits.

No warp is left to start copies by TMA, so each thread fetches the bytes that it will convert, a tile ahead.
"""

from weft_attn.kernels.hopper.descriptors import look_up
from weft_attn.kernels.hopper.gluon import (
    BYTE_ROWS,
    Shared,
    async_copy,
    async_load,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
)
from weft_attn.kernels.hopper.head512.items import ItemIterator, for_each_item
from weft_attn.kernels.hopper.head512.pipeline import (
    KEYS,
    WIDTH,
    KVPipeline,
    producer_acquire,
    producer_tail,
)
from weft_attn.kernels.hopper.rings import stage_of
from weft_attn.kernels.steps.cache import Cache
from weft_attn.kernels.tiles.formats import decode
from weft_attn.kernels.tiles.items import Item
from weft_attn.kernels.tiles.views import View, row_starts

_ROWS = gl.constexpr(32)  # converted at once


@jit
def _locate_rows(
    view: View, page_table: gl.tensor | None, table_stride: gl.tensor, item: Item, start: gl.tensor,
    PAGE_SIZE: gl.constexpr, GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Pointers to the rows of the tile at `start`, and which of them are the item's."""
    key = start + gl.arange(0, KEYS, gl.SliceLayout(1, BYTE_ROWS))
    token = item.first_key + key if PAGE_SIZE is None else key % PAGE_SIZE
    starts = row_starts(view, look_up(page_table, table_stride, item, key, PAGE_SIZE), token, item.head // GROUP)
    return starts[:, None], ((key >= item.begin) & (key < item.end))[:, None]


@jit
def _fetch(raw: Shared, box: gl.tensor, starts: gl.tensor, live: gl.tensor) -> None:
    """Rows that are not live arrive as zeros."""
    column = box * raw.shape[2] + gl.arange(0, raw.shape[2], gl.SliceLayout(0, BYTE_ROWS))[None, :]
    async_load(raw.index(box), starts + column, live)
    async_copy.commit_group()


@jit
def _convert_tile(
    raw: Shared, pipe: KVPipeline, view: View, tile: gl.tensor, exists: gl.tensor, starts: gl.tensor, live: gl.tensor
) -> None:
    """As each box of `raw` is emptied, the next tile's rows are fetched into it."""
    BOX: gl.constexpr = raw.shape[2]
    BOXES: gl.constexpr = pipe.parts.shape[2] // BOX
    PARTS: gl.constexpr = WIDTH // pipe.parts.shape[2]
    for part in range(PARTS):
        n = tile * PARTS + part
        if exists:
            producer_acquire(pipe, n)
        for box in gl.static_range(BOXES):
            async_copy.wait_group(2 * raw.shape[0] - 1)
            if exists:
                source, target = raw.index(part * BOXES + box), stage_of(pipe.parts, n).slice(box * BOX, BOX, 1)
                for row in gl.static_range(0, KEYS, _ROWS):
                    values = decode(source.slice(row, _ROWS).load(BYTE_ROWS), view.encoding)
                    target.slice(row, _ROWS).store(values.to(target.dtype))
                if box == BOXES - 1:
                    fence_async_shared()
                    mbarrier.arrive(stage_of(pipe.full, n))
            _fetch(raw, part * BOXES + box, starts, live)


@jit
def _dequantise_item(
    k_raw: Shared, k_pipe: KVPipeline, v_raw: Shared, v_pipe: KVPipeline, cache: Cache, page_table: gl.tensor | None,
    table_stride: gl.tensor, item: Item, first: gl.tensor, tiles: gl.tensor, n: gl.tensor, SHARED: gl.constexpr,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    """V lags one tile behind K, as it does in the products."""
    for tile in range(-1, tiles + 1):
        start = first + tile * KEYS
        rows = _locate_rows(cache.k, page_table, table_stride, item, start + KEYS, cache.page_size, TILING.group)
        _convert_tile(k_raw, k_pipe, cache.k, n + tile, (tile >= 0) & (tile < tiles), *rows)
        rows = _locate_rows(cache.v, page_table, table_stride, item, start, cache.page_size, TILING.group)
        _convert_tile(v_raw, v_pipe, cache.v, n + tile - 1, tile >= 1, *rows)
    async_copy.wait_group(0)


@jit
def dequantise(
    k_raw: Shared, k_pipe: KVPipeline, v_raw: Shared, v_pipe: KVPipeline, items: ItemIterator, cache: Cache,
    page_table: gl.tensor | None, table_stride: gl.tensor, CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    tiles = for_each_item(
        _dequantise_item, (k_raw, k_pipe, v_raw, v_pipe, cache, page_table, table_stride), items, CONFIG, CLAIMS=True
    )
    producer_tail(k_pipe, tiles)
    producer_tail(v_pipe, tiles)
