"""A planned batch on its device."""

import functools

import torch
from torch import Tensor

from weft_attn import _problem, _recorder, _tiers
from weft_attn._chip import Chip
from weft_attn._config import LaneConfig, lane_configs
from weft_attn._dispatch import demands_of, launching, make_partials
from weft_attn._options import Options
from weft_attn._shape import Shape
from weft_attn.kernels import _planner
from weft_attn.kernels._attend import Work
from weft_attn.kernels._schedule import Capacity, Lane
from weft_attn.kernels._walk import Problem
from weft_attn.kernels._work import HEADER_SIZE, ITEM_SIZE, Queue


class Lanes:
    """The buffers of a planned batch, and the launches that fill and use them."""

    def __init__(self, shape: Shape, chip: Chip, device: torch.device, capacity: Capacity, options: Options) -> None:
        self._device, self._capacity = device, capacity
        self._band, self._lengths = _problem.band(options), _problem.lengths(options)
        demands = demands_of(shape, chip, options)
        self._tier = _tiers.tier_for_shape(shape, chip, demands)
        self._configs = lane_configs(shape, chip, demands, self._tier.hopper)
        self._lanes = tuple(map(self._allocate, self._configs))

    def _allocate(self, config: LaneConfig) -> Lane:
        empty = functools.partial(torch.empty, dtype=torch.int32, device=self._device)
        items, slots = max(1, config.schedule.items(self._capacity)), config.schedule.slots(self._capacity)
        queue = Queue(empty(HEADER_SIZE.value), empty(items, ITEM_SIZE.value))
        return Lane(queue, make_partials(empty(slots), config.launch, self._tier.shape) if slots else None)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for lane in self._lanes for buffer in (*lane.queue, *(lane.partials or ())))

    def plan(self, row_offsets: Tensor, key_extents: Tensor, page_table: Tensor | None = None) -> None:
        batch = row_offsets.contiguous(), key_extents.contiguous(), self._lengths
        schedules = [config.schedule for config in self._configs]
        with launching(self._device):
            _planner.plan(*batch, self._band, self._lanes, schedules, _recorder.timer(self._device, "plan"))

    def run(self, problem: Problem, page_table: Tensor | None) -> None:
        if page_table is not None and page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        capacity = Capacity(self._capacity.requests, problem.q.base.shape[0], self._capacity.keys)
        with launching(self._device):
            for config, lane in zip(self._configs, self._lanes, strict=True):
                programs, first = config.schedule.programs(capacity), lane is self._lanes[0]
                work = Work(max(1, programs), lane.partials, lane.queue, page_table, clears_unowned=first)
                if config.decode:
                    _tiers.run_decode(problem, work, config.launch, self._tier)
                elif programs or first:
                    _tiers.run_prefill(problem, work, config.launch, _tiers.tier_for_call(self._tier, problem))
