"""Where one launch takes a mixed batch, decodes go between the prefills' items, and memory is busy while they multiply.

Some decodes stay at the end, to fill the SMs that are free before the last prefill ends.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Mix(NamedTuple):
    """In items."""

    prefills: tl.tensor
    between: tl.tensor  # the decodes that are spread evenly over those


@triton.jit
def choose_mix(
    prefills: tl.tensor, longest: tl.tensor, decodes: tl.tensor, length: tl.tensor, SMS: tl.constexpr
) -> Mix:
    """`longest` is a prefill's item, and `length` that of all decodes. An SM is free for half of the first."""
    last = 0.5 * SMS * longest / tl.maximum(length, 1.0)
    return Mix(prefills, (decodes * tl.maximum(1.0 - last, 0.0)).to(tl.int64))


@triton.jit
def interleave(mix: Mix, rank: tl.tensor, is_decode: tl.tensor) -> tl.tensor:
    """The place in the queue of an item that has `rank` of its own kind before it."""
    prefills_before = tl.minimum(
        tl.cdiv((rank + 1).to(tl.int64) * mix.prefills, tl.maximum(mix.between, 1)), mix.prefills
    )
    decodes_before = rank * mix.between // tl.maximum(mix.prefills, 1)
    return rank + tl.where(is_decode, prefills_before, decodes_before).to(tl.int32)
