"""Scheduling shared prefixes: each group's keys are split, so that all items together about fill the chip."""

import triton
import triton.language as tl

from weft_attn.kernels.planner.find_prefixes import GROUP_SIZE, Group
from weft_attn.kernels.planner.schedule import BLOCK, ITEMS, Batch, Findings, load_requests
from weft_attn.kernels.steps.prefixes import CLAIMED, FINISHED, Member, Prefix, Sharing
from weft_attn.kernels.tiles.items import Item, Request, first_head, load_records, store_records

_MIN_TILES = tl.constexpr(2)  # of keys in a split
_MAX_SPLITS = tl.constexpr(64)


@triton.jit
def _load_groups(batch: Batch, findings: Findings, number: tl.tensor) -> Group:
    return Group(*load_records(findings.groups, number, number < batch.size, GROUP_SIZE))


@triton.jit
def shared_keys(batch: Batch, findings: Findings | None, request: Request) -> tl.tensor:
    """The leading keys that a request leaves to its group."""
    return request.keys * 0 if findings is None else _load_groups(batch, findings, request.number).keys


@triton.jit
def _row_tiles(group: Group, TILING: tl.constexpr) -> tl.tensor:
    return tl.cdiv(group.tokens, TILING.tokens) * TILING.head_blocks


@triton.jit
def _splits(group: Group, work: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    """A group gets the fraction of a wave of programs that its keys have of all `work`, rounded down."""
    splits = (group.keys.to(tl.int64) * SCHEDULE.wave // tl.maximum(work, 1)).to(tl.int32)
    max_splits = tl.minimum(group.keys // (_MIN_TILES * SCHEDULE.tiling.keys), _MAX_SPLITS)
    return tl.where(group.tokens > 0, tl.maximum(tl.minimum(splits, max_splits), 1), 0)


@triton.jit
def _write_items(
    sharing: Sharing, group: Group, splits: tl.tensor, first_item: tl.tensor, first_member: tl.tensor,
    first_slot: tl.tensor, SCHEDULE: tl.constexpr,
) -> None:  # fmt: skip
    """Row tiles that read the same keys come one after another, so that they run together and meet in L2."""
    TILING: tl.constexpr = SCHEDULE.shared
    KEYS: tl.constexpr = SCHEDULE.tiling.keys
    tiles, key_tiles = _row_tiles(group, TILING), group.keys // KEYS
    token_tiles = tiles // TILING.head_blocks
    for start in range(0, tiles * splits, ITEMS):
        n = start + tl.arange(0, ITEMS)
        split, zero = n // tiles, n * 0
        item = Item(
            request=group.leader, first_row=first_member, tokens=group.tokens, queries=zero, first_key=zero, keys=zero,
            token=n % token_tiles * TILING.tokens, head=first_head(n % tiles // token_tiles, TILING),
            begin=key_tiles * split // splits * KEYS, end=key_tiles * (split + 1) // splits * KEYS,
            splits=splits, first_slot=first_slot, slot=first_slot + split, successor=zero,
        )  # fmt: skip
        store_records(sharing.items, first_item + n, item, split < splits)


@triton.jit
def schedule_prefixes(
    batch: Batch, findings: Findings, sharing: Sharing, SCHEDULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the number of shared items, and the keys that they save. A group is counted at its leader."""
    TILING: tl.constexpr = SCHEDULE.shared
    work, saved = tl.full([], 0, tl.int64), 0.0
    for block in range(0, batch.size, BLOCK):
        groups = _load_groups(batch, findings, block + tl.arange(0, BLOCK))
        work += tl.sum(tl.where(groups.rank == 0, _row_tiles(groups, TILING).to(tl.int64) * groups.keys, 0))
        saved += tl.sum(tl.where(groups.rank == 0, 0, groups.keys).to(tl.float32))

    items, members, slots = 0, 0, 0
    for block in range(0, tl.where(work > 0, batch.size, 0), BLOCK):
        number, own = block + tl.arange(0, BLOCK), load_requests(batch, block + batch.offset, False, SCHEDULE)
        groups, group = _load_groups(batch, findings, number), _load_groups(batch, findings, own.number)
        their_splits = tl.where(groups.rank == 0, _splits(groups, work, SCHEDULE), 0)
        their_members = tl.where(groups.rank == 0, groups.tokens, 0)
        their_items, their_slots = _row_tiles(groups, TILING) * their_splits, their_members * (their_splits + 1)
        splits, earlier = _splits(group, work, SCHEDULE), number < group.leader
        first_member = members + tl.sum(tl.where(earlier, their_members, 0))
        first_slot = slots + tl.sum(tl.where(earlier, their_slots, 0))

        prefix = Prefix(splits, first_slot + group.rank * (splits + 1))
        store_records(sharing.prefixes, own.number, prefix, own.number < batch.size)
        token = tl.arange(0, TILING.rows)
        member = Member(own.number, own.first_row, token, own.queries, own.keys)
        joins = (splits > 0) & (token < own.tokens)
        store_records(sharing.members, first_member + group.rank + token, member, joins)
        if group.rank == 0:
            first_item = items + tl.sum(tl.where(earlier, their_items, 0))
            _write_items(sharing, group, splits, first_item, first_member, first_slot, SCHEDULE)
        items += tl.sum(their_items)
        members += tl.sum(their_members)
        slots += tl.sum(their_slots)
    if batch.offset == 0:
        tl.store(sharing.progress + CLAIMED, 0)
        tl.store(sharing.progress + FINISHED, 0)
    return items, saved
