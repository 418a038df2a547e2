"""The shared memory through which the Hopper kernel's warps hand each other work items and tiles."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, barriers, gl, jit, mbarrier, named_arrive, named_wait, swizzle
from weft_attn.kernels.tiles.items import FIELD_COUNT, Item

GROUP_ROWS = gl.constexpr(64)  # each of two warpgroups computes this many rows of a tile

_MAILBOXES = gl.constexpr(4)  # item t - 1 is still read while item t + 1 is posted
_MAILBOX_SIZE = gl.constexpr(32)


class Route(NamedTuple):
    """The key tiles that an item visits. It follows the item in its mailbox."""

    origin: gl.tensor  # the first key of tile 0
    tiles: gl.tensor  # 0 tells every warp to stop
    clear_first: gl.tensor  # every row sees all keys of the tiles [clear_first, clear_stop)
    clear_stop: gl.tensor


_ROUTE_FIELDS = gl.constexpr(len(Route._fields))


class Desk(NamedTuple):
    """Where the scheduler posts each item, with its rows of q."""

    q: gl.tuple  # the held columns as [2 warpgroups, GROUP_ROWS, held], and any others as [2 turns * 2, ...]
    mail: Shared
    posted: Shared  # the item can be read
    q_full: Shared  # so can q
    taken: Shared  # every reader is ready for the next


class Ring(NamedTuple):
    """Two slots for tiles of K, or of V. The n-th tile of a launch goes through slot n % 2."""

    parts: gl.tuple  # of a tile's columns, each [2, keys, width]
    full: Shared
    free: gl.tensor  # the first of two named barriers; Triton's own stay below 8
    threads: gl.tensor  # that fill or read it


@jit
def allocate_tiles(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], swizzle(WIDTH, DTYPE.primitive_bitwidth))


@jit
def make_desk(DTYPE: gl.constexpr, HELD: gl.constexpr, REST: gl.constexpr, READERS: gl.constexpr) -> Desk:
    q: gl.tuple = (allocate_tiles(DTYPE, 2, GROUP_ROWS, HELD),)
    if REST:
        q += (allocate_tiles(DTYPE, 4, GROUP_ROWS, REST),)
    mail = gl.allocate_shared_memory(gl.int32, [_MAILBOXES * _MAILBOX_SIZE, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Desk(q, mail, barriers(1, 1).index(0), barriers(1, 1).index(0), barriers(1, READERS).index(0))


@jit
def make_ring(
    DTYPE: gl.constexpr, KEYS: gl.constexpr, WIDTH: gl.constexpr, REST: gl.constexpr, FREE: gl.constexpr,
    WARPS: gl.constexpr,
) -> Ring:  # fmt: skip
    parts: gl.tuple = (allocate_tiles(DTYPE, 2, KEYS, WIDTH),)
    if REST:
        parts += (allocate_tiles(DTYPE, 2, KEYS, REST),)
    return Ring(parts, barriers(2, 1), FREE, 32 * WARPS)


@jit
def q_slot(turn: gl.tensor, GROUP: gl.constexpr, PART: gl.constexpr) -> gl.tensor:
    """Where in `desk.q[PART]` a warpgroup finds its rows."""
    return (turn & PART) * 2 + GROUP


@jit
def _cell(desk: Desk, turn: gl.tensor, FIELD: gl.constexpr) -> Shared:
    return desk.mail.index((turn & (_MAILBOXES - 1)) * _MAILBOX_SIZE + FIELD)


@jit
def _write(desk: Desk, turn: gl.tensor, FIRST: gl.constexpr, record: gl.tuple) -> None:
    for field in gl.static_range(len(record)):
        value = gl.full([1], record[field], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        _cell(desk, turn, FIRST + field).store(value)


@jit
def _read(desk: Desk, turn: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """Fields that go unused are not loaded, so reading again is cheaper than holding registers."""
    fields: gl.tuple = ()
    for field in gl.static_range(FIRST, FIRST + COUNT):
        fields += (gl.max(_cell(desk, turn, field).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0),)
    return fields


@jit
def post(desk: Desk, turn: gl.tensor, item: Item, route: Route) -> None:
    """Post a program's `turn`-th item."""
    _write(desk, turn, 0, item)
    _write(desk, turn, FIELD_COUNT, route)
    mbarrier.arrive(desk.posted)


@jit
def read_item(desk: Desk, turn: gl.tensor) -> Item:
    return Item(*_read(desk, turn, 0, FIELD_COUNT))


@jit
def read_route(desk: Desk, turn: gl.tensor) -> Route:
    return Route(*_read(desk, turn, FIELD_COUNT, _ROUTE_FIELDS))


@jit
def await_tile(ring: Ring, n: gl.tensor, exists: gl.tensor) -> gl.tuple:
    mbarrier.wait(ring.full.index(n & 1), n >> 1 & 1, pred=exists)
    parts: gl.tuple = ()
    for part in gl.static_range(len(ring.parts)):
        parts += (ring.parts[part].index(n & 1),)
    return parts


@jit
def release_tile(ring: Ring, n: gl.tensor) -> None:
    named_arrive((n & 1) + ring.free, ring.threads)


@jit
def await_slot(ring: Ring, n: gl.tensor) -> None:
    """Wait until tile n may be written."""
    if n >= 2:
        named_wait((n & 1) + ring.free, ring.threads)


@jit
def close_ring(ring: Ring, tiles: gl.tensor) -> None:
    """Leave no arrival pending."""
    for n in range(tiles, tiles + 2):
        await_slot(ring, n)
