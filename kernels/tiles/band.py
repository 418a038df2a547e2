"""Causality and windows: the band of keys around the diagonal that each query may see."""

from typing import NamedTuple

import triton
import triton.language as tl


class Band(NamedTuple):
    """Keys visible on each side of the diagonal; None is unbounded, and causal attention has `right` 0."""

    left: int | None
    right: int | None
    leading: int | None  # this many first keys stay visible when the window has moved past them
    top_left: tl.constexpr  # the diagonal starts at the first key, instead of ending at the last


@triton.jit
def diagonal(band: Band, token: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The key on the diagonal of a request's `token`-th query."""
    return token if band.top_left else token + (keys - queries)


@triton.jit
def visible_keys(band: Band, token: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Beside leading keys, the query sees those in [lo, hi). Both bounds grow with `token`, and may cross."""
    centre = diagonal(band, token, queries, keys)
    lo = centre * 0
    hi = lo + keys
    if band.left is not None:
        lo = tl.maximum(lo, centre - band.left)
    if band.leading is not None:
        lo = tl.maximum(lo, band.leading)
    if band.right is not None:
        hi = tl.minimum(hi, centre + band.right + 1)
    return lo, hi
