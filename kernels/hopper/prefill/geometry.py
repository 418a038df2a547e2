"""The tiles of the Hopper prefill kernel, as shared memory and registers allow them. This needs no Gluon."""

import functools
import math
from dataclasses import dataclass, replace

from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.formats import CacheFormat
from weft_attn.kernels.tiles.views import padded_width

ROWS, MAX_KEYS = 128, 128
_SHARED_MEMORY = 227 * 1024
_BOOKKEEPING = 3 * 1024  # the item pipeline, barriers and the compiler's scratch
_HELD_COLUMNS = 128
_NARROWEST_BITS = 256  # of a row of a product's operand


@dataclass(frozen=True)
class Geometry:
    """A row of q or K is cut in two. The first columns of q are held in registers, and the rest in shared memory."""

    keys: int
    held: int
    rest: int
    values: int
    value_rest: int  # V is cut in two only to spare a head of 72 to 96 its padding
    q_bytes: int  # of an element; q and K are multiplied in this size, and the weights and V always in 16 bits
    k_bits: int  # of an element in the cache
    v_bits: int
    rotates: bool  # q, by a matrix of 64 rows for each 64 columns
    staged: bool = False  # there is room for the output to leave through TMA, or for a consumer to hand over its sums
    stages: int = 2  # of a pipeline from a loader to the consumers. Those to and from a dequantiser have two

    @property
    def columns(self) -> int:
        return self.held + self.rest

    @property
    def out_columns(self) -> int:
        return padded_width(self.values + self.value_rest)

    @property
    def dequantises_k(self) -> bool:
        return self.k_bits < 8 * self.q_bytes

    @property
    def dequantises_v(self) -> bool:
        return self.v_bits < 16

    @property
    def overlapped_rows(self) -> int:
        """Of a thread's two, those whose exponents take no longer than PV. A dequantiser competes with them."""
        if self.q_bytes == 1:
            return 2 * (self.values >= 128)
        return 0 if self.dequantises_v else self.values // 128

    @property
    def shared_memory(self) -> int:
        """The rest of q is in use while the next item's arrives, so it has two stages."""
        row = (self.held + 2 * self.rest) * self.q_bytes + 2 * self.out_columns * self.staged
        values = self.values + self.value_rest
        k = self.columns * (2 * (16 + self.k_bits) if self.dequantises_k else self.stages * self.k_bits)
        v = values * (2 * (16 + self.v_bits) if self.dequantises_v else self.stages * self.v_bits)
        key = (k + v + (self.columns + values) * (self.v_bits == 4)) // 8  # with a bit a column for 4-bit codes' scales
        return ROWS * row + self.keys * key + 128 * self.columns * self.rotates + _BOOKKEEPING

    def for_tiling(self, tiling: Tiling) -> "Geometry":
        """The consumers of a low tile each score half of its keys, so their registers allow it twice as many."""
        return replace(self, keys=tiling.keys) if tiling.rows < ROWS else self


@dataclass(frozen=True)
class Variant:
    """All that the kernel's warps know at compile time, beside the problem's options."""

    tiling: Tiling
    geometry: Geometry
    page_size: int | None
    dense: bool
    starts_late: bool  # an item's keys may start anywhere
    stream_k: bool  # each program follows its own items
    shared: bool  # the items are those of shared prefixes,
    some_shared: bool  # or only a program's first ones are
    from_scratch: bool  # the launch before has dequantised the keys, and started the timer

    @property
    def splits_keys(self) -> bool:
        """Whether a tile is so low that both consumers take all its rows, each against half of every key tile."""
        return self.tiling.rows < ROWS

    @property
    def takes_turns(self) -> bool:
        """At the tensor cores. Low tiles leave those time to spare, and a dequantiser needs the barriers."""
        return not (self.splits_keys or self.geometry.dequantises_v)

    @property
    def keeps_row_max(self) -> bool:
        """Through unmasked tiles. In FP8 instructions limit a full tile, and a rounded q hides the error this adds."""
        return self.geometry.q_bytes == 1 and not self.splits_keys

    @property
    def boxes_rows(self) -> bool:
        """Whether a warpgroup's rows of q and out are a box for TMA, whose sides Triton wants in powers of two."""
        return not self.shared and ROWS // 2 % self.tiling.heads == 0

    @property
    def run(self) -> int:
        """The keys of one copy, which never crosses a page."""
        return math.gcd(self.page_size or 0, self.geometry.keys)


@functools.cache
def choose_geometry(head_dim: int, value_dim: int, q_bytes: int, k: CacheFormat, v: CacheFormat) -> Geometry:
    """The longest key tile whose scores fit in registers beside the output, and whose stages fit in shared memory."""
    held = min(padded_width(head_dim, 64), _HELD_COLUMNS)
    rest = padded_width(head_dim - held, 64 if k.bits >= 8 else 128) if head_dim > held else 0
    values, value_rest = padded_width(value_dim, 64), 0
    if 64 < head_dim <= 96 and v.bits >= 8:  # TMA is slow to fill a wide box with zeros
        held, rest = 64, padded_width(head_dim - 64, _NARROWEST_BITS // k.bits)
    if 64 < value_dim <= 96 and v.bits >= 8:
        values, value_rest = 64, padded_width(value_dim - 64, _NARROWEST_BITS // v.bits)
    keys = MAX_KEYS if values <= 128 else MAX_KEYS // 2
    geometry = Geometry(keys, held, rest, values, value_rest, q_bytes, k.bits, v.bits, k.rotates)
    while geometry.shared_memory > _SHARED_MEMORY:
        geometry = replace(geometry, keys=geometry.keys // 2)
    if (staged := replace(geometry, staged=True)).shared_memory <= _SHARED_MEMORY:
        geometry = staged
    deeper = replace(geometry, stages=3)  # it hides the many copies of small pages
    return deeper if deeper.shared_memory <= _SHARED_MEMORY and not geometry.dequantises_k else geometry
