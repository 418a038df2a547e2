"""The positions of each row's k highest scores, in two passes over the row and with no sort.

A program's registers have room for twice k scores. The first pass folds the row onto them, and keeps each place's
highest. A floor that k of those reach is one that at least k of the row reach, and seldom many more. The second pass
gathers the scores that reach it, and among those the exact floor is found. If they overflow the room, the ones that fit
give a higher floor, and the pass is repeated.

A score is joined with its position into a rank, so no two are equal, and a tie goes to the later key.
"""

import torch
import triton
import triton.language as tl

from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Timer, stop_timer

MAX_K = 4096
_WARPS = 8
_POSITION_BITS, _POSITION_MASK = tl.constexpr(31), tl.constexpr(2**31 - 1)


def room(k: int) -> int:
    """The ranks that a row's program holds, in registers and in its scratch memory."""
    return 2 * triton.next_power_of_2(k)


@triton.jit
def _ranks(row: tl.tensor, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Positive integers in the order of the scores, and 0 past the row's end."""
    bits = tl.load(row + position, position < length, 0.0).to(tl.int32, bitcast=True)
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) + (1 << 31)
    return tl.where(position < length, ordered << _POSITION_BITS | position + 1, 0)


@triton.jit
def _floor(ranks: tl.tensor, FEWEST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """A value that so many of the ranks reach, found bit by bit from the highest."""
    floor, bit = tl.full([], 0, tl.int64), tl.full([], 1 << 62, tl.int64)
    reaching = tl.full([], MOST + 1, tl.int32)
    while (reaching > MOST) & (bit > 0):
        count = tl.sum(tl.sum((ranks >= floor + bit).to(tl.int32), 0), 0)
        floor, reaching = tl.where(count >= FEWEST, floor + bit, floor), tl.where(count >= FEWEST, count, reaching)
        bit >>= 1
    return floor


@triton.jit
def _number(chosen: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Consecutive numbers for the chosen, and their count. A column is a thread's, so only its total is exchanged."""
    ones = chosen.to(tl.int32)
    totals = tl.sum(ones, 0)
    return (tl.cumsum(totals, 0) - totals)[None, :] + tl.cumsum(ones, 0) - 1, tl.sum(totals, 0)


@Launcher
@triton.jit(do_not_specialize=["scores", "width", "lengths", "scratch", "lists", "list_stride"])
def _index_top_k(
    scores: tl.tensor, width: tl.tensor, lengths: tl.tensor, scratch: tl.tensor, lists: tl.tensor,
    list_stride: tl.tensor, timer: Timer | None, K: tl.constexpr, ROOM: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, gathered, out = scores + token * width, scratch + token * ROOM, lists + token * list_stride
    length = tl.minimum(tl.load(lengths + token), width)
    place = tl.arange(0, ROOM // THREADS)[:, None] * THREADS + tl.arange(0, THREADS)[None, :]
    if length <= K:
        tl.store(out + place, tl.where(place < length, place, -1), place < K)
    else:
        held = _ranks(row, place, length)
        for start in range(ROOM, length, ROOM):
            held = tl.maximum(held, _ranks(row, place + start, length))
        candidates = length
        while candidates > ROOM:
            floor, candidates = _floor(held, K, K + K // 8), candidates * 0
            for start in range(0, length, ROOM):
                ranks = _ranks(row, place + start, length)
                number, count = _number(ranks >= floor)
                tl.store(gathered + candidates + number, ranks, (ranks >= floor) & (candidates + number < ROOM))
                candidates += count
            tl.debug_barrier()
            held = tl.load(gathered + place, place < candidates, 0)
            tl.debug_barrier()
        chosen = held >= _floor(held, K, K)
        number, _ = _number(chosen)
        tl.store(out + number, (held & _POSITION_MASK).to(tl.int32) - 1, chosen)
    stop_timer(timer)


def select_top_k(scores: torch.Tensor, lengths: torch.Tensor, lists: torch.Tensor, timer: Timer | None = None) -> None:
    """A row no longer than its list is not read: the list gets all its positions, and then -1."""
    tokens, k = lists.shape
    scratch = torch.empty(tokens, room(k), dtype=torch.int64, device=scores.device)
    threads = min(32 * _WARPS, room(k))
    _index_top_k(
        tokens, scores, scores.shape[1], lengths, scratch, lists, lists.stride(0), timer, k, room(k), threads,
        num_warps=_WARPS,
    )  # fmt: skip
