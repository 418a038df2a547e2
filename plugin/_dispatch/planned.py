"""Ragged and paged batches: the planner fills buffers with work items, and one or two launches run them."""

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
from weft_attn._dispatch.keys import size_class
from weft_attn._dispatch.prepared import PreparedCall
from weft_attn._heuristics.chooser import select
from weft_attn._heuristics.schedules import min_saved_keys
from weft_attn.kernels.planner import find_prefixes, kernel
from weft_attn.kernels.planner.find_prefixes import GROUP_SIZE, MATCH_SIZE, SHORTEST
from weft_attn.kernels.planner.schedule import Capacity, Findings, Schedule, SubBatch
from weft_attn.kernels.problem import Operands, Problem, Work
from weft_attn.kernels.runtime.buffers import Workspace, addresses
from weft_attn.kernels.steps.prefixes import MEMBER_SIZE, PREFIX_SIZE, Sharing
from weft_attn.kernels.tiles.items import HEADER_SIZE, ITEM_SIZE, UNPADDED, Queue
from weft_attn.telemetry import _recorder

_MEMBER_SCRATCH = 16 << 20  # bytes for one partial result of each token that shares in a step, which bounds them
_SHAPE_THE_PLAN = {"num_splits", "query_lengths", "key_lengths"}  # a Hopper kernel's plan may not hold these
_ANY_BATCH = Capacity(MAX_LENGTH, MAX_LENGTH, MAX_LENGTH)


def may_share(shape: Shape, chip: Chip, capacity: Capacity, options: Options) -> bool:
    """Only requests that see their first keys share them."""
    left, _ = options.reach
    sees_a_prefix = left is None or (left >= SHORTEST.value and not options.leading_keys)
    can_pay = (capacity.requests - 1) * capacity.keys > min_saved_keys(shape, chip)
    return can_pay and sees_a_prefix and settings.shared_prefix()


def _empty(rows: int, *sizes: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(max(1, rows), *sizes, dtype=dtype, device="meta")


def _unit_stride(page_table: Tensor) -> Tensor:
    return page_table if page_table.stride(1) == 1 else page_table.contiguous()


class Buffers(NamedTuple):
    capacity: Capacity
    sub_batches: list[SubBatch]  # of addresses in `memory`
    memory: Tensor


def allocate(workspace: Workspace, like: Tensor, capacity: Capacity) -> Buffers:
    groups = workspace.carve(memory := like.new_empty(workspace.nbytes, dtype=torch.uint8))
    return Buffers(capacity, [SubBatch(*groups[first : first + 4]) for first in range(0, len(groups), 4)], memory)


class Launches:
    """Those of every batch of one shape, and the buffers that they need."""

    def __init__(self, shape: Shape, chip: Chip, options: Options, shares: bool = False) -> None:
        self.shape, self.chip, self.band = shape, chip, problems.band(options)
        constraints = constraints_of(shape, chip, options)
        self._constraints = constraints._replace(features=constraints.features & _SHAPE_THE_PLAN, shares=shares)
        self._choices, self.schedules = zip(*select(shape, chip, self._constraints), strict=True)

    def workspace(self, capacity: Capacity) -> Workspace:
        groups: list[Any] = []
        for choice, schedule in zip(self._choices, self.schedules, strict=True):
            queue, partials = Queue(_empty(HEADER_SIZE.value), _empty(schedule.items(capacity), ITEM_SIZE.value)), None
            if schedule.slots(_ANY_BATCH):  # kernels are compiled for this, so no capacity may change it
                partials = make_partials(_empty(schedule.slots(capacity)), choice.config, self.shape.value_columns)
            groups += queue, partials, *(self._sharing(schedule, capacity) if schedule.shared else (None, None))
        return Workspace(groups)

    def _sharing(self, schedule: Schedule, capacity: Capacity) -> tuple[Findings, Sharing]:
        requests, heads, width = capacity.requests, self.shape.heads, self.shape.value_columns
        members = max(1, min(schedule.members(capacity), _MEMBER_SCRATCH // (heads * width * 4)))
        slots = schedule.shared_slots(members)
        return Findings(_empty(requests, MATCH_SIZE.value), _empty(requests, GROUP_SIZE.value)), Sharing(
            items=_empty(schedule.shared_items(requests, members), ITEM_SIZE.value),
            members=_empty(members, MEMBER_SIZE.value),
            prefixes=_empty(requests, PREFIX_SIZE.value),
            progress=_empty(2, dtype=torch.int64),
            outputs=_empty(slots, heads, width, dtype=torch.float32),
            lses=_empty(slots, heads, 2, dtype=torch.float32),
        )

    def planner(self, device: torch.device) -> kernel.Planner:
        timer, packed = addresses(_recorder.timer(device, "plan")), self.shape.page_size is None
        return kernel.prepare(self.band, self.schedules, packed, timer, self.chip.capability >= 90)

    def kernels(self, options: Options) -> list[Kernel]:
        constraints = self._constraints._replace(features=self._constraints.features | features(options))
        return [Kernel(choice, self.shape, self.chip, constraints) for choice in self._choices]


class PlanUpdate(PreparedCall):
    def __init__(self, device: torch.device, launches: Launches, buffers: Buffers) -> None:
        super().__init__(device)
        self._buffers, self._plan, self._find_prefixes = buffers, launches.planner(device), None
        findings, sharing = cast(Any, buffers.sub_batches[0][2:])
        if sharing and (page_size := launches.shape.page_size):
            self._find_prefixes = find_prefixes.prepare(
                page_size, len(sharing.tensors().members), launches.band, findings, launches.schedules[0],
                addresses(_recorder.timer(device, "plan")), launches.chip.capability >= 90,
            )  # fmt: skip

    def launch(self, offsets: Tensor, key_lengths: Tensor, page_table: Tensor) -> None:
        offsets, key_lengths = offsets.contiguous(), key_lengths.contiguous()
        if self._find_prefixes:
            self._find_prefixes(offsets, key_lengths, _unit_stride(page_table))
        self._plan(offsets, key_lengths, UNPADDED, self._buffers.capacity, self._buffers.sub_batches)


class PlannedCall(AttentionCall):
    def __init__(self, problem: Problem, options: Options, launches: Launches) -> None:
        super().__init__(problem, launches.shape, options)
        self._launches = [*enumerate(zip(launches.kernels(options), launches.schedules, strict=True))][::-1]

    def _run(
        self, bound: tuple[Any, ...], operands: Operands, options: Options, buffers: Buffers, table: Tensor | None
    ) -> None:
        """A prefill starts first and takes its share of the SMs, and the decode starts beside it."""
        tokens, (requests, _, keys), beside = operands[0].shape[0], buffers.capacity, 0
        batch, stride = Capacity(requests, tokens, keys), 0 if table is None else table.stride(0)
        for index, (launch, schedule) in self._launches:
            if programs := schedule.programs(batch) or int(index == 0):
                queue, partials, _, sharing = buffers.sub_batches[index]
                planned = queue, table, stride, sharing, index == 0, beside
                launch(bound, operands, options, Work(programs, tokens, 0, partials, 1, UNPADDED, *planned))
                beside = 1


class PagedCall(PlannedCall):
    def __init__(self, problem: Problem, options: Options, launches: Launches, buffers: Buffers) -> None:
        super().__init__(problem, options, launches)
        self._buffers = buffers

    def run(self, bound: tuple[Any, ...], operands: Operands, options: Options, page_table: Tensor) -> None:
        self._run(bound, operands, options, self._buffers, _unit_stride(page_table))


class RaggedCall(PlannedCall):
    """It plans each batch in buffers of its own, which have room for any batch with its key."""

    def __init__(self, requests: int, problem: Problem, shape: Shape, chip: Chip, options: Options) -> None:
        super().__init__(problem, options, launches := Launches(shape, chip, options))
        sizes = requests, len(problem.q.base), len(problem.cache.k.base)
        self._workspace = launches.workspace(Capacity(*map(size_class, sizes)))
        self._plan = launches.planner(self.device)

    def run(self, bound: tuple[Any, ...], operands: Operands, options: Options, offsets: Tensor, keys: Tensor) -> None:
        q, k, *_ = operands
        capacity, lengths = Capacity(offsets.shape[0] - 1, q.shape[0], k.shape[0]), problems.lengths(options)
        buffers = allocate(self._workspace, q, capacity)
        self._plan(offsets.contiguous(), keys.contiguous(), lengths, capacity, buffers.sub_batches)
        self._run(bound, operands, options, buffers, None)
