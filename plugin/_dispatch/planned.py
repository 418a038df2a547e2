"""A planned batch on its device."""

import functools

import torch
from torch import Tensor

from weft_attn._arguments.options import Options, features
from weft_attn._base import settings
from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._dispatch import problems
from weft_attn._dispatch.dense import launching, make_partials
from weft_attn._dispatch.run import constraints_of, run
from weft_attn._heuristics.chooser import select
from weft_attn._heuristics.schedules import min_saved_keys
from weft_attn.kernels.planner import kernel
from weft_attn.kernels.planner.find_prefixes import GROUP_SIZE, MATCH_SIZE, SHORTEST, find_prefixes
from weft_attn.kernels.planner.schedule import Capacity, Findings, Schedule, SubBatch
from weft_attn.kernels.problem import Problem, Work
from weft_attn.kernels.steps.prefixes import MEMBER_SIZE, PREFIX_SIZE, Sharing
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.items import HEADER_SIZE, ITEM_SIZE, Queue
from weft_attn.telemetry import _recorder

_MEMBER_SCRATCH = 16 << 20  # bytes for one partial result of each token that shares in a step, which bounds them
_SHAPE_THE_PLAN = {"num_splits", "query_lengths", "key_lengths"}  # the Hopper kernels' plans cannot hold these
_ANY_BATCH = Capacity(MAX_LENGTH, MAX_LENGTH, MAX_LENGTH)


def _may_share(shape: Shape, chip: Chip, capacity: Capacity, options: Options) -> bool:
    """Only requests that see their first keys share them."""
    left, _ = options.reach
    sees_a_prefix = left is None or (left >= SHORTEST.value and not options.leading_keys)
    can_pay = (capacity.requests - 1) * capacity.keys > min_saved_keys(shape, chip)
    return shape.page_size is not None and can_pay and sees_a_prefix and settings.shared_prefix()


def _empty(like: Tensor, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _unit_stride(page_table: Tensor) -> Tensor:
    return page_table if page_table.stride(1) == 1 else page_table.contiguous()


class SubBatches:
    """The buffers of a planned batch, and the launches that fill and use them."""

    def __init__(self, shape: Shape, chip: Chip, like: Tensor, capacity: Capacity, options: Options) -> None:
        """The buffers go on the device of `like`."""
        self._device, self._capacity, self._dependent = like.device, capacity, chip.capability >= 90
        self._band, self._lengths = problems.band(options), problems.lengths(options)
        constraints = constraints_of(shape, chip, options)
        self._constraints = constraints._replace(
            features=constraints.features & _SHAPE_THE_PLAN, shares=_may_share(shape, chip, capacity, options)
        )
        self._shape, self._chip, self._choices = shape, chip, select(shape, chip, self._constraints)
        self._sub_batches = tuple(self._allocate(choice.config, schedule, like) for choice, schedule in self._choices)

    def _allocate(self, config: LaunchConfig, schedule: Schedule, like: Tensor) -> SubBatch:
        empty = functools.partial(_empty, like)
        items, slots = max(1, schedule.items(self._capacity)), max(1, schedule.slots(self._capacity))
        queue = Queue(empty(HEADER_SIZE.value), empty(items, ITEM_SIZE.value))
        may_split = schedule.slots(_ANY_BATCH) > 0  # kernels are compiled for this, so no capacity may change it
        partials = make_partials(empty(slots), config, self._shape) if may_split else None
        findings, sharing = (None, None) if schedule.shared is None else self._share(schedule, like)
        return SubBatch(queue, partials, findings, sharing)

    def _share(self, schedule: Schedule, like: Tensor) -> tuple[Findings, Sharing]:
        empty = functools.partial(_empty, like)
        requests, heads, width = self._capacity.requests, self._shape.heads, self._shape.value_columns
        members = max(1, min(schedule.members(self._capacity), _MEMBER_SCRATCH // (heads * width * 4)))
        slots = schedule.shared_slots(members)
        return Findings(empty(requests, MATCH_SIZE.value), empty(requests, GROUP_SIZE.value)), Sharing(
            items=empty(schedule.shared_items(requests, members), ITEM_SIZE.value),
            members=empty(members, MEMBER_SIZE.value),
            prefixes=empty(requests, PREFIX_SIZE.value),
            progress=empty(2, dtype=torch.int64),
            outputs=empty(slots, heads, width, dtype=torch.float32),
            lses=empty(slots, heads, 2, dtype=torch.float32),
        )

    @property
    def buffers(self) -> list[Tensor]:
        return [buffer for sub_batch in self._sub_batches for buffers in sub_batch for buffer in buffers or ()]

    def plan(self, row_offsets: Tensor, key_extents: Tensor, page_table: Tensor | None = None) -> None:
        batch, schedules = (row_offsets.contiguous(), key_extents.contiguous()), [c.schedule for c in self._choices]
        _, _, findings, sharing = self._sub_batches[0]
        with launching(self._device):
            timer = _recorder.timer(self._device, "plan")
            if findings and sharing and page_table is not None and (page_size := self._shape.page_size):
                pages, room = _unit_stride(page_table), sharing.members.shape[0]
                find_prefixes(
                    *batch, pages, page_size, room, self._band, findings, schedules[0], timer, self._dependent
                )
            kernel.plan(
                *batch, self._capacity, self._lengths, self._band, self._sub_batches, schedules, timer, self._dependent
            )

    def run(self, problem: Problem, page_table: Tensor | None, options: Options) -> None:
        """A prefill starts first and takes its share of the SMs, and the decode starts beside it."""
        pages = None if page_table is None else _unit_stride(page_table)
        capacity, beside = Capacity(self._capacity.requests, problem.q.base.shape[0], self._capacity.keys), 0
        constraints = self._constraints._replace(features=self._constraints.features | features(options))
        with launching(self._device):
            for (choice, schedule), buffers in reversed(list(zip(self._choices, self._sub_batches, strict=True))):
                programs, last = schedule.programs(capacity), buffers is self._sub_batches[0]
                if programs or last:
                    work = Work(
                        max(1, programs), buffers.partials, buffers.queue, pages, last, sharing=buffers.sharing,
                        beside=beside, sms=self._chip.processors,
                    )  # fmt: skip
                    run(choice, self._shape, self._chip, constraints, problem, work)
                    beside = 1
