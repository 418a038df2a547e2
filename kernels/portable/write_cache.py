"""The cache writer: stores new keys and values in their slots, quantised if the cache is."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.portable.quantise import store_quantised
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Cost, Timer, count_launch, read_timer, stop_timer
from weft_attn.kernels.steps.keys import Place, at_place
from weft_attn.kernels.tiles.formats import has_nibbles, largest
from weft_attn.kernels.tiles.views import Table, View, load_columns, load_head_scale, row_starts, store_rows

_ELEMENTS = 1024  # per program: one 16-byte access a thread


class Copy(NamedTuple):
    """New rows of K or V and their cache, with at most one kind of scale."""

    rows: View
    cache: View
    scale: float | None
    scales: Table | None  # by head, to read; or by (page, token, head), to fill
    seal: None = None  # as in `Result`


@triton.jit
def _load(copy: Copy, token: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    return load_columns(copy.rows, row_starts(copy.rows, token * 0, token, head), live, 0, copy.rows.padded)


@triton.jit
def _store(copy: Copy, rows: tl.tensor, place: Place, live: tl.tensor, PAGE_SIZE: tl.constexpr) -> None:
    if copy.scale is not None:
        rows = tl.div_rn(rows.to(tl.float32), copy.scale)
    elif copy.scales is not None:
        rows = rows.to(tl.float32)
        if len(copy.scales.strides) == 1:
            scale = load_head_scale(copy.scales, place.head, live)
        else:  # the largest finite element gets the largest code
            amax = tl.max(tl.where(tl.abs(rows) < float("inf"), tl.abs(rows), 0.0), 1)
            scale = tl.div_rn(tl.maximum(amax, 1e-30), largest(copy.cache.encoding))
            tl.store(at_place(copy.scales, place), scale, live)
        rows = tl.div_rn(rows, scale[:, None])
    if has_nibbles(copy.cache.encoding):
        store_quantised(copy.cache, rows.to(tl.float32), place, live, PAGE_SIZE)
    else:
        store_rows(copy.cache, at_place(copy.cache, place), tl.arange(0, copy.rows.padded), rows, live)


@Launcher
@triton.jit(do_not_specialize=["slots", "tokens"])
def _write_cache(
    k: Copy, v: Copy, slots: tl.tensor, tokens: tl.tensor, timer: Timer | None, moved: tl.tensor,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    now = begin_launch(DEPENDENT)
    if timer is not None:  # before any load is awaited, or another program may have ended
        reading = read_timer(timer, tl.program_id(0) == 0)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // HEADS, row % HEADS
    slot = tl.load(slots + token, token < tokens, -1)
    keys, values = _load(k, token, head, token < tokens), _load(v, token, head, token < tokens)
    if timer is not None and tl.program_id(0) == 0:
        count_launch(timer, reading, now, True, Cost(moved, 0.0))
    place = Place(slot // PAGE_SIZE, slot * 0, head, slot % PAGE_SIZE)
    _store(k, keys, place, slot >= 0, PAGE_SIZE)
    _store(v, values, place, slot >= 0, PAGE_SIZE)
    stop_timer(timer)


def prepare(k: Copy, v: Copy, timer: Timer | None, dependent: bool) -> Callable[..., None]:
    """Tokens with a negative slot are skipped."""
    _, page_size, heads, _ = k.cache.base.shape
    rows = _ELEMENTS // max(k.rows.padded.value, v.rows.padded.value)
    moved = float(heads * sum(each.base.shape[-1] * each.base.itemsize for each in (*k[:2], *v[:2])))
    write = _write_cache.prepare(dependent=dependent)

    def launch(k: Copy, v: Copy, slots: torch.Tensor | int, tokens: int) -> None:
        write(-(-tokens * heads // rows), k, v, slots, tokens, timer, tokens * moved, page_size, heads, rows, dependent)

    return launch
