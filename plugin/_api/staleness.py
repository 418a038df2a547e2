"""Whether a call brings the batch that its plan was updated with, as far as the host can tell without waiting."""

from operator import is_

import torch
from torch import Tensor

from weft_attn._arguments import contents
from weft_attn.telemetry._rings import capturing

Layout = tuple[Tensor, ...]  # offsets, key lengths and the page table

CHANGED = "its offsets, key lengths or page table are not those of the plan's last update"
UNTRACKED = "torch does not count the writes to tensors that were made in inference mode"
CAPTURED = "a CUDA graph may have updated the plan since"


class PlannedBatch:
    """It holds the tensors, so that no others can take their addresses."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._versions = layout, _versions(layout)
        self._copies = [tensor.clone() for tensor in layout] if contents.should_check(layout[0]) else None

    def differs(self, layout: Layout) -> bool | None:
        """By their contents, if those may be read."""
        if self._copies is None or not contents.should_check(layout[0]):
            return None
        return not all(map(torch.equal, self._copies, layout))

    def doubt(self, layout: Layout, captured: bool) -> str | None:
        """Why the plan may not fit this batch. In a graph, only a change counts: a replay takes the plan as it is."""
        if self._copies and not captured and (differs := self.differs(layout)) is not None:
            return CHANGED if differs else None
        same = all(map(is_, layout, self._layout)) or all(map(_same_memory, layout, self._layout))
        if not same or _versions(layout) != self._versions:
            return CHANGED
        doubt = CAPTURED if captured else UNTRACKED if None in self._versions else None
        return None if doubt is None or capturing(layout[0].device) else doubt


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _versions(layout: Layout) -> list[int | None]:
    return [None if tensor.is_inference() else tensor._version for tensor in layout]
