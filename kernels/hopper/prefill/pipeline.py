"""The pipelines in shared memory through which warps hand each other work items, and tiles of K and V."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, barriers, gl, jit, mbarrier, named_arrive, named_wait, swizzle
from weft_attn.kernels.steps.prefixes import PREFIX_SIZE, Prefix
from weft_attn.kernels.tiles.formats import has_nibbles
from weft_attn.kernels.tiles.items import ITEM_SIZE, Item
from weft_attn.kernels.tiles.nibbles import scale_count

WG_ROWS = gl.constexpr(64)  # each of two warpgroups computes this many rows of a tile, which may be the same
SCALE_ROWS = gl.constexpr(32)  # a loader copies the scales of so many keys at once, and as many are dequantised
# Named barriers, in pairs; Triton's own stay below 8. Consumers take turns only where no raw pipeline needs them.
K_EMPTY, V_EMPTY, RAW_K_EMPTY, RAW_V_EMPTY, TURNS = map(gl.constexpr, (8, 10, 12, 14, 12))

_STAGES = gl.constexpr(4)  # of the item pipeline: item t - 1 is still read while item t + 1 is pushed
_RECORD_SIZE = gl.constexpr(32)


class KeyRange(NamedTuple):
    """The key tiles that an item visits. It follows the item in its record."""

    origin: gl.tensor  # the first key of tile 0
    tiles: gl.tensor  # 0 tells every warp to stop
    unmasked_first: gl.tensor  # every row sees all keys of the tiles [unmasked_first, unmasked_stop)
    unmasked_stop: gl.tensor


class Segment(NamedTuple):
    """Under batch invariance, which of an item's segments a record holds. It follows the request's `Prefix`."""

    index: gl.tensor  # it counts down to 0
    continues: gl.tensor  # 1 if the record before was of the same item


_RANGE_FIELDS, _SEGMENT_FIELDS = gl.constexpr(len(KeyRange._fields)), gl.constexpr(len(Segment._fields))
_PREFIX_AT = gl.constexpr(ITEM_SIZE.value + _RANGE_FIELDS.value)


class ItemPipeline(NamedTuple):
    """The scheduler pushes each item through it, with its rows of q."""

    q: gl.tuple  # the held columns as [2 warpgroups, WG_ROWS, held], and any others as [2 stages * 2, ...]
    records: Shared
    full: Shared  # the item can be read
    q_full: Shared  # so can q
    empty: Shared  # every reader is ready for the next


class KVPipeline(NamedTuple):
    """Two stages for tiles of K, or of V. The n-th tile of a program goes through stage n % 2."""

    tiles: gl.tuple  # one or two column tiles, each [2, keys, width]
    full: Shared
    empty: gl.tensor  # the first of two named barriers
    threads: gl.tensor  # that fill or read it
    scales: gl.tuple  # of each tile of 4-bit codes: [2 * keys / SCALE_ROWS, SCALE_ROWS, int32s]


@jit
def allocate_tiles(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], swizzle(WIDTH, DTYPE.primitive_bitwidth))


@jit
def _allocate_scales(COUNT: gl.constexpr, WIDTH: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.int32, [COUNT, SCALE_ROWS, WIDTH], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@jit
def make_item_pipeline(
    DTYPE: gl.constexpr, HELD: gl.constexpr, REST: gl.constexpr, READERS: gl.constexpr
) -> ItemPipeline:
    q: gl.tuple = (allocate_tiles(DTYPE, 2, WG_ROWS, HELD),)
    if REST:
        q += (allocate_tiles(DTYPE, 4, WG_ROWS, REST),)
    records = gl.allocate_shared_memory(gl.int32, [_STAGES * _RECORD_SIZE, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return ItemPipeline(q, records, barriers(1, 1).index(0), barriers(1, 1).index(0), barriers(1, READERS).index(0))


@jit
def make_pipeline(
    DTYPE: gl.constexpr, KEYS: gl.constexpr, WIDTH: gl.constexpr, REST: gl.constexpr, EMPTY: gl.constexpr,
    WARPS: gl.constexpr,
) -> KVPipeline:  # fmt: skip
    tiles: gl.tuple = (allocate_tiles(DTYPE, 2, KEYS, WIDTH),)
    if REST:
        tiles += (allocate_tiles(DTYPE, 2, KEYS, REST),)
    return KVPipeline(tiles, barriers(2, 1), EMPTY, 32 * WARPS, ())


@jit
def make_raw_pipeline(pipe: KVPipeline, DTYPE: gl.constexpr, ENCODING: gl.constexpr, EMPTY: gl.constexpr) -> KVPipeline:
    """For the tiles of `pipe` as the cache holds them. Each lane of the loader arrives once its scales have."""
    NIBBLES: gl.constexpr = has_nibbles(ENCODING)
    KEYS: gl.constexpr = pipe.tiles[0].shape[1]
    tiles: gl.tuple = ()
    scales: gl.tuple = ()
    for i in gl.static_range(len(pipe.tiles)):
        tiles += (allocate_tiles(DTYPE, 2, KEYS, pipe.tiles[i].shape[2] // (2 if NIBBLES else 1)),)
        if NIBBLES:
            scales += (_allocate_scales(2 * KEYS // SCALE_ROWS, scale_count(ENCODING, pipe.tiles[i].shape[2])),)
    return KVPipeline(tiles, barriers(2, 1 + 32 * NIBBLES), EMPTY, 32 * 5, scales)


@jit
def q_stage(ordinal: gl.tensor, warpgroup: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """Where in `items.q[TILE]` a warpgroup finds its rows."""
    return (ordinal & TILE) * 2 + warpgroup


@jit
def _cell(items: ItemPipeline, ordinal: gl.tensor, FIELD: gl.constexpr) -> Shared:
    return items.records.index((ordinal & (_STAGES - 1)) * _RECORD_SIZE + FIELD)


@jit
def _write(items: ItemPipeline, ordinal: gl.tensor, FIRST: gl.constexpr, record: gl.tuple) -> None:
    for field in gl.static_range(len(record)):
        value = gl.full([1], record[field], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        _cell(items, ordinal, FIRST + field).store(value)


@jit
def _read(items: ItemPipeline, ordinal: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """Fields that go unused are not loaded, so reading again is cheaper than holding registers."""
    fields: gl.tuple = ()
    for field in gl.static_range(FIRST, FIRST + COUNT):
        fields += (gl.max(_cell(items, ordinal, field).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0),)
    return fields


@jit
def push_item(
    items: ItemPipeline, ordinal: gl.tensor, item: Item, key_range: KeyRange, prefix: gl.tuple, segment: gl.tuple
) -> None:
    """Push a program's `ordinal`-th item."""
    _write(items, ordinal, 0, item)
    _write(items, ordinal, ITEM_SIZE, key_range)
    _write(items, ordinal, _PREFIX_AT, prefix)
    _write(items, ordinal, _PREFIX_AT + PREFIX_SIZE, segment)
    mbarrier.arrive(items.full)


@jit
def read_item(items: ItemPipeline, ordinal: gl.tensor) -> Item:
    return Item(*_read(items, ordinal, 0, ITEM_SIZE))


@jit
def read_key_range(items: ItemPipeline, ordinal: gl.tensor) -> KeyRange:
    return KeyRange(*_read(items, ordinal, ITEM_SIZE, _RANGE_FIELDS))


@jit
def read_prefix(items: ItemPipeline, ordinal: gl.tensor) -> Prefix:
    return Prefix(*_read(items, ordinal, _PREFIX_AT, PREFIX_SIZE))


@jit
def read_segment(items: ItemPipeline, ordinal: gl.tensor) -> Segment:
    return Segment(*_read(items, ordinal, _PREFIX_AT + PREFIX_SIZE, _SEGMENT_FIELDS))


@jit
def consumer_wait(pipe: KVPipeline, n: gl.tensor, exists: gl.tensor) -> gl.tuple:
    mbarrier.wait(pipe.full.index(n & 1), n >> 1 & 1, pred=exists)
    tiles: gl.tuple = ()
    for i in gl.static_range(len(pipe.tiles)):
        tiles += (pipe.tiles[i].index(n & 1),)
    return tiles


@jit
def consumer_release(pipe: KVPipeline, n: gl.tensor) -> None:
    named_arrive((n & 1) + pipe.empty, pipe.threads)


@jit
def producer_acquire(pipe: KVPipeline, n: gl.tensor) -> None:
    """Wait until tile n may be written."""
    if n >= 2:
        named_wait((n & 1) + pipe.empty, pipe.threads)


@jit
def producer_tail(pipe: KVPipeline, tiles: gl.tensor) -> None:
    """Leave no arrival pending."""
    for n in range(tiles, tiles + 2):
        producer_acquire(pipe, n)
