"""How a backward program finds its request from its index alone."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.tiles.items import Lengths, Request, trim_padding


class Layout(NamedTuple):
    """Where requests lie. A dense batch has no offsets."""

    row_offsets: Any
    key_offsets: Any
    query_lengths: Any
    key_lengths: Any


@triton.jit
def _extent(offsets: tl.tensor | None, number: tl.tensor, whole: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, count = number * 0, whole
    if offsets is not None:
        first = tl.load(offsets + number).to(tl.int32)
        count = tl.load(offsets + number + 1).to(tl.int32) - first
    return first, count


@triton.jit
def load_request(layout: Layout, q_tokens: tl.tensor, k_tokens: tl.tensor, number: tl.tensor) -> Request:
    """Given the token axes of q and k. Padding has no gradient, so its rows are left out."""
    first_row, tokens = _extent(layout.row_offsets, number, q_tokens)
    first_key, keys = _extent(layout.key_offsets, number, k_tokens)
    padded = Request(number, first_row, tokens, tokens, first_key, keys)
    request = trim_padding(padded, Lengths(layout.query_lengths, layout.key_lengths), True)
    return Request(number, first_row, request.queries, request.queries, first_key, request.keys)


@triton.jit
def find_tile(
    offsets: tl.tensor | None, requests: tl.tensor, length: tl.tensor, index: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The request that a batch's `index`-th tile of SIZE tokens is for, and its index there. It may lie outside.

    Packed request b's tiles start at `offsets[b] // SIZE + b`, which leaves each request room enough.
    """
    if offsets is None:
        number, tile = index // tl.cdiv(length, SIZE), index % tl.cdiv(length, SIZE)
    else:
        number, beyond = index * 0, requests
        while beyond - number > 1:
            middle = (number + beyond) // 2
            reached = tl.load(offsets + middle) // SIZE + middle <= index
            number, beyond = tl.where(reached, middle, number), tl.where(reached, beyond, middle)
        tile = index - number - tl.load(offsets + number).to(tl.int32) // SIZE
    return number, tile


@triton.jit
def first_tile(offsets: tl.tensor | None, length: tl.tensor, number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The index at which `find_tile` finds a request's first tile."""
    return (
        number * tl.cdiv(length, SIZE) if offsets is None else tl.load(offsets + number).to(tl.int32) // SIZE + number
    )
