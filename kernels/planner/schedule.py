"""Sub-batches: which requests go to a launch, how their work is scheduled, and what memory that takes."""

import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.steps.scratch import SCRATCH_KEYS, Scratch
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.items import (
    Item,
    Lengths,
    Queue,
    Request,
    store_records,
    tile_shape,
    token_tiles,
    trim_padding,
)

BLOCK = tl.constexpr(256)  # requests scanned at once
ITEMS = tl.constexpr(128)  # written at once
OVERHEAD = tl.constexpr(1)  # an item's set-up and store take as long as this many key tiles
MIN_LATE_SHARE = tl.constexpr(8)  # in key tiles: shorter shares of stream-K are not worth a second wave
LEVELS = tl.constexpr(3)  # of shared prefixes above a token, on average
SHARED_WAVES = tl.constexpr(3)  # of programs that the splits of tall tiles may fill
SHORT_KEYS = tl.constexpr(512)  # the planner splits no row tile of up to so many
FEW_TOKENS = tl.constexpr(16)  # a request with more has row tiles enough, and keeps its segments together


class Capacity(NamedTuple):
    """The largest batch to make room for."""

    requests: int
    tokens: int  # of all requests' queries
    keys: int  # of one request


@dataclass(frozen=True)
class Schedule:
    """A sub-batch is scheduled by tile, unless it sets `stream_programs`."""

    tiling: Tiling
    min_tokens: int
    max_tokens: int
    splits: int = 1  # of every row tile
    wave: int = 0  # the programs that the chip runs at once
    chunk_slots: int = 0  # for the splits of long row tiles, which are split if the chip has room
    halves: bool = False  # or else cut in halves, which the kernel takes in less time
    tile_nanoseconds: int = 0  # that a key tile takes an SM; if both sub-batches set it, they run side by side
    stream_programs: int = 0  # schedule by stream-K among up to this many programs
    head_swizzle: int = 1  # so many of them take one share, each for its own block of heads
    max_splits: int = 128  # of a row tile, under stream-K
    split_cost: int = 3  # in key tiles: what storing and merging splits adds to such a launch
    slack: int = 24  # one of its programs in so many may idle, since the others still fill the memory bus
    shared: Tiling | None = None  # of shared prefixes, under stream-K or by segments
    min_saved_keys: int = 0  # for sharing to be worth its latency
    tall: Tiling | None = None  # of shared prefixes too, for a launch before this one,
    tall_wave: int = 0  # which has so many programs,
    tall_tokens: int = 0  # and is made for calls of so many tokens or more
    segment_programs: int = 0  # where keys go by segments: the grid,
    segment_slots: int = 0  # how many segments may have an item of their own,
    own_slots: int = 0  # and the slots before those, in which programs add up the segments of an item
    two_ended: bool = False  # some of the `wave` start on prefills at the queue's front, and the rest on decodes
    scratch_tiles: int = 0  # of keys, that may be dequantised before the launch,
    scratch_readers: int = 0  # if so many rows read each key of the context

    @property
    def decodes(self) -> "Schedule":
        return replace(self, max_tokens=FEW_TOKENS.value)

    @property
    def prefills(self) -> "Schedule":
        return replace(self, min_tokens=FEW_TOKENS.value + 1)

    def _max_tiles(self, capacity: Capacity) -> int:
        requests = min(capacity.requests, capacity.tokens // self.min_tokens)
        return self.tiling.max_tiles(requests, min(capacity.tokens, requests * self.max_tokens))

    def _max_splits(self, capacity: Capacity) -> int:
        """Of the tiles that the planner chooses to split, where it schedules by tile."""
        if not self.segment_slots:
            return self.chunk_slots if capacity.tokens >= self.min_tokens else 0
        tiles = self.tiling.max_tiles(capacity.requests, min(capacity.tokens, capacity.requests * FEW_TOKENS.value))
        return min(self.segment_slots, tiles * (-(-capacity.keys // self.tiling.segment) + 1))

    def may_split(self, capacity: Capacity) -> bool:
        return not self.chunk_slots or capacity.keys > SHORT_KEYS.value

    def items(self, capacity: Capacity) -> int:
        return self.stream_programs + self._max_splits(capacity) + self._max_tiles(capacity) * self.splits

    def programs(self, capacity: Capacity) -> int:
        if not self.stream_programs:
            return min(self.items(capacity), self.segment_programs or sys.maxsize)
        # Programs without work still take time. The bound ignores tokens: `claim_item` needs one grid for a whole step.
        tiles = self.tiling.max_tiles(capacity.requests, capacity.requests * self.max_tokens)
        iterations = tiles * (-(-capacity.keys // self.tiling.keys) + 1 + OVERHEAD.value)
        return min(self.stream_programs, max(self.wave, iterations // MIN_LATE_SHARE.value + self.head_swizzle))

    def slots(self, capacity: Capacity) -> int:
        """Partial results to make room for. Under stream-K, a program has one at each end of its share."""
        if self.splits > 1:
            return self.items(capacity)
        return self.own_slots + 2 * self.stream_programs + self._max_splits(capacity)

    def scratch(self, capacity: Capacity) -> int:
        """The tiles of scratch to make room for."""
        requests = min(capacity.requests, capacity.tokens // self.min_tokens)
        return min(self.scratch_tiles, requests * max(-(-capacity.keys // SCRATCH_KEYS.value), 1))

    @property
    def grain(self) -> int:
        """Prefixes are shared in whole key tiles."""
        return max(self.tiling.keys, self.tall.keys if self.tall else 0)

    def members(self, capacity: Capacity) -> int:
        """The query tokens that could share a prefix."""
        assert self.shared is not None
        return min(capacity.tokens, capacity.requests * min(self.max_tokens, self.shared.tokens // 2))

    def shared_items(self, requests: int, members: int) -> int:
        """Of either tiling. A tree has fewer nodes than requests, and a node has two members or more."""
        assert self.shared is not None
        if self.tiling.segment:
            return self.shared_slots(members) * self.shared.head_blocks
        tall = -(-self.tall.tokens // self.shared.tokens) * self.tall_wave if self.tall else 0
        return self.shared.max_tiles(requests, LEVELS.value * members) + max(self.wave, SHARED_WAVES.value * tall)

    @property
    def spare_slots(self) -> int:
        """Of shared prefixes, for the splits that fill the chip."""
        assert self.shared is not None
        tall = SHARED_WAVES.value * self.tall_wave * self.tall.tokens if self.tall else 0
        return max(self.wave * self.shared.tokens, tall) // self.shared.head_blocks

    def shared_slots(self, members: int) -> int:
        return (LEVELS.value + 1) * members + self.spare_slots


class Findings(NamedTuple):
    """Of the search for shared prefixes."""

    matches: Any  # a Match for each request
    nodes: Any  # and a Node


class SubBatch(NamedTuple):
    """What the planner writes for one launch."""

    queue: Queue
    partials: Partials | None  # it zeroes their counters; None if the sub-batch never splits
    findings: Findings | None = None  # these two are None if it never shares
    sharing: Sharing | None = None
    scratch: Scratch | None = None


class Batch(NamedTuple):
    row_offsets: tl.tensor
    key_extents: tl.tensor  # offsets if the keys are packed, lengths if they are paged
    size: tl.tensor
    offset: tl.tensor  # in each block, of the request that this program writes for
    lengths: Lengths
    grain: tl.tensor  # a power of two: shared prefixes end at multiples of it,
    max_depth: tl.tensor | None = None  # and no later than here


@triton.jit
def load_requests(batch: Batch, number: tl.tensor, PACKED: tl.constexpr, SCHEDULE: tl.constexpr) -> Request:
    """Requests past the batch, and those of other sub-batches, come back with no rows."""
    exists = number < batch.size
    first_row = tl.load(batch.row_offsets + number, exists, 0).to(tl.int32)
    tokens = tl.load(batch.row_offsets + number + 1, exists, 0).to(tl.int32) - first_row
    keys = tl.load(batch.key_extents + number, exists, 0).to(tl.int32)
    first_key = keys * 0
    if PACKED:
        first_key, keys = keys, tl.load(batch.key_extents + number + 1, exists, 0).to(tl.int32) - keys
    tokens = tl.where((tokens >= SCHEDULE.min_tokens) & (tokens <= SCHEDULE.max_tokens), tokens, 0)
    return trim_padding(Request(number, first_row, tokens, tokens, first_key, keys), batch.lengths, exists)


@triton.jit
def row_tiles(request: Request, band: Band, TILING: tl.constexpr, halves: tl.tensor = 0) -> tl.tensor:
    _, tiles = token_tiles(request, band, TILING, halves)
    return tiles * (TILING.kv_heads * tile_shape(request, TILING).blocks_per_group)


@triton.jit
def emit(sub_batch: SubBatch, index: tl.tensor, item: Item, live: tl.tensor) -> None:
    store_records(sub_batch.queue.items, index, item, live)
    if sub_batch.partials is not None:
        tl.store(sub_batch.partials.arrivals + item.slot, 0, live & (item.splits > 1))
