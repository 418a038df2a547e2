"""Paged calls without a plan, for a q of [batch, tokens, heads, dim]. Their results have those axes too."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from weft_attn._dispatch.planned import PlannedCall, Planning, capacity_of
from weft_attn._dispatch.prepared import PreparedCall
from weft_attn.kernels.planner.schedule import Capacity
from weft_attn.kernels.problem import Launch, Work
from weft_attn.kernels.tiles.items import UNPADDED


def by_request(packed: PlannedCall, q: Tensor, k: Tensor, layout: tuple[Tensor, ...], out: Tensor) -> PreparedCall:
    """For all calls with these sizes and strides. `packed` has just run one, on q's rows."""
    (offsets, key_lengths, table), rows = layout, q.flatten(0, 1)
    is_in_place = rows.data_ptr() == q.data_ptr() and key_lengths.is_contiguous() and table.stride(1) == 1
    if is_in_place and packed._launches.is_portable_alone:
        return _Decode(packed, capacity_of(rows, k, offsets, table), table.stride(0), out)
    return _Flattened(packed)


def unflatten(result: Any, q: Tensor) -> Any:
    """A packed call's output, or its output and log-sum-exp."""
    if isinstance(result, Tensor):
        return result.unflatten(0, q.shape[:2])
    return tuple(each.unflatten(0, q.shape[:2]) for each in result)


class _Flattened(PreparedCall):
    def __init__(self, packed: PlannedCall) -> None:
        super().__init__(packed.device)
        self._packed = packed

    def launch(self, q: Tensor, *arguments: Any) -> Any:
        return unflatten(self._packed.launch(q.flatten(0, 1), *arguments), q)


class _Decode(PlannedCall):
    """The host bounds a short decode. With its sizes known, and a kernel that takes only addresses, little is left."""

    def __init__(self, packed: PlannedCall, capacity: Capacity, table_stride: int, out: Tensor) -> None:
        vars(self).update(vars(packed))
        ((_, kernel),), self._workspace = self._kernels, self._launches.workspace
        self._attend, self._plan = cast(Launch, kernel.launch), cast(Planning, self._planning).start
        self._sizes = capacity, self._launches.programs(capacity, capacity.tokens)[0], table_stride
        self._out = tuple(out.shape), out.stride(), out.dtype

    def launch(self, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Any], *layout: Tensor) -> Any:
        options, (capacity, programs, stride), out, lse = self._options, self._sizes, self._empty(*self._out), None
        if options.return_lse:
            lse = q.new_empty(*out.shape[:-1], dtype=torch.float32)
        operands = q, k, v, out, lse
        if self._tensors:  # they are broadcast to the packed rows
            options = options._replace(**{name: given[name] for name in self._tensors})
            operands = q, k, v, out.flatten(0, 1), lse
        memory = self._empty((self._workspace.nbytes,), (1,), torch.uint8)
        sub_batches, (offsets, key_lengths, table) = self._workspace.addresses(memory), map(Tensor.data_ptr, layout)
        self._plan(capacity.requests, offsets, key_lengths, table, stride, UNPADDED, capacity, sub_batches)
        queue, partials, _, sharing, _ = sub_batches[0]
        work = Work(programs, capacity.tokens, 0, partials, 1, UNPADDED, queue, table, stride, sharing, True)
        self._attend(self._bind(operands, options, None), operands, work)
        return out if lse is None else (out, lse)
