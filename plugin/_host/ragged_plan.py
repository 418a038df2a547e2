"""A plan for ragged batches, which `ragged_attention` would otherwise make anew in each layer."""

from typing import Any

import torch
from torch import Tensor

from weft_attn._api import eager
from weft_attn._api.streams import StreamOrder
from weft_attn._arguments.options import parse_options
from weft_attn._base.chip import chip_for
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._dispatch.planned import Buffers, Launches, Planning
from weft_attn._dispatch.prepared import PreparedCalls
from weft_attn.kernels.planner.schedule import Capacity, SubBatch
from weft_attn.kernels.tiles.items import Queue
from weft_attn.telemetry import _recorder
from weft_attn.telemetry._rings import capturing


class RaggedPlan:
    """For calls of one shape, without gradients. Calls with the same offset tensors share one planning.

    It holds so many `batches` at once. `fixed` has the options that shape a plan, such as `causal` and `window`.
    """

    def __init__(
        self, shape: Shape, device: torch.device, max_requests: int, max_tokens: int, batches: int = 1, **fixed: Any
    ) -> None:
        self._updates, self._calls, self._launches = PreparedCalls(), PreparedCalls(), None
        self._capacity, self._fixed = Capacity(max_requests, max_tokens, MAX_LENGTH), fixed
        self.nbytes, self._streams = 0, None
        self._planned: dict[int, tuple[Tensor, Tensor]] = {}
        if chip := chip_for(device, shape.dtype):
            self._launches = Launches(shape, chip, parse_options(fixed), self._capacity)
            self._buffers = first = self._launches.allocate(torch.empty(0, device=device), self._capacity)
            views = self._launches.views(first)
            self._batches = [first, *(_beside(first, views) for _ in range(1, batches))]
            self.nbytes = first.memory.nbytes + (batches - 1) * sum(map(_own_bytes, views))
            self._streams = StreamOrder(first.memory) if device.type == "cuda" else None
        _recorder.track_scratch(self, self.nbytes)

    def expire(self) -> None:
        """A new step may bring other offsets in the same tensors."""
        self._planned.clear()

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, batch: int = 0, **options: Any
    ) -> Any:
        """Batches that there is no room for take turns in the last one's buffers."""
        options.update(self._fixed)
        fits = q.shape[0] <= self._capacity.tokens and offsets.shape[0] - 1 <= self._capacity.requests
        if self._launches is None or not fits or capturing(q.device):  # a replay must not rely on our buffers
            return eager.ragged_attention(q, k, v, offsets, key_offsets, options)
        if self._streams is not None:
            self._streams.join()
        batch = min(batch, len(self._batches) - 1)
        self._buffers, planned = self._batches[batch], self._planned.get(batch)
        if planned is None or planned[0] is not offsets or planned[1] is not key_offsets:
            call = self._updates.get(key := (offsets.dtype, key_offsets.dtype)) or Planning(q.device, self._launches)
            call(self._buffers, offsets, key_offsets, None)
            self._updates.keep(key, call, offsets)
            self._planned[batch] = offsets, key_offsets
        return eager.ragged_attention(q, k, v, offsets, key_offsets, options, plan=self)


def _beside(buffers: Buffers, views: list[SubBatch]) -> Buffers:
    """For another batch. Partial results end with their call, so it shares them, but not their counters."""
    tensors = [
        SubBatch(Queue(*map(torch.empty_like, queue)), parts and parts._replace(arrivals=parts.arrivals.clone()))
        for queue, parts, *_ in views
    ]
    addresses = [tuple(group and tuple(map(Tensor.data_ptr, group)) for group in groups) for groups in tensors]
    return buffers._replace(sub_batches=addresses, tensors=tensors)


def _own_bytes(sub_batch: SubBatch) -> int:
    queue, partials, *_ = sub_batch
    return sum(buffer.nbytes for buffer in queue) + (partials.arrivals.nbytes if partials else 0)
