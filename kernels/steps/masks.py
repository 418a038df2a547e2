"""Which keys a row sees: a span of them, from the band and the caller's spans, less those that tables hide."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.steps.softmax import to_base_2
from weft_attn.kernels.tiles.band import Band, visible_keys
from weft_attn.kernels.tiles.items import Item, Rows, at_rows, row_entries
from weft_attn.kernels.tiles.views import Table


class Masking(NamedTuple):
    """Tables are indexed by [request, head, query, key]. An option that is None is compiled out."""

    band: Band
    span_starts: Table | None  # these two are indexed like q
    span_ends: Table | None
    allowed: Table | None
    allowed_bits: Table | None  # int32 words of 32 keys, the first in the lowest bit
    bias: Table | None  # added to scores; it is here because -inf hides a key
    has_tables: tl.constexpr  # any of the last three is set


@triton.jit
def _narrow(masking: Masking, item: Item, rows: Rows, lo: tl.tensor, hi: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if masking.span_starts is not None:
        start = tl.load(at_rows(masking.span_starts, rows), rows.live, 0)
        end = tl.load(at_rows(masking.span_ends, rows), rows.live, 0)
        lo = tl.maximum(lo, tl.minimum(start, item.keys)).to(tl.int32)
        hi = tl.minimum(hi, tl.maximum(end, 0)).to(tl.int32)
    return lo, tl.where(rows.token < item.queries, hi, 0)


@triton.jit
def row_spans(masking: Masking, item: Item, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    """Of the item's keys, each row may see [lo, hi)."""
    lo, hi = visible_keys(masking.band, rows.token, item.queries, item.keys)
    return _narrow(masking, item, rows, tl.maximum(lo, item.begin), tl.minimum(hi, item.end))


@triton.jit
def leading_spans(masking: Masking, item: Item, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    """The same for the band's leading keys, which lie in no item's range and go to each tile's first split."""
    lo, hi = visible_keys(masking.band, rows.token, item.queries, item.keys)
    hi = tl.where(item.slot == item.first_slot, tl.minimum(hi, masking.band.leading), 0)
    return _narrow(masking, item, rows, lo * 0, hi)


@triton.jit
def within(key: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> tl.tensor:
    """For each (row, key), whether the key lies in the row's span."""
    return (key[None, :] >= lo[:, None]) & (key[None, :] < hi[:, None])


@triton.jit
def _load_entries(table: Table, rows: Rows, column: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(row_entries(table, rows)[:, None] + column.to(tl.int64)[None, :] * table.strides[3], wanted, 0)


@triton.jit
def read_tables(masking: Masking, rows: Rows, key: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each (row, key) of a tile, whether every table allows it, and its bias."""
    wanted = rows.live[:, None] & live[None, :]
    allowed, bias = wanted, 0.0
    if masking.allowed is not None:
        allowed &= _load_entries(masking.allowed, rows, key, wanted) != 0
    if masking.allowed_bits is not None:
        allowed &= (_load_entries(masking.allowed_bits, rows, key >> 5, wanted) >> (key & 31)[None, :] & 1) != 0
    if masking.bias is not None:
        bias = _load_entries(masking.bias, rows, key, wanted).to(tl.float32)
        allowed &= bias != -float("inf")
    return allowed, bias


@triton.jit
def apply_tables(masking: Masking, scores: tl.tensor, allowed: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.where(allowed, scores if masking.bias is None else scores + to_base_2(bias), -float("inf"))
