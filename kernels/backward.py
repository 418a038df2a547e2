"""What the backward launchers of both tiers take."""

from typing import NamedTuple

from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.timer import Timer
from weft_attn.kernels.steps.statistics import Upstream
from weft_attn.kernels.tiles.batch import Layout
from weft_attn.kernels.tiles.views import View


class Backward(NamedTuple):
    """The backward pass of one call."""

    problem: Problem
    upstream: Upstream
    layout: Layout
    requests: int
    d_q: View
    d_k: View
    d_v: View
    timer: Timer | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The requests, and the token axes of q and k."""
        return self.requests, self.d_q.base.shape[-3], self.d_k.base.shape[-3]

    def tiles(self, tensor: View, size: int) -> int:
        """How many tiles `find_tile` numbers."""
        length, packed = tensor.base.shape[-3], self.layout.row_offsets is not None
        return length // size + self.requests if packed else -(-length // size) * self.requests
