"""Where the consumers split each tile's keys, the second hands its sums to the first as an item ends."""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, barriers, gl, jit, mbarrier
from weft_attn.kernels.hopper.prefill.pipeline import WG_ROWS
from weft_attn.kernels.steps.softmax import Softmax, add_softmax

_TILE = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # a product's layout meets no bank twice
_BY_ROW = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Handover(NamedTuple):
    row_max: Shared
    row_sum: Shared
    acc: Shared
    full: Shared
    empty: Shared


@jit
def make_handover(COLUMNS: gl.constexpr) -> Handover:
    return Handover(
        gl.allocate_shared_memory(gl.float32, [WG_ROWS], _BY_ROW),
        gl.allocate_shared_memory(gl.float32, [WG_ROWS], _BY_ROW),
        gl.allocate_shared_memory(gl.float32, [WG_ROWS, COLUMNS], _TILE),
        barriers(1, 1).index(0),
        barriers(1, 1).index(0),
    )


@jit
def give_sums(handover: Handover, ordinal: gl.tensor, softmax: Softmax) -> None:
    mbarrier.wait(handover.empty, (ordinal & 1) ^ 1)
    for field in gl.static_range(len(softmax)):
        handover[field].store(softmax[field])
    mbarrier.arrive(handover.full)


@jit
def take_sums(handover: Handover, ordinal: gl.tensor, softmax: Softmax) -> Softmax:
    """Returns those of both consumers."""
    BY_ROW: gl.constexpr = softmax.row_max.type.layout
    mbarrier.wait(handover.full, ordinal & 1)
    acc = handover.acc.load(softmax.acc.type.layout)
    other = Softmax(handover.row_max.load(BY_ROW), handover.row_sum.load(BY_ROW), acc)
    mbarrier.arrive(handover.empty)
    return add_softmax(softmax, other)
