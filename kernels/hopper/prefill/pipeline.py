"""The pipelines in shared memory through which warps hand each other work items, and tiles of K and V."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, barriers, gl, jit, mbarrier, named_arrive, named_wait, swizzle, tma
from weft_attn.kernels.hopper.rings import stage_index, stage_of
from weft_attn.kernels.steps.cache import Cache
from weft_attn.kernels.steps.prefixes import PREFIX_SIZE, Prefix
from weft_attn.kernels.tiles.formats import has_nibbles
from weft_attn.kernels.tiles.items import ITEM_SIZE, Item
from weft_attn.kernels.tiles.nibbles import scale_count

WG_ROWS = gl.constexpr(64)  # each of two warpgroups computes this many rows of a tile, which may be the same
SCALE_ROWS = gl.constexpr(32)  # a loader copies the scales of so many keys at once, and as many are dequantised
# Named barriers, one for each stage or consumer. Triton's own stay below 7. No kernel needs two of the last three.
LOADED_K_EMPTY, LOADED_V_EMPTY, DEQUANTISED_V_EMPTY = map(gl.constexpr, (7, 10, 12))
DEQUANTISED_K_EMPTY = TURNS = VOTES = gl.constexpr(14)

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
    """A ring of tiles of K, or of V."""

    tiles: gl.tuple  # one or two column tiles, each [stages, keys, width]
    full: Shared
    empty: gl.tensor  # the first of its named barriers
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
def _make_pipeline(
    DTYPE: gl.constexpr, KEYS: gl.constexpr, WIDTH: gl.constexpr, REST: gl.constexpr, STAGES: gl.constexpr,
    EMPTY: gl.constexpr, WARPS: gl.constexpr,
) -> KVPipeline:  # fmt: skip
    tiles: gl.tuple = (allocate_tiles(DTYPE, STAGES, KEYS, WIDTH),)
    if REST:
        tiles += (allocate_tiles(DTYPE, STAGES, KEYS, REST),)
    return KVPipeline(tiles, barriers(STAGES, 1), EMPTY, 32 * WARPS, ())


@jit
def _make_raw_pipeline(
    pipe: KVPipeline, DTYPE: gl.constexpr, ENCODING: gl.constexpr, EMPTY: gl.constexpr
) -> KVPipeline:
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
def make_pipelines(
    QK: gl.constexpr, k: tma.tensor_descriptor, v: tma.tensor_descriptor, cache: Cache, TILES: gl.constexpr
) -> tuple[KVPipeline, KVPipeline, KVPipeline, KVPipeline]:
    """Those that the consumers read, and the raw ones that the loaders fill. They differ only around a dequantiser."""
    KEYS: gl.constexpr = TILES.keys
    STAGES: gl.constexpr = TILES.stages
    if TILES.dequantises_k:
        k_pipe = _make_pipeline(QK, KEYS, TILES.held, TILES.rest, 2, DEQUANTISED_K_EMPTY, WARPS=12)
        k_raw = _make_raw_pipeline(k_pipe, k.dtype, cache.k.encoding, LOADED_K_EMPTY)
    else:
        k_pipe = _make_pipeline(QK, KEYS, TILES.held, TILES.rest, STAGES, LOADED_K_EMPTY, WARPS=9)
        k_raw = k_pipe
    if TILES.dequantises_v:
        v_pipe = _make_pipeline(gl.float16, KEYS, TILES.values, TILES.value_rest, 2, DEQUANTISED_V_EMPTY, WARPS=12)
        v_raw = _make_raw_pipeline(v_pipe, v.dtype, cache.v.encoding, LOADED_V_EMPTY)
    else:
        v_pipe = _make_pipeline(v.dtype, KEYS, TILES.values, TILES.value_rest, STAGES, LOADED_V_EMPTY, WARPS=9)
        v_raw = v_pipe
    return k_pipe, v_pipe, k_raw, v_raw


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
    mbarrier.wait(stage_of(pipe.full, n), (n.to(gl.uint32) // pipe.full.shape[0] & 1).to(gl.int32), pred=exists)
    tiles: gl.tuple = ()
    for i in gl.static_range(len(pipe.tiles)):
        tiles += (stage_of(pipe.tiles[i], n),)
    return tiles


@jit
def consumer_release(pipe: KVPipeline, n: gl.tensor) -> None:
    named_arrive(stage_index(pipe.full, n) + pipe.empty, pipe.threads)


@jit
def producer_acquire(pipe: KVPipeline, n: gl.tensor) -> None:
    """Wait until tile n may be written."""
    if n >= pipe.full.shape[0]:
        named_wait(stage_index(pipe.full, n) + pipe.empty, pipe.threads)


@jit
def producer_tail(pipe: KVPipeline, tiles: gl.tensor) -> None:
    """Leave no arrival pending."""
    for n in range(tiles, tiles + pipe.full.shape[0]):
        producer_acquire(pipe, n)
