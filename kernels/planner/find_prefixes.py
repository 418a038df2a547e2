"""Finds the tree of the prefixes that requests share, in two launches of one program a request.

First each request finds its parent: the first of the earlier requests that have the most leading pages in common with
it. Then it climbs the parents to meet each other request, which gives its place in the tree. A tree lies within one
block of requests.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.planner.schedule import BLOCK, Batch, Findings, Schedule, load_requests
from weft_attn.kernels.runtime.buffers import Pointer
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Cost, Timer, start_timer
from weft_attn.kernels.steps.keys import request_pages
from weft_attn.kernels.tiles.band import Band, visible_keys
from weft_attn.kernels.tiles.items import Lengths, Request, load_records, store_records

SHORTEST = tl.constexpr(256)  # prefix, in keys
_PROBES = tl.constexpr(4)
_PAGES_AT_ONCE = tl.constexpr(1024)
_ROOT = tl.constexpr(-1)


class Match(NamedTuple):
    parent: tl.tensor  # a request's number, or _ROOT
    keys: tl.tensor  # in common with it: no fewer than it has with its own parent
    tokens: tl.tensor  # of a request that could share, or else 0


class Node(NamedTuple):
    """A request's place in the tree, and the node at which it leaves its parent, unless an earlier request does too.

    Members are query tokens. They are numbered depth first, so those below any node are consecutive.
    """

    member: tl.tensor  # the request's first
    depth: tl.tensor  # the keys that it shares
    begin: tl.tensor  # the node's keys
    end: tl.tensor
    first_member: tl.tensor
    members: tl.tensor


MATCH_SIZE, NODE_SIZE = tl.constexpr(len(Match._fields)), tl.constexpr(len(Node._fields))


@triton.jit
def _reach(request: Request, band: Band, SCHEDULE: tl.constexpr) -> tl.tensor:
    """The leading keys that all its tokens see. Pages outside them may be padding or freed, and are never compared."""
    lo, _ = visible_keys(band, request.tokens - 1, request.queries, request.keys)
    _, hi = visible_keys(band, request.tokens * 0, request.queries, request.keys)
    return tl.where((request.tokens > 0) & (2 * request.tokens <= SCHEDULE.shared.tokens) & (lo == 0), hi, 0)


@triton.jit
def _probe(own: tl.tensor, others: tl.tensor, reach: tl.tensor, depth: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """For each (depth, other request), whether the pages just above that depth are equal."""
    entry, live = (depth - 1) // PAGE_SIZE, depth[:, None] <= reach[None, :]
    mine = tl.load(own + entry, depth <= tl.max(reach), 0)
    return (live & (tl.load(others[None, :] + entry[:, None], live, 0) == mine[:, None])).to(tl.int32)


@triton.jit
def _deepest(
    own: tl.tensor, others: tl.tensor, reach: tl.tensor, PAGE_SIZE: tl.constexpr, GRAIN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Bisect for the greatest depth at which a row of the page table meets `own`, and say which do."""
    depth = tl.full([], SHORTEST, tl.int32)
    reach *= tl.max(_probe(own, others, reach, depth + tl.arange(0, 1), PAGE_SIZE), 0)
    room = (tl.max(reach) - depth) // GRAIN
    while room > 0:
        step = tl.cdiv(room, _PROBES)
        depths = depth + tl.minimum((1 + tl.arange(0, _PROBES)) * step, room) * GRAIN
        met = tl.max(_probe(own, others, reach, depths, PAGE_SIZE) * depths[:, None], 0)
        depth = tl.maximum(tl.max(met), depth)
        reach = tl.where(met == tl.max(met), reach, 0)
        room = tl.minimum(step - 1, (tl.max(reach) - depth) // GRAIN)
    return depth, reach > 0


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
    batch, block = Batch(row_offsets, key_lengths, requests, number % BLOCK, Lengths(), 1), number // BLOCK * BLOCK
    for start in range(0, number + 1, BLOCK):
        earlier = load_requests(batch, start + tl.arange(0, BLOCK), False, SCHEDULE)
        could_join = (earlier.number <= number) & (_reach(earlier, band, SCHEDULE) > 0)
        max_members -= tl.sum(tl.where(could_join, earlier.tokens, 0))

    own = load_requests(batch, number, False, SCHEDULE)
    others = load_requests(batch, block + tl.arange(0, BLOCK), False, SCHEDULE)
    own_reach, row = (
        tl.where(max_members >= 0, _reach(own, band, SCHEDULE), 0),
        request_pages(page_table, table_stride, number),
    )
    reach = tl.where(others.number < number, tl.minimum(_reach(others, band, SCHEDULE), own_reach), 0)
    keys, meets = _deepest(
        row, request_pages(page_table, table_stride, others.number), reach, PAGE_SIZE, SCHEDULE.grain
    )
    parent = tl.min(tl.where(meets, others.number, number))
    found = parent < number
    if found:  # a page between the probed ones may differ
        found = _common_keys(row, request_pages(page_table, table_stride, parent), keys, PAGE_SIZE) == keys
    match = Match(tl.where(found, parent, _ROOT), tl.where(found, keys, 0), tl.where(own_reach > 0, own.tokens, 0))
    store_records(findings.matches, number, match, number < requests)


@triton.jit
def load_matches(findings: Findings, number: tl.tensor, exists: tl.tensor) -> Match:
    return Match(*load_records(findings.matches, number, exists, MATCH_SIZE))


@triton.jit
def _meet(findings: Findings, number: tl.tensor, others: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a request has in common with each other one, and whether that one comes first.

    Of two that climb to meet, the later takes a step. A parent comes first, and then its children, deepest first.
    """
    mine, theirs, common = others * 0 + number, others, tl.full([BLOCK], 2**31 - 1, tl.int32)
    my_rank = tl.full([BLOCK], -(2**62), tl.int64)
    their_rank = my_rank
    while tl.max((mine != theirs).to(tl.int32)) != 0:
        later, i_climb, they_climb = tl.maximum(mine, theirs), mine > theirs, theirs > mine
        step = load_matches(findings, later, mine != theirs)
        common = tl.where(mine != theirs, tl.minimum(common, step.keys), common)
        rank = later % BLOCK - step.keys.to(tl.int64) * BLOCK
        mine, my_rank = tl.where(i_climb, step.parent, mine), tl.where(i_climb, rank, my_rank)
        theirs, their_rank = tl.where(they_climb, step.parent, theirs), tl.where(they_climb, rank, their_rank)
    return common, their_rank < my_rank


@Launcher
@triton.jit(do_not_specialize=["requests"])
def _build_tree(requests: tl.tensor, findings: Findings, MIN_SAVED_KEYS: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    begin_launch(DEPENDENT)
    number = tl.program_id(0)
    block, zero = number // BLOCK * BLOCK, number * 0
    others = block + tl.arange(0, BLOCK)
    matches, node = load_matches(findings, others, others < requests), Node(zero, zero, zero, zero, zero, zero)
    if tl.sum(matches.keys.to(tl.int64)) >= max(MIN_SAVED_KEYS, 1):
        member, end = zero, load_matches(findings, number, True).keys
        for start in range(0, block, BLOCK):
            member += tl.sum(load_matches(findings, start + tl.arange(0, BLOCK), True).tokens)
        common, comes_first = _meet(findings, number, tl.where(others < requests, others, number))
        below = common >= end
        end = tl.where(tl.max((below & (matches.keys == end) & (others < number)).to(tl.int32)) == 0, end, 0)
        node = Node(
            member=member + tl.sum(tl.where(comes_first, matches.tokens, 0)),
            depth=tl.max(tl.where((others < requests) & (others != number), common, 0)),
            begin=tl.max(tl.where(common < end, common, 0)),
            end=end,
            first_member=member + tl.sum(tl.where(comes_first & ~below, matches.tokens, 0)),
            members=tl.sum(tl.where(below, matches.tokens, 0)),
        )
    store_records(findings.nodes, number, node, number < requests)


def prepare(
    page_size: int, max_members: int, band: Band, schedule: Schedule, timer: Timer | None, dependent: bool
) -> Callable[[int, Pointer, Pointer, Pointer, int, Findings], None]:
    """The search starts the timer, which the planner stops."""
    match, build = _match_prefixes.prepare(dependent=dependent), _build_tree.prepare(dependent=dependent)

    def launch(
        requests: int, offsets: Pointer, key_lengths: Pointer, page_table: Pointer, stride: int, findings: Findings
    ) -> None:
        match(
            requests or 1, offsets, key_lengths, requests, page_table, stride, max_members, band, findings, timer,
            page_size, schedule, dependent,
        )  # fmt: skip
        build(requests or 1, requests, findings, schedule.min_saved_keys, dependent)

    return launch
