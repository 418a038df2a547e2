"""The epilogue of every row: add its sink, normalise, and store the output and the log-sum-exp."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.steps.softmax import Softmax, add_sink, normalise, to_base_e
from weft_attn.kernels.tiles.items import REFUSED, Rows, at_rows
from weft_attn.kernels.tiles.views import Table, View, load_head_scale, store_rows

_CLEAR_ROWS = tl.constexpr(8)


class Result(NamedTuple):
    out: View
    lse: View | None  # float32, one element wide
    sinks: Any  # [heads], contiguous, or None
    gain: float | None = None  # multiplies the output: dropout's rescaling, and the scales that the host knows
    out_scale: Table | None = None  # by head; divides it
    seal: None = None  # Triton 3.6 loses constants in nested tuples, unless the outer one ends in a constant


@triton.jit
def finalise(result: Result, rows: Rows, softmax: Softmax) -> tl.tensor:
    """Store the rows' log-sum-exps and return their outputs. Sinks join here alone, and so count once."""
    if result.sinks is not None:
        softmax = add_sink(softmax, tl.load(result.sinks + rows.head, rows.live, 0))
    out, lse = normalise(softmax)
    if result.lse is not None:
        tl.store(at_rows(result.lse, rows), to_base_e(lse), rows.live)
    if result.gain is not None:
        out *= result.gain
    if result.out_scale is not None:
        out /= load_head_scale(result.out_scale, rows.head, rows.live)[:, None]
    return out


@triton.jit
def store_output(result: Result, rows: Rows, column: tl.tensor, out: tl.tensor) -> None:
    store_rows(result.out, at_rows(result.out, rows), column, out, rows.live)


@triton.jit
def epilogue(result: Result, rows: Rows, softmax: Softmax) -> None:
    store_output(result, rows, tl.arange(0, result.out.padded), finalise(result, rows, softmax))


@triton.jit
def clear_unowned(
    result: Result, owned_begin: tl.tensor, owned_end: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr,
    lane: tl.tensor | None = None, column: tl.tensor | None = None,
) -> None:  # fmt: skip
    """Packed rows that no request owns, such as a graph's padding, see no key. All programs share the job.

    If the planner has refused the batch, every row is unowned and gets NaN. Gluon has to number a tile's rows and
    columns itself, in a layout.
    """
    if lane is None or column is None:
        lane, column = tl.arange(0, _CLEAR_ROWS), tl.arange(0, result.out.padded)
    owned, program = owned_end - owned_begin, tl.program_id(0)
    count = (tokens - owned) * HEADS
    for start in range(program.to(tl.int64) * lane.shape[0], count, tl.num_programs(0) * lane.shape[0]):
        row = start + lane
        token = tl.where(row // HEADS < owned_begin, row // HEADS, row // HEADS + owned)
        rows = Rows(program * 0, program * 0, token, row % HEADS, row < count)
        zeros, filler = (lane * 0).to(tl.float32), tl.where(owned_end == REFUSED, float("nan"), 0.0)
        empty = Softmax(
            zeros - float("inf"), zeros + filler, zeros[:, None].broadcast_to(lane.shape[0], column.shape[0])
        )
        store_output(result, rows, column, finalise(result, rows, empty))
