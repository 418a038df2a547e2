"""Batch invariance: the arithmetic that gives a row the same bits in both tiers, whichever programs take its keys.

Keys go in segments at fixed positions. Each segment has an online softmax of its own, over its key tiles from last to
first, and the segments are then added from last to first too. These kernels are compiled without fused multiply-adds,
but for the one that `exponentiate` spells out.
"""

import triton
import triton.language as tl

from weft_attn.kernels.steps.softmax import Softmax
from weft_attn.kernels.steps.split_k import Partials, at_outputs


@triton.jit
def store_segment(
    partials: Partials, offset: tl.tensor, live: tl.tensor, column: tl.tensor, softmax: Softmax, WIDTH: tl.constexpr
) -> None:
    """It is not normalised, so it has the bits that it would have had in registers."""
    tl.store(at_outputs(partials, offset, column, WIDTH), softmax.acc, live[:, None] & (column < WIDTH)[None, :])
    tl.store(partials.lses + 2 * offset, softmax.row_max, live)
    tl.store(partials.lses + 2 * offset + 1, softmax.row_sum, live)


@triton.jit
def load_segment(
    partials: Partials, offset: tl.tensor, live: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> Softmax:
    """Rows that are not live come back empty."""
    wanted = live[:, None] & (column < WIDTH)[None, :]
    return Softmax(
        tl.load(partials.lses + 2 * offset, live, -float("inf"), cache_modifier=".cg"),
        tl.load(partials.lses + 2 * offset + 1, live, 0.0, cache_modifier=".cg"),
        tl.load(at_outputs(partials, offset, column, WIDTH), wanted, 0.0, cache_modifier=".cg"),
    )
