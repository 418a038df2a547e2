"""The stand-alone combine: merges attention results that were computed over disjoint keys."""

import torch
import triton
import triton.language as tl

from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.epilogue import Result, clear_unowned, epilogue
from weft_attn.kernels.steps.softmax import Partial, add_partials, empty_softmax, to_base_2
from weft_attn.kernels.tiles.items import Rows
from weft_attn.kernels.tiles.views import View, row_starts, view

_ROWS, _SPLITS = tl.constexpr(4), tl.constexpr(4)


@Launcher
@triton.jit(do_not_specialize=["row_offsets", "splits", "requests", "tokens", "out_tokens"])
def _combine(
    outputs: View, lses: View, strides: tl.tuple, result: Result, timer: Timer | None, moved: tl.tensor,
    row_offsets: tl.tensor | None, splits: tl.tensor, requests: tl.tensor, tokens: tl.tensor, out_tokens: tl.tensor,
    HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """A program merges `_ROWS` rows of one request. `outputs` and `lses` view the first split."""
    if timer is not None and tl.program_id(0) == 0:
        start_timer(timer, clock(), True, Cost(moved, 0.0))
    programs_per_request = tl.num_programs(0) // requests
    request = tl.program_id(0) // programs_per_request
    row = (tl.program_id(0) % programs_per_request).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    first_row, queries = request * 0, tokens
    if row_offsets is not None:
        first_row = tl.load(row_offsets + request)
        queries = tl.load(row_offsets + request + 1) - first_row
        clear_unowned(result, tl.load(row_offsets), tl.load(row_offsets + requests), out_tokens, HEADS)
    rows = Rows(request, first_row, row // HEADS, row % HEADS, row // HEADS < queries)

    column = tl.arange(0, outputs.padded).to(tl.int64)[None, None, :]
    first_output = row_starts(outputs, request, rows.token, rows.head)[None, :, None] + column * outputs.strides[3]
    first_lse = row_starts(lses, request, rows.token, rows.head)[None, :]
    softmax = empty_softmax(_ROWS, outputs.padded)
    for first_split in range(0, splits, _SPLITS):
        split = (first_split + tl.arange(0, _SPLITS)).to(tl.int64)[:, None]
        live = rows.live[None, :] & (split < splits)
        lse = tl.load(first_lse + split * strides[1], live, -float("inf"))
        out = tl.load(first_output + split[:, :, None] * strides[0], live[:, :, None] & (column < outputs.width), 0)
        softmax = add_partials(softmax, Partial(out.to(tl.float32), to_base_2(lse), 1.0))
    epilogue(result, rows, softmax)
    stop_timer(timer)


def combine(
    outputs: torch.Tensor, lses: torch.Tensor, result: Result, row_offsets: torch.Tensor | None, timer: Timer | None
) -> None:
    """Merge [splits, batch, tokens, heads, dim] outputs; with `row_offsets`, into packed rows."""
    splits, requests, tokens, heads, _ = outputs.shape
    _combine(
        requests * max(1, -(-tokens * heads // _ROWS.value)),
        view(outputs[0]), view(lses[0, ..., None]), (outputs.stride(0), lses.stride(0)), result,
        timer, float(outputs.nbytes + result.out.base.nbytes),
        row_offsets, splits, requests, tokens, result.out.base.shape[-3], heads,
    )  # fmt: skip
