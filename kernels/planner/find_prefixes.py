"""Finds the groups of requests whose leading pages are equal, in two launches of one program a request.

First each request picks the depth at which sharing saves it most, and checks its pages against the first request
that meets it there. Then those that picked alike form a group, as deep as all of them agree. So a request is in one
group at most, and where prefixes nest, that is the one that pays best. A group lies within one block of requests.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.planner.schedule import BLOCK, Batch, Findings, Schedule, load_requests
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Cost, Timer, start_timer
from weft_attn.kernels.steps.keys import request_pages
from weft_attn.kernels.tiles.band import Band, visible_keys
from weft_attn.kernels.tiles.items import Lengths, Request, load_records, store_records

SHORTEST = tl.constexpr(256)  # prefix, in keys
_LEVELS, _LEVELS_AT_ONCE = tl.constexpr(32), tl.constexpr(4)
_PAGES_AT_ONCE = tl.constexpr(1024)


class Match(NamedTuple):
    label: tl.tensor  # names a level and the first request there; 0 if there is none
    keys: tl.tensor  # in common with that request


class Group(NamedTuple):
    """All zero for a request that shares nothing."""

    keys: tl.tensor  # in common, in whole tiles
    tokens: tl.tensor  # of all members
    leader: tl.tensor  # the first member
    rank: tl.tensor  # the tokens of the members before this one


MATCH_SIZE, GROUP_SIZE = tl.constexpr(len(Match._fields)), tl.constexpr(len(Group._fields))


@triton.jit
def _depth(level: tl.tensor) -> tl.tensor:
    """256, 384, 512, 768 and so on: close enough that a pair one level down does not beat a large group."""
    return ((level & 1) * (SHORTEST // 2) + SHORTEST) << (level >> 1)


@triton.jit
def _reach(request: Request, band: Band, SCHEDULE: tl.constexpr) -> tl.tensor:
    """The leading keys that all its tokens see. Pages outside them may be padding or freed, and are never compared."""
    lo, _ = visible_keys(band, request.tokens - 1, request.queries, request.keys)
    _, hi = visible_keys(band, request.tokens * 0, request.queries, request.keys)
    return tl.where((request.tokens > 0) & (2 * request.tokens <= SCHEDULE.shared.tokens) & (lo == 0), hi, 0)


@triton.jit
def _best_level(
    own: tl.tensor, others: tl.tensor, reach: tl.tensor, numbers: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Probe one page a level. `own` and `others` point at rows of the page table; returns the label."""
    label, best, first_level = tl.full([], 0, tl.int32), tl.full([], 0.0, tl.float32), 0
    while tl.sum((reach > 0).to(tl.int32)) > 1 and first_level < _LEVELS:
        level = first_level + tl.arange(0, _LEVELS_AT_ONCE)
        entry, live = (_depth(level) - 1) // PAGE_SIZE, _depth(level)[:, None] <= reach[None, :]
        mine = tl.load(own + entry, _depth(level) <= tl.max(reach), 0)
        meets = live & (tl.load(others[None, :] + entry[:, None], live, 0) == mine[:, None])
        saved = _depth(level) * (1.0 - 1.0 / tl.maximum(tl.sum(meets.to(tl.float32), 1), 1.0))
        labels = tl.min(tl.where(meets, numbers[None, :] % BLOCK, BLOCK), 1) * _LEVELS + level + 1
        label = tl.where(tl.max(saved) > best, tl.max(tl.where(saved == tl.max(saved), labels, 0)), label)
        best, first_level = tl.maximum(best, tl.max(saved)), first_level + _LEVELS_AT_ONCE
        reach = tl.where(tl.min(meets.to(tl.int32), 0) != 0, reach, 0)
    return label


@triton.jit
def _common_keys(own: tl.tensor, other: tl.tensor, max_keys: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    pages, start = tl.cdiv(max_keys, PAGE_SIZE), 0
    while start < pages:
        entry = start + tl.arange(0, _PAGES_AT_ONCE)
        differs = tl.load(own + entry, entry < pages, 0) != tl.load(other + entry, entry < pages, 0)
        pages, start = tl.min(tl.where(differs, entry, pages)), start + _PAGES_AT_ONCE
    return tl.minimum(pages * PAGE_SIZE, max_keys)


@Launcher
@triton.jit(do_not_specialize=["row_offsets", "key_lengths", "requests", "page_table", "table_stride", "max_members"])
def _match_prefixes(
    row_offsets: tl.tensor, key_lengths: tl.tensor, requests: tl.tensor, page_table: tl.tensor,
    table_stride: tl.tensor, max_members: tl.tensor, band: Band, findings: Findings, timer: Timer | None,
    PAGE_SIZE: tl.constexpr, SCHEDULE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The partial results can hold `max_members` tokens of members. The first requests get them."""
    now, number = begin_launch(DEPENDENT), tl.program_id(0)
    if timer is not None and number == 0:
        start_timer(timer, now, True, Cost(0.0, 0.0))
    batch, block = Batch(row_offsets, key_lengths, requests, number % BLOCK, Lengths()), number // BLOCK * BLOCK
    for start in range(0, number + 1, BLOCK):
        earlier = load_requests(batch, start + tl.arange(0, BLOCK), False, SCHEDULE)
        could_join = (earlier.number <= number) & (_reach(earlier, band, SCHEDULE) > 0)
        max_members -= tl.sum(tl.where(could_join, earlier.tokens, 0))

    others = load_requests(batch, block + tl.arange(0, BLOCK), False, SCHEDULE)
    own_reach = tl.where(max_members >= 0, _reach(load_requests(batch, number, False, SCHEDULE), band, SCHEDULE), 0)
    reach, row = tl.minimum(_reach(others, band, SCHEDULE), own_reach), request_pages(page_table, table_stride, number)
    label = _best_level(row, request_pages(page_table, table_stride, others.number), reach, others.number, PAGE_SIZE)
    keys = label * 0
    if label != 0:
        first = block + (label - 1) // _LEVELS
        max_keys = tl.max(tl.where(others.number == first, reach, 0))
        keys = _common_keys(row, request_pages(page_table, table_stride, first), max_keys, PAGE_SIZE)
        label = tl.where(keys >= _depth((label - 1) % _LEVELS), label, 0)  # or a page before the probed one differs
    store_records(findings.matches, number, Match(label, keys), number < requests)


@Launcher
@triton.jit(do_not_specialize=["row_offsets", "key_lengths", "requests"])
def _group_prefixes(
    row_offsets: tl.tensor, key_lengths: tl.tensor, requests: tl.tensor, findings: Findings,
    SCHEDULE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    begin_launch(DEPENDENT)
    KEYS: tl.constexpr = SCHEDULE.tiling.keys
    number, offset = tl.program_id(0), tl.arange(0, BLOCK)
    batch = Batch(row_offsets, key_lengths, requests, number % BLOCK, Lengths())
    others = load_requests(batch, number // BLOCK * BLOCK + offset, False, SCHEDULE)
    labels, keys = load_records(findings.matches, others.number, others.number < requests, MATCH_SIZE)
    label, _ = load_records(findings.matches, number, number < requests, MATCH_SIZE)

    saved = tl.sum(tl.where((labels != 0) & ((labels - 1) // _LEVELS != offset), keys, 0).to(tl.int64))
    joins = (labels == label) & (label != 0) & (saved >= SCHEDULE.min_saved_keys)
    joins &= tl.sum(joins.to(tl.int32)) > 1
    tokens = tl.sum(tl.where(joins, others.tokens, 0))
    group = Group(
        keys=tl.where(tokens > 0, tl.min(tl.where(joins, keys, tl.max(keys))) // KEYS * KEYS, 0),
        tokens=tokens,
        leader=tl.where(tokens > 0, tl.min(tl.where(joins, others.number, number)), 0),
        rank=tl.sum(tl.where(joins & (others.number < number), others.tokens, 0)),
    )
    store_records(findings.groups, number, group, number < requests)


def prepare(
    page_size: int, max_members: int, band: Band, schedule: Schedule, timer: Timer | None, dependent: bool
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Findings], None]:
    """The search starts the timer, which the planner stops."""
    match, group = _match_prefixes.prepare(dependent=dependent), _group_prefixes.prepare(dependent=dependent)

    def launch(offsets: torch.Tensor, key_lengths: torch.Tensor, page_table: torch.Tensor, findings: Findings) -> None:
        requests = offsets.shape[0] - 1
        match(
            requests or 1, offsets, key_lengths, requests, page_table, page_table.stride(0), max_members, band,
            findings, timer, page_size, schedule, dependent,
        )  # fmt: skip
        group(requests or 1, offsets, key_lengths, requests, findings, schedule, dependent)

    return launch
