"""Scheduling shared prefixes: each node's keys are split, so that all items together fill the chip in whole waves."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.planner.find_prefixes import NODE_SIZE, Node, load_matches
from weft_attn.kernels.planner.schedule import BLOCK, ITEMS, LEVELS, SHARED_WAVES, Batch, Findings, load_requests
from weft_attn.kernels.steps.cost import Counts
from weft_attn.kernels.steps.prefixes import CLAIMED, FINISHED, Member, Prefix, Sharing
from weft_attn.kernels.tiles.items import Item, Request, first_head, load_records, store_records

_MIN_KEYS, _MAX_SPLITS = tl.constexpr(128), tl.constexpr(64)
_ITEM_COST = tl.constexpr(384)  # in keys: to start an item, and to store and merge its result
_TALL_GAIN = tl.constexpr(1.2)  # so many times fewer key tiles make tall tiles worth a launch


class SharedWork(NamedTuple):
    items: tl.tensor
    saved_keys: tl.tensor
    tall_items: tl.tensor  # 0 unless they are the faster
    tall_counts: Counts


@triton.jit
def _load_nodes(batch: Batch, findings: Findings, number: tl.tensor) -> Node:
    """With all depths rounded down to the batch's grain. A node that is left without keys has no members."""
    fields = load_records(findings.nodes, number, number < batch.size, NODE_SIZE)
    member, depth, begin, end, first_member, members = fields
    if batch.max_depth is not None:
        depth, end = tl.minimum(depth, batch.max_depth), tl.minimum(end, batch.max_depth)
    begin, end = begin & -batch.grain, end & -batch.grain
    return Node(member, depth & -batch.grain, begin, end, first_member, tl.where(begin < end, members, 0))


@triton.jit
def _holds(nodes: Node, member: tl.tensor) -> tl.tensor:
    return (nodes.first_member <= member) & (member < nodes.first_member + nodes.members)


@triton.jit
def _members(batch: Batch, findings: Findings) -> tl.tensor:
    members = 0
    for block in range(0, batch.size, BLOCK):
        number = block + tl.arange(0, BLOCK)
        members += tl.sum(load_matches(findings, number, number < batch.size).tokens)
    return members


@triton.jit
def choose_grain(batch: Batch, findings: Findings, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Double the grain, which drops short nodes, until a member has no more than LEVELS of them on average."""
    grain, room = tl.full([], SCHEDULE.grain // 2, tl.int32), _members(batch, findings) * LEVELS
    needed = room + 1
    while needed > room:
        grain, needed = 2 * grain, 0
        coarser = Batch(batch.row_offsets, batch.key_extents, batch.size, batch.offset, batch.lengths, grain)
        for block in range(0, batch.size, BLOCK):
            needed += tl.sum(_load_nodes(coarser, findings, block + tl.arange(0, BLOCK)).members)
    return grain


@triton.jit
def choose_depth(batch: Batch, findings: Findings, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Share whole segments, down to a depth at which there is a slot for each segment of each member."""
    SEGMENT: tl.constexpr = SCHEDULE.tiling.segment
    room = _members(batch, findings) * LEVELS + SCHEDULE.spare_slots
    segments, needed = tl.full([], _MAX_SPLITS, tl.int32), room + 1
    depth = segments * SEGMENT
    while needed > room:
        depth, needed, segments = segments * SEGMENT, 0, segments * 3 // 4
        shorter = Batch(batch.row_offsets, batch.key_extents, batch.size, batch.offset, batch.lengths, SEGMENT, depth)
        for block in range(0, batch.size, BLOCK):
            nodes = _load_nodes(shorter, findings, block + tl.arange(0, BLOCK))
            needed += tl.sum(nodes.members * _splits(nodes, SEGMENT))
    return depth


@triton.jit
def shared_keys(batch: Batch, findings: Findings | None, request: Request) -> tl.tensor:
    """The leading keys that a request leaves to the tree."""
    return request.keys * 0 if findings is None else _load_nodes(batch, findings, request.number).depth


@triton.jit
def _row_tiles(node: Node, TILING: tl.constexpr) -> tl.tensor:
    return tl.cdiv(node.members, TILING.tokens) * TILING.head_blocks


@triton.jit
def _work(batch: Batch, findings: Findings, TILING: tl.constexpr) -> tl.tensor:
    """The keys that all row tiles read."""
    work = tl.full([], 0, tl.int64)
    for block in range(0, batch.size, BLOCK):
        nodes = _load_nodes(batch, findings, block + tl.arange(0, BLOCK))
        work += tl.sum(_row_tiles(nodes, TILING).to(tl.int64) * (nodes.end - nodes.begin))
    return work


@triton.jit
def _splits(node: Node, share: tl.tensor) -> tl.tensor:
    """Each has `share` keys or more, which bounds their number."""
    return tl.where(node.members > 0, tl.minimum(tl.maximum((node.end - node.begin) // share, 1), _MAX_SPLITS), 0)


@triton.jit
def _share(work: tl.tensor, items: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.cdiv(work, items), max(_MIN_KEYS, SCHEDULE.grain)), 2**30).to(tl.int32)


@triton.jit
def _choose_share(batch: Batch, findings: Findings, work: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Try the shares with which tall tiles fill one wave, two and so on, and return the one that ends soonest."""
    WAVE: tl.constexpr = SCHEDULE.tall_wave
    TALL: tl.constexpr = SCHEDULE.tall
    best, best_time = 0, float("inf")
    for trial in range(1, SHARED_WAVES + 1):
        share = _share(work, WAVE * trial, SCHEDULE)
        items, longest = 0, 0
        for block in range(0, batch.size, BLOCK):
            nodes = _load_nodes(batch, findings, block + tl.arange(0, BLOCK))
            splits = _splits(nodes, share)
            items += tl.sum(_row_tiles(nodes, TALL) * splits)
            longest = tl.maximum(longest, tl.max((nodes.end - nodes.begin) // tl.maximum(splits, 1)))
        waves = tl.cdiv(items, WAVE)
        time = tl.maximum(waves * work.to(tl.float32) / items, longest) + waves * _ITEM_COST
        best, best_time = tl.where(time < best_time, share, best), tl.minimum(time, best_time)
    return best


@triton.jit
def _write_items(
    items: tl.tensor, batch: Batch, findings: Findings, share: tl.tensor, TILING: tl.constexpr, GRAIN: tl.constexpr
) -> tl.tensor:
    """Returns their number. Row tiles that read the same keys come one after another, and so meet in L2."""
    count = 0
    for block in range(0, batch.size, BLOCK):
        number, own = block + tl.arange(0, BLOCK), block + batch.offset
        nodes, node = _load_nodes(batch, findings, number), _load_nodes(batch, findings, own)
        their_splits, splits = _splits(nodes, share), _splits(node, share)
        their_items, tiles = _row_tiles(nodes, TILING) * their_splits, _row_tiles(node, TILING)
        above = _holds(nodes, node.first_member) & (nodes.end <= node.begin)
        first_item = count + tl.sum(tl.where(number < own, their_items, 0))
        first_slot = tl.sum(tl.where(above, their_splits, 0))
        token_tiles, grains = tiles // TILING.head_blocks, (node.end - node.begin) // GRAIN
        for start in range(0, tiles * splits, ITEMS):
            n = start + tl.arange(0, ITEMS)
            split, zero = n // tiles, n * 0
            item = Item(
                request=own, first_row=node.first_member, tokens=node.members, queries=zero, first_key=zero, keys=zero,
                token=n % token_tiles * TILING.tokens, head=first_head(n % tiles // token_tiles, TILING),
                begin=node.begin + grains * split // splits * GRAIN,
                end=node.begin + grains * (split + 1) // splits * GRAIN,
                splits=splits, first_slot=first_slot, slot=first_slot + split, successor=zero,
            )  # fmt: skip
            store_records(items, first_item + n, item, split < splits)
        count += tl.sum(their_items)
    return count


@triton.jit
def _write_members(
    batch: Batch, findings: Findings, sharing: Sharing, share: tl.tensor, SCHEDULE: tl.constexpr
) -> None:
    """Slots go by member: one for each split of each node above it, and one more."""
    slots = 0
    for block in range(0, batch.size, BLOCK):
        nodes = _load_nodes(batch, findings, block + tl.arange(0, BLOCK))
        own = load_requests(batch, block + batch.offset, False, SCHEDULE)
        node, their_splits = _load_nodes(batch, findings, own.number), _splits(nodes, share)
        splits = tl.sum(tl.where(_holds(nodes, node.member) & (node.depth > 0), their_splits, 0))
        earlier = tl.minimum(tl.maximum(node.member - nodes.first_member, 0), nodes.members)
        first_slot = slots + tl.sum(earlier * their_splits) + node.member
        store_records(sharing.prefixes, own.number, Prefix(splits, first_slot), own.number < batch.size)
        token = tl.arange(0, SCHEDULE.shared.rows)
        member = Member(own.number, own.first_row, token, own.queries, own.keys, first_slot + token * (splits + 1))
        store_records(sharing.members, node.member + token, member, (splits > 0) & (token < own.tokens))
        slots += tl.sum(nodes.members * their_splits)


@triton.jit
def _count(batch: Batch, findings: Findings) -> tuple[Counts, tl.tensor]:
    """The nodes' work, and the keys that they save."""
    keys, pairs, unshared = 0.0, 0.0, 0.0
    for block in range(0, batch.size, BLOCK):
        nodes = _load_nodes(batch, findings, block + tl.arange(0, BLOCK))
        each = (nodes.end - nodes.begin).to(tl.float32)
        keys += tl.sum(each)
        pairs += tl.sum(each * nodes.members)
        unshared += tl.sum(nodes.depth.to(tl.float32))
    return Counts(keys * 0, keys, pairs), unshared - keys


@triton.jit
def schedule_prefixes(batch: Batch, findings: Findings, sharing: Sharing, SCHEDULE: tl.constexpr) -> SharedWork:
    """The decode's own items are written even where tall ones are the faster, since a call may have to fall back."""
    TILING: tl.constexpr = SCHEDULE.shared
    TALL: tl.constexpr = SCHEDULE.tall
    work, items, tall_items = _work(batch, findings, TILING), 0, 0
    if TILING.segment:  # a split is a segment, and the Hopper kernel takes only tall tiles
        SEGMENT: tl.constexpr = TILING.segment
        if TALL is not None:
            tall_items = _write_items(sharing.tall_items, batch, findings, SEGMENT, TALL, SEGMENT)
        items = _write_items(sharing.items, batch, findings, SEGMENT, TILING, SEGMENT)
        _write_members(batch, findings, sharing, SEGMENT, SCHEDULE)
    elif work > 0:
        share = _share(work, SCHEDULE.wave, SCHEDULE)
        if TALL is not None:
            tall_work = _work(batch, findings, TALL)
            has_rows = _members(batch, findings) >= SCHEDULE.tall_tokens
            if has_rows & (work.to(tl.float32) >= tall_work * _TALL_GAIN):
                share = _choose_share(batch, findings, tall_work, SCHEDULE)
                tall_items = _write_items(sharing.tall_items, batch, findings, share, TALL, SCHEDULE.grain)
        items = _write_items(sharing.items, batch, findings, share, TILING, SCHEDULE.grain)
        _write_members(batch, findings, sharing, share, SCHEDULE)
    if batch.offset == 0:
        tl.store(sharing.progress + CLAIMED, 0)
        tl.store(sharing.progress + FINISHED, 0)
    counts, saved_keys = _count(batch, findings)
    tall = Counts(
        counts.tokens, tl.where(tall_items > 0, counts.keys, 0.0), tl.where(tall_items > 0, counts.pairs, 0.0)
    )
    return SharedWork(items, saved_keys, tall_items, tall)
