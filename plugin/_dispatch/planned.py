"""Ragged and paged batches: the planner fills buffers with work items, and a few launches run them."""

import functools
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from weft_attn._arguments.options import Options, features
from weft_attn._base import settings
from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._dispatch import problems
from weft_attn._dispatch.attention import AttentionCall, Kernel, constraints_of, make_partials
from weft_attn._dispatch.keys import ANY_BATCH
from weft_attn._dispatch.prepared import PreparedCall
from weft_attn._heuristics.chooser import select
from weft_attn._heuristics.schedules import for_capacity, min_saved_keys
from weft_attn.kernels.planner import find_prefixes, kernel
from weft_attn.kernels.planner.find_prefixes import MATCH_SIZE, NODE_SIZE, SHORTEST
from weft_attn.kernels.planner.schedule import Capacity, Findings, Schedule, SubBatch
from weft_attn.kernels.problem import Operands, Problem, Work
from weft_attn.kernels.runtime.buffers import Pointer, Workspace, addresses
from weft_attn.kernels.runtime.launch import in_dry_run
from weft_attn.kernels.steps.prefixes import MEMBER_SIZE, PREFIX_SIZE, Sharing
from weft_attn.kernels.steps.scratch import KEY_TILE_SIZE, SCRATCH_DTYPE, SCRATCH_KEYS, Scratch
from weft_attn.kernels.tiles.items import HEADER_SIZE, ITEM_SIZE, UNPADDED, Lengths, Queue
from weft_attn.telemetry import _recorder

_MEMBER_SCRATCH = 16 << 20  # bytes for one partial result of each token that shares in a step, which bounds them
_SHAPE_THE_PLAN = {"num_splits", "query_lengths", "key_lengths"}  # a Hopper kernel's plan may not hold these


def _may_share(shape: Shape, chip: Chip, capacity: Capacity, options: Options) -> bool:
    """Only requests that see their first keys share them."""
    left, _ = options.reach
    sees_a_prefix = left is None or (left >= SHORTEST.value and not options.leading_keys)
    can_pay = (capacity.requests - 1) * capacity.keys > min_saved_keys(shape, chip)
    return shape.page_size is not None and can_pay and sees_a_prefix and settings.shared_prefix()


def _empty(rows: int, *sizes: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(max(1, rows), *sizes, dtype=dtype, device="meta")


def _unit_stride(page_table: Tensor) -> Tensor:
    return page_table if page_table.stride()[1] == 1 else page_table.contiguous()


def _programs(schedules: tuple[Schedule, ...], capacity: Capacity, tokens: int) -> list[int]:
    """Of each sub-batch, and then of the launch for shared prefixes.

    The first sub-batch is always launched, since it clears the rows that no request owns.
    """
    first, *others = (schedule.programs(capacity._replace(tokens=tokens)) for schedule in schedules)
    return [max(first, 1), *others, schedules[0].tall_wave if tokens >= schedules[0].tall_tokens else 0]


class Buffers(NamedTuple):
    capacity: Capacity
    sub_batches: list[Any]  # each a `SubBatch` as plain tuples of addresses in `memory`
    memory: Tensor
    tensors: list[SubBatch] | None = None  # if some lie outside `memory`


class Launches:
    """Those of every batch of one shape and up to one capacity, and the buffers that they need."""

    def __init__(self, shape: Shape, chip: Chip, options: Options, capacity: Capacity, unplanned: bool = False) -> None:
        self.shape, self.chip, self.band = shape, chip, problems.band(options)
        constraints, shares = constraints_of(shape, chip, options), _may_share(shape, chip, capacity, options)
        self._constraints = for_capacity(constraints, shape, chip, capacity, unplanned)._replace(
            features=constraints.features & _SHAPE_THE_PLAN, windowed=options.reach[0] is not None, shares=shares
        )
        self._choices, self.schedules, (self._prefixes, *_) = zip(*select(shape, chip, self._constraints), strict=True)
        self.merges, sub_batches = self.schedules[-1].may_split(capacity), []
        for choice, schedule in zip(self._choices, self.schedules, strict=True):
            queue, partials = Queue(_empty(HEADER_SIZE.value), _empty(schedule.items(capacity), ITEM_SIZE.value)), None
            if schedule.slots(ANY_BATCH):  # kernels are compiled for this, so no capacity may change it
                partials = make_partials(_empty(schedule.slots(capacity)), choice.config, shape.value_columns)
            findings, sharing = self._sharing(schedule, capacity) if schedule.shared else (None, None)
            sub_batches.append(SubBatch(queue, partials, findings, sharing, self._scratch(schedule, capacity)))
        self.workspace, self.members = Workspace(sub_batches), len(s.members) if (s := sub_batches[0].sharing) else 0
        self.programs = functools.lru_cache(maxsize=256)(functools.partial(_programs, self.schedules))

    @property
    def is_portable_alone(self) -> bool:
        """Whether the portable kernel takes the whole batch in one launch."""
        return [choice.kernel.tier for choice in (*self._choices, self._prefixes) if choice] == ["portable"]

    def _sharing(self, schedule: Schedule, capacity: Capacity) -> tuple[Findings, Sharing]:
        requests, heads, width = capacity.requests, self.shape.heads, self.shape.value_columns
        members = max(1, min(schedule.members(capacity), _MEMBER_SCRATCH // (heads * width * 4)))
        slots = schedule.shared_slots(members)
        return Findings(_empty(requests, MATCH_SIZE.value), _empty(requests, NODE_SIZE.value)), Sharing(
            items=_empty(schedule.shared_items(requests, members), ITEM_SIZE.value),
            members=_empty(members, MEMBER_SIZE.value),
            prefixes=_empty(requests, PREFIX_SIZE.value),
            progress=_empty(2, dtype=torch.int64),
            outputs=_empty(slots, heads, width, dtype=torch.float32),
            lses=_empty(slots, heads, 2, dtype=torch.float32),
            tall_header=_empty(HEADER_SIZE.value),
            tall_items=_empty(schedule.shared_items(requests, members) if schedule.tall else 0, ITEM_SIZE.value),
        )

    def _scratch(self, schedule: Schedule, capacity: Capacity) -> Scratch | None:
        if not schedule.scratch_tiles:
            return None
        tiles, dims = schedule.scratch(capacity), (self.shape.head_dim, self.shape.value_dim)
        k, v = (_empty(tiles * SCRATCH_KEYS.value, self.shape.kv_heads, dim, dtype=SCRATCH_DTYPE) for dim in dims)
        header = _empty(HEADER_SIZE.value)
        return Scratch(k, v, _empty(tiles, KEY_TILE_SIZE.value), _empty(1), header, header)  # these only give sizes

    def allocate(self, like: Tensor, capacity: Capacity) -> Buffers:
        memory = like.new_empty(self.workspace.nbytes, dtype=torch.uint8)
        return Buffers(capacity, self.workspace.addresses(memory), memory)

    def views(self, buffers: Buffers) -> list[SubBatch]:
        """A first launch needs tensors."""
        return buffers.tensors or self.workspace.views(buffers.memory)

    def kernels(self, options: Options) -> list[tuple[int, Kernel]]:
        """By their place in `programs`. The decode starts last, on the SMs that the others leave it."""
        constraints = self._constraints._replace(features=self._constraints.features | features(options))
        choices = reversed([*enumerate((*self._choices, self._prefixes))])
        return [(index, Kernel(choice, self.shape, self.chip, constraints)) for index, choice in choices if choice]


class Planning(PreparedCall):
    """The search for shared prefixes, if there is one, and the planner."""

    def __init__(self, device: torch.device, launches: Launches) -> None:
        super().__init__(device)
        band, schedules, page_size = launches.band, launches.schedules, launches.shape.page_size
        timer, dependent = addresses(_recorder.timer(device, "plan")), launches.chip.capability >= 90
        self._plan = kernel.prepare(band, schedules, page_size is None, timer, dependent)
        self._views, self._is_first = launches.views, True
        if page_size and schedules[0].shared:
            self._search = find_prefixes.prepare(page_size, launches.members, band, schedules[0], timer, dependent)

    def launch(self, buffers: Buffers, offsets: Tensor, keys: Tensor, table: Any, lengths: Lengths = UNPADDED) -> None:
        """`keys` holds the offsets of packed keys, or the lengths of paged ones."""
        offsets, keys, table = offsets.contiguous(), keys.contiguous(), None if table is None else _unit_stride(table)
        requests, stride = offsets.shape[0] - 1, 0 if table is None else table.stride()[0]
        if self._is_first:
            self.start(requests, offsets, keys, table, stride, lengths, buffers.capacity, self._views(buffers))
        else:
            pointers = offsets.data_ptr(), keys.data_ptr(), 0 if table is None else table.data_ptr()
            self.start(requests, *pointers, stride, lengths, buffers.capacity, buffers.sub_batches)
        self._is_first = False

    def start(
        self, requests: int, offsets: Pointer, keys: Pointer, table: Pointer, table_stride: int, lengths: Lengths,
        capacity: Capacity, sub_batches: list[Any],
    ) -> None:  # fmt: skip
        _, _, findings, _, _ = sub_batches[0]
        if findings:
            self._search(requests, offsets, keys, table, table_stride, findings)
        self._plan(requests, offsets, keys, lengths, capacity, sub_batches)


class PlannedCall(AttentionCall):
    """Without the buffers of a `Plan`, it plans each batch in new ones, which have room for any batch with its key."""

    def __init__(self, launches: Launches, buffers: Buffers | None, problem: Problem, options: Options) -> None:
        super().__init__(problem, launches.shape, options)
        self._launches, self.buffers, self._kernels = launches, cast(Buffers, buffers), launches.kernels(options)
        self._planning = None if buffers else Planning(self.device, launches)
        self._is_dry = in_dry_run()  # then a small batch stands for all, and makes every launch
        self._merges = launches.merges or self._is_dry

    def run(self, bound: tuple[Any, ...], operands: Operands, options: Options, layout: tuple[Tensor, ...]) -> None:
        offsets, keys, tokens, buffers, beside = layout[0], layout[1], operands[0].shape[0], self.buffers, 0
        table = _unit_stride(layout[2]) if len(layout) == 3 else None
        stride = 0 if table is None else table.stride()[0]
        if self._planning:
            workspace, capacity = self._launches.workspace, capacity_of(operands[0], operands[1], offsets, table)
            memory = self._empty((workspace.nbytes,), (1,), torch.uint8)
            buffers = Buffers(capacity, workspace.addresses(memory), memory)
            lengths = problems.lengths(options) if self._tensors else UNPADDED
            self._planning.launch(buffers, offsets, keys, table, lengths)
        grids, merge = self._launches.programs(buffers.capacity, MAX_LENGTH if self._is_dry else tokens), None
        for index, attend in self._kernels:
            if programs := grids[index]:
                sub_batches = buffers.sub_batches if attend.launch else self._launches.views(buffers)
                queue, partials, _, sharing, scratch = sub_batches[index % len(sub_batches)]
                pages, clears = table.data_ptr() if attend.launch and table is not None else table, index == 0
                work = Work(
                    programs, tokens, 0, partials, 1, UNPADDED, queue, pages, stride, sharing, clears, beside, scratch
                )
                if attend.launch:
                    merge = attend.launch(bound, operands, work) or merge
                else:
                    merge = attend.first_launch(operands, options, work) or merge
                beside = attend.runs
        if merge and self._merges:
            merge()


def capacity_of(q: Tensor, k: Tensor, offsets: Tensor, table: Tensor | None) -> Capacity:
    return Capacity(offsets.shape[0] - 1, q.shape[0], k.shape[0] if table is None else table.shape[1] * k.shape[1])
