"""A plan for ragged batches, which `ragged_attention` would otherwise make anew in each layer."""

from typing import Any

import torch
from torch import Tensor

from weft_attn._api import eager
from weft_attn._api.streams import StreamOrder
from weft_attn._arguments.options import Options
from weft_attn._base.chip import chip_for
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._dispatch.planned import Launches, Planning
from weft_attn._dispatch.prepared import PreparedCalls
from weft_attn.kernels.planner.schedule import Capacity
from weft_attn.telemetry import _recorder
from weft_attn.telemetry._rings import capturing


class RaggedPlan:
    """For causal calls of one shape, without gradients. Calls with the same offset tensors share one planning."""

    def __init__(self, shape: Shape, device: torch.device, max_requests: int, max_tokens: int) -> None:
        self._updates, self._calls, self._launches = PreparedCalls(), PreparedCalls(), None
        self.nbytes, self._streams = 0, None
        self._planned: tuple[Tensor | None, Tensor | None] = None, None
        if chip := chip_for(device, shape.dtype):
            capacity = Capacity(max_requests, max_tokens, MAX_LENGTH)
            self._launches = Launches(shape, chip, Options(causal=True), capacity)
            self._buffers = self._launches.allocate(torch.empty(0, device=device), capacity)
            self.nbytes = self._buffers.memory.nbytes
            self._streams = StreamOrder(self._buffers.memory) if device.type == "cuda" else None
        _recorder.track_scratch(self, self.nbytes)

    def expire(self) -> None:
        """A new step may bring other offsets in the same tensors."""
        self._planned = None, None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, **options: Any) -> Any:
        if self._streams is not None:
            self._streams.join()
        is_planned = self._planned[0] is offsets and self._planned[1] is key_offsets and not capturing(q.device)
        if self._launches is not None and not is_planned:
            call = self._updates.get(key := (offsets.dtype, key_offsets.dtype)) or Planning(q.device, self._launches)
            call(self._buffers, offsets, key_offsets, None)
            self._updates.keep(key, call, offsets)
            self._planned = offsets, key_offsets
        return eager.ragged_attention(q, k, v, offsets, key_offsets, {"causal": True, **options}, plan=self)
