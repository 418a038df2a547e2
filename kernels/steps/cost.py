"""What an attention launch has to move and compute. It follows from the lengths and the band, whatever masks hide."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.runtime.timer import Cost
from weft_attn.kernels.tiles.band import Band, diagonal
from weft_attn.kernels.tiles.items import COUNTS, SAVED_KEYS, Queue, Request, key_range
from weft_attn.kernels.tiles.lists import Lists, list_length


class Rates(NamedTuple):
    """The cost of one of each of the `Counts`, over all heads. In a dense batch, also over all requests."""

    token_bytes: float
    key_bytes: float
    pair_flops: float


class Counts(NamedTuple):
    """In float32, since the pairs can pass 2**31."""

    tokens: tl.tensor
    keys: tl.tensor
    pairs: tl.tensor  # of a query and a key that it sees


@triton.jit
def _pairs_before(start: tl.tensor, request: Request) -> tl.tensor:
    """The pairs left of a diagonal from key `start`: a trapezium, and whole rows once it has left the keys."""
    first = tl.minimum(tl.maximum(start, 0), request.keys)
    last = tl.minimum(tl.maximum(start + request.queries, 0), request.keys)
    whole = tl.minimum(tl.maximum(start + request.queries - request.keys, 0), request.queries)
    return (last - first).to(tl.float32) * (first + last - 1) * 0.5 + whole.to(tl.float32) * request.keys


@triton.jit
def count_work(request: Request, band: Band) -> Counts:
    zero = request.keys * 0
    centre = diagonal(band, zero, request.queries, request.keys)
    pairs = _pairs_before(request.keys if band.right is None else centre + band.right + 1, request)
    if band.left is not None:
        pairs -= _pairs_before(centre - band.left, request)
    begin, end = key_range(request, band, zero, request.queries)
    return Counts(request.queries.to(tl.float32), (end - begin).to(tl.float32), pairs)


@triton.jit
def store_counts(header: tl.tensor, counts: Counts) -> None:
    for field in tl.static_range(3):
        tl.store(header + COUNTS + field, tl.cast(counts[field], tl.int32, bitcast=True))


@triton.jit
def _cost(counts: Counts, rates: Rates) -> Cost:
    return Cost(counts.tokens * rates.token_bytes + counts.keys * rates.key_bytes, counts.pairs * rates.pair_flops)


@triton.jit
def planned_cost(queue: Queue, rates: Rates) -> Cost:
    fields: tl.tuple = ()
    for field in tl.static_range(3):
        fields += (tl.load(queue.header + COUNTS + field).to(tl.float32, bitcast=True),)
    return _cost(Counts(*fields), rates)


@triton.jit
def saved_bytes(queue: Queue, rates: Rates) -> tl.tensor:
    return tl.load(queue.header + SAVED_KEYS).to(tl.float32, bitcast=True) * rates.key_bytes


@triton.jit
def listed_cost(lists: Lists, tokens: tl.tensor, lane: tl.tensor, rates: Rates) -> Cost:
    """A row counts once for each list that holds it. `lane` numbers the tokens that are read at a time."""
    keys = (lane * 0).to(tl.float32)
    for first in range(0, tokens, lane.shape[0]):
        keys += list_length(lists, first + lane, first + lane < tokens).to(tl.float32)
    pairs = tl.sum(keys, 0)
    return _cost(Counts(tokens.to(tl.float32), pairs, pairs), rates)


@triton.jit
def dense_cost(queries: tl.tensor, keys: tl.tensor, band: Band, rates: Rates) -> Cost:
    return _cost(count_work(Request(keys * 0, keys * 0, queries, queries, keys * 0, keys), band), rates)
