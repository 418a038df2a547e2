"""Work items: the units in which programs take attention. The planner writes them, and both tiers read them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.tiles.band import Band, diagonal, visible_keys
from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.views import Table, View, row_starts


class Request(NamedTuple):
    """Where a request's queries and keys lie."""

    number: tl.tensor
    first_row: tl.tensor  # of q and out, when they are packed
    tokens: tl.tensor  # its rows of them, of which
    queries: tl.tensor  # these first ones are not padding
    first_key: tl.tensor  # of k and v, when they are packed
    keys: tl.tensor


class Item(NamedTuple):
    """One tile of a request's rows against a range of its keys. It starts with the fields of `Request`."""

    request: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor  # fewer, to end the tile early
    queries: tl.tensor
    first_key: tl.tensor
    keys: tl.tensor
    token: tl.tensor  # the tile's first token within the request; negative if an aligned tile starts before it
    head: tl.tensor  # the tile's first query head
    begin: tl.tensor  # the key range
    end: tl.tensor
    splits: tl.tensor  # the tile's keys are split among this many items,
    first_slot: tl.tensor  # whose partial results lie in consecutive slots from here
    slot: tl.tensor
    successor: tl.tensor  # the item that the same program takes next, or 0


class Rows(NamedTuple):
    """Query rows, each a (token, head) of one request."""

    request: tl.tensor
    first_row: tl.tensor
    token: tl.tensor
    head: tl.tensor
    live: tl.tensor  # false for a tile's padding


class TileShape(NamedTuple):
    tokens: tl.tensor
    heads: tl.tensor
    blocks_per_group: tl.tensor


class Lengths(NamedTuple):
    """The true lengths of requests that are padded within their rows; None if they fill them."""

    queries: Any = None
    keys: Any = None


UNPADDED = Lengths()


class Queue(NamedTuple):
    """The planned work of one launch."""

    header: Any  # int32 [HEADER_SIZE]
    items: Any  # int32 [capacity, ITEM_SIZE]


BUSY_PROGRAMS = tl.constexpr(0)  # the first field of the header
SMS = tl.constexpr(1)  # of a persistent launch, that take items from the queue's front
TICKETS = tl.constexpr(2)  # how many have been claimed from the front and from the back: the halves of an int64
OWNED_BEGIN, OWNED_END = tl.constexpr(4), tl.constexpr(5)  # the span of rows that requests own
REFUSED = tl.constexpr(-1)  # both of those, and the planner's count of requests, if a batch does not fit the queues
SHARED_ITEMS, SAVED_KEYS = tl.constexpr(6), tl.constexpr(7)  # of shared prefixes; the keys in float32
SPLIT_ITEMS = tl.constexpr(8)  # every split of a tile but the first is among so many first items
COUNTS = tl.constexpr(9)  # the fields of a `Counts`
MAILBOXES, CLUSTERS = tl.constexpr(16), tl.constexpr(128)  # through which a cluster's CTAs share their tickets
HEADER_SIZE = tl.constexpr(MAILBOXES.value + CLUSTERS.value)
ITEM_SIZE = tl.constexpr(len(Item._fields))

_PACKING_COST = tl.constexpr(8)  # a tile of packed heads takes one part in so many longer
_SECTION_KEYS = tl.constexpr(32768)  # this many keys and values stay in L2 while several tiles read them


@triton.jit
def load_records(table: tl.tensor, index: tl.tensor, live: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """The fields of one int32 record, or of a vector of them. Those that are not live are zero."""
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields += (tl.load(table + index.to(tl.int64) * FIELDS + field, live, 0),)
    return fields


@triton.jit
def store_records(table: tl.tensor, index: tl.tensor, record: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(len(record)):
        tl.store(table + index.to(tl.int64) * len(record) + field, record[field], live)


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> Item:
    return Item(*load_records(items, index, True, ITEM_SIZE))


@triton.jit
def owned_span(queue: Queue) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(queue.header + OWNED_BEGIN), tl.load(queue.header + OWNED_END)


@triton.jit
def whole_item(request: Request, token: tl.tensor, head: tl.tensor) -> Item:
    """A tile of rows against all of its request's keys."""
    zero = request.keys * 0
    return Item(*request, token, head, zero, request.keys, zero + 1, zero, zero, zero)


@triton.jit
def with_keys(item: Item, begin: tl.tensor, end: tl.tensor, slot: tl.tensor) -> Item:
    return Item(
        item.request, item.first_row, item.tokens, item.queries, item.first_key, item.keys, item.token, item.head,
        begin, end, item.splits, item.first_slot, slot, item.successor,
    )  # fmt: skip


@triton.jit
def packs_heads(request: Request | Item, TILING: tl.constexpr) -> tl.tensor:
    if TILING.packed_heads:
        plain = tl.cdiv(request.queries, TILING.tokens) * TILING.blocks_per_group
        packed = tl.cdiv(request.queries, TILING.packed.tokens) * TILING.packed.blocks_per_group
        return packed + packed // _PACKING_COST < plain
    else:
        return False


@triton.jit
def tile_shape(request: Request | Item, TILING: tl.constexpr) -> TileShape:
    PACKED: tl.constexpr = TILING.packed
    tokens, heads, blocks = TILING.tokens, TILING.heads, TILING.blocks_per_group
    if TILING.packed_heads:
        packs = packs_heads(request, TILING)
        tokens, heads = tl.where(packs, PACKED.tokens, tokens), tl.where(packs, PACKED.heads, heads)
        blocks = tl.where(packs, PACKED.blocks_per_group, blocks)
    return TileShape(tokens, heads, blocks)


@triton.jit
def used_rows(item: Item, TILING: tl.constexpr) -> tl.tensor:
    """No row of the tile from here on is live."""
    shape = tile_shape(item, TILING)
    return tl.minimum(item.tokens - item.token, shape.tokens) * shape.heads


@triton.jit
def item_rows(item: Item, row: tl.tensor, TILING: tl.constexpr) -> Rows:
    """Name the given rows of an item's tile."""
    shape, offset = tile_shape(item, TILING), row // TILING.heads
    if TILING.packed_heads:
        offset = tl.where(packs_heads(item, TILING), row // TILING.packed_heads, offset)
    token, head = item.token + offset, item.head + row - offset * shape.heads
    live = (offset < shape.tokens) & (token >= 0) & (token < item.tokens)
    if TILING.group % TILING.heads != 0 or TILING.group % TILING.packed.heads != 0:
        live &= head // TILING.group == item.head // TILING.group
    return Rows(item.request, item.first_row, token, head, live)


@triton.jit
def at_rows(tensor: View | Table, rows: Rows) -> tl.tensor:
    """Pointers into a tensor that is indexed like q."""
    return row_starts(tensor, rows.request, rows.first_row + rows.token, rows.head)


@triton.jit
def row_entries(table: Table, rows: Rows) -> tl.tensor:
    """Pointers into a table that is indexed by request and head, and perhaps by query."""
    entries = table.base + rows.request.to(tl.int64) * table.strides[0] + rows.head.to(tl.int64) * table.strides[1]
    if len(table.strides) > 2:
        entries += rows.token.to(tl.int64) * table.strides[2]
    return entries


@triton.jit
def trim_padding(request: Request, lengths: Lengths, exists: tl.tensor) -> Request:
    queries, keys = request.queries, request.keys
    if lengths.queries is not None:
        queries = tl.load(lengths.queries + request.number, exists, 0).to(tl.int32)
    if lengths.keys is not None:
        keys = tl.load(lengths.keys + request.number, exists, 0).to(tl.int32)
    return Request(request.number, request.first_row, request.tokens, queries, request.first_key, keys)


@triton.jit
def first_head(head_block: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return head_block // TILING.blocks_per_group * TILING.group + head_block % TILING.blocks_per_group * TILING.heads


@triton.jit
def token_tiles(
    request: Request, band: Band, TILING: tl.constexpr, halves: tl.tensor = 0
) -> tuple[tl.tensor, tl.tensor]:
    """The token at which a request's tiles start, and how many cover its rows. `halves` is 1 for tiles half as tall.

    Aligning them spares a key tile for every key tile's worth of tokens, but may add a row tile over all the context.
    """
    origin = request.queries * 0
    if TILING.aligned and band.right is not None:
        context = diagonal(band, origin, request.queries, request.keys) + band.right
        lead, spare = context & (TILING.tokens - 1 >> halves), -request.tokens & (TILING.tokens - 1 >> halves)
        pays = (lead <= spare) | (request.tokens > context + TILING.rows)
        pays &= 2 * request.tokens > TILING.tokens  # fewer are best left to the first warpgroup
        origin -= tl.where(packs_heads(request, TILING), 0, tl.where(pays, lead, 0))
    tokens = tile_shape(request, TILING).tokens >> halves
    return origin, tl.where(request.tokens > 0, (request.tokens - origin + tokens - 1) // tokens, 0)


@triton.jit
def key_range(request: Request, band: Band, first: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys that any of the tokens from `first` to `last` sees; (0, 0) if there are none."""
    begin, _ = visible_keys(band, tl.maximum(first, 0), request.queries, request.keys)
    _, end = visible_keys(band, tl.minimum(last, request.queries - 1), request.queries, request.keys)
    sees = (begin < end) & (first < request.queries)
    return tl.where(sees, begin, 0), tl.where(sees, end, 0)


@triton.jit
def key_tiles(begin: tl.tensor, end: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Key tiles lie at multiples of their size. An empty range counts as one, since its rows still get a result."""
    return tl.maximum((end + KEYS - 1) // KEYS - begin // KEYS, 1)


@triton.jit
def slice_keys(
    begin: tl.tensor, end: tl.tensor, first: tl.tensor, stop: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys of a range that lie in its tiles [first, stop)."""
    origin = begin // KEYS
    return tl.maximum(begin, (origin + first) * KEYS), tl.minimum(end, (origin + stop) * KEYS)


@triton.jit
def leading_splits(band: Band) -> tl.tensor:
    """Where keys go by segments, the band's leading keys are one more, before the others."""
    return 0 if band.leading is None else 1


@triton.jit
def tiled_item(
    request: Request, ordinal: tl.tensor, first_slot: tl.tensor, successor: tl.tensor, splits: tl.tensor, band: Band,
    TILING: tl.constexpr, shared_keys: tl.tensor = 0, halves: tl.tensor = 0,
) -> Item:  # fmt: skip
    """A request's `ordinal`-th item, when each row tile's keys are cut into `splits` equal splits, or segments.

    Heads come in sections whose keys fit in L2, and tiles that read the same split of those follow each other. Among
    them the last tokens come first: under a causal mask they take longest, and a launch that ends on short items keeps
    every program busy to the end.
    """
    origin, tiles = token_tiles(request, band, TILING, halves)
    tokens, heads, blocks_per_group = tile_shape(request, TILING)
    tokens >>= halves
    kv_heads = tl.minimum(tl.maximum(_SECTION_KEYS.value // tl.maximum(request.keys, 1), 1), TILING.kv_heads)
    section = kv_heads * blocks_per_group
    first_block, position = ordinal // (section * tiles * splits) * section, ordinal % (section * tiles * splits)
    blocks = tl.maximum(tl.minimum(section, TILING.kv_heads * blocks_per_group - first_block), 1)
    split, position = position // (blocks * tiles), position % (blocks * tiles)
    token, block = origin + (tiles - 1 - position // blocks) * tokens, first_block + position % blocks
    head = block // blocks_per_group * TILING.group + block % blocks_per_group * heads
    first_slot += (first_block * tiles + position) * splits

    begin, end = key_range(request, band, token, token + tokens - 1)
    zero = ordinal * 0
    if TILING.segment:
        begin, segment = tl.maximum(begin, shared_keys), split - leading_splits(band)
        first, stop = slice_keys(begin, end, segment, segment + 1, TILING.segment)
        begin, end = tl.where(zero + splits > 1, first, begin), tl.where(zero + splits > 1, stop, end)
    else:
        split_size = (key_tiles(begin, end, TILING.keys) + splits - 1) // splits
        begin, end = slice_keys(begin, end, split * split_size, (split + 1) * split_size, TILING.keys)
    stop = tl.where(halves != 0, tl.minimum(token + tokens, request.tokens), request.tokens)
    request = Request(request.number, request.first_row, stop, request.queries, request.first_key, request.keys)
    return Item(*request, token, head, begin, end, zero + splits, first_slot, first_slot + split, successor)


@triton.jit
def dense_item(
    index: tl.tensor, tokens: tl.tensor, keys: tl.tensor, lengths: Lengths, splits: tl.tensor, band: Band,
    TILING: tl.constexpr,
) -> Item:  # fmt: skip
    """Requests of one shape need no plan: an item follows from its index. Aligned tiles cannot have `lengths`."""
    zero = index * 0
    _, tiles = token_tiles(Request(zero, zero, tokens, tokens, zero, keys), band, TILING)
    items = tiles * TILING.head_blocks * splits
    request = trim_padding(Request(index // items, zero, tokens, tokens, zero, keys), lengths, True)
    return tiled_item(request, index % items, index - index % items, zero, splits, band, TILING)


def dense_item_count(batch: int, queries: int, keys: int, band: Band, tiling: Tiling) -> int:
    """The host's count of the row tiles that `dense_item` numbers."""
    lead = 0
    if tiling.aligned and band.right is not None:
        context = band.right + (0 if band.top_left else keys - queries)
        lead = context % tiling.tokens if queries > context + tiling.rows else 0  # any other adds no tile
    return batch * tiling.head_blocks * -(-(queries + lead) // tiling.tokens)
