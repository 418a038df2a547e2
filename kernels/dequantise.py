"""The launch that fills a prefill's scratch with the real values of a 4-bit cache."""

import triton
import triton.language as tl

from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, start_timer
from weft_attn.kernels.steps.cost import planned_cost
from weft_attn.kernels.steps.keys import Place, at_place, request_pages
from weft_attn.kernels.steps.planes import real_rows
from weft_attn.kernels.steps.scratch import KEY_TILE_SIZE, SCRATCH_KEYS, KeyTile, Scratch
from weft_attn.kernels.tiles.formats import has_nibbles
from weft_attn.kernels.tiles.items import Queue, load_records
from weft_attn.kernels.tiles.views import View, load_columns

_ELEMENTS = tl.constexpr(4096)  # of K or V, that a program holds at once


@triton.jit
def _copy_rows(
    view: View, target: tl.tensor, row: tl.tensor, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr
) -> None:
    if has_nibbles(view.encoding):
        values = real_rows(view, place, live, PAGE_SIZE)
    else:
        values = load_columns(view, at_place(view, place), live, 0, view.padded)
    column = tl.arange(0, view.padded)[None, :]
    tl.store(target + row[:, None] * view.width + column, values, live[:, None] & (column < view.width))


@Launcher
@triton.jit(do_not_specialize=["page_table", "table_stride"])
def dequantise_to_scratch(
    problem: Problem, scratch: Scratch, timer: Timer | None, page_table: tl.tensor, table_stride: tl.tensor,
    KV_HEADS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """It starts the timer of the prefill that follows."""
    PAGE_SIZE: tl.constexpr = problem.cache.page_size
    KEYS: tl.constexpr = min(_ELEMENTS // max(problem.cache.k.padded, problem.cache.v.padded), SCRATCH_KEYS)
    count, now = tl.load(scratch.count), begin_launch(DEPENDENT)
    if timer is not None and tl.program_id(0) == 0:
        start_timer(timer, now, count > 0, planned_cost(Queue(scratch.header, None), problem.rates))
    for index in range(tl.program_id(0), count * (SCRATCH_KEYS // KEYS * KV_HEADS), tl.num_programs(0)):
        first, head = index // KV_HEADS * KEYS, tl.cast(index % KV_HEADS, tl.int32)
        tile = KeyTile(*load_records(scratch.tiles, tl.cast(first // SCRATCH_KEYS, tl.int32), True, KEY_TILE_SIZE))
        key = tile.start + first % SCRATCH_KEYS + tl.arange(0, KEYS)
        live = (key >= tile.begin) & (key < tile.end)
        page = tl.load(request_pages(page_table, table_stride, tile.request) + key // PAGE_SIZE, live, 0)
        place, row = Place(page, head * 0, head, key % PAGE_SIZE), (tl.arange(0, KEYS) + first) * KV_HEADS + head
        _copy_rows(problem.cache.k, scratch.k, row, place, live, PAGE_SIZE)
        _copy_rows(problem.cache.v, scratch.v, row, place, live, PAGE_SIZE)
