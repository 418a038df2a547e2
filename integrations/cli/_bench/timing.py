"""Times a kernel as a server runs it: once in each layer of a CUDA graph."""

import math
import statistics
import time
from itertools import pairwise
from typing import NamedTuple

import torch

from weft_attn.integrations.cli._bench.batch import Call
from weft_attn.integrations.cli._bench.workload import Workload

_PAST_L2_BYTES = 400e6  # read between two visits to a layer
_LONG_FLOPS = 1e11  # from here on, more layers would only drive the GPU into its power limit


class Method(NamedTuple):
    rest_seconds: float  # so that each figure starts from an idle GPU
    replays: int
    replay_bytes: float  # what the layers of a replay may read, unless there is only one

    def layers(self, work: Workload) -> int:
        wanted = 2 if work.flops >= _LONG_FLOPS else max(4, math.ceil(_PAST_L2_BYTES / work.bytes))
        return int(max(1, min(wanted, work.max_layers, self.replay_bytes / work.bytes)))


CAREFUL = Method(rest_seconds=0.2, replays=15, replay_bytes=math.inf)
QUICK = Method(rest_seconds=0, replays=7, replay_bytes=2e9)  # for decodes, which stay under the power limit


def microseconds(call: Call, layers: int, method: Method) -> float:
    """The median replay, for each call. One more replay comes first, and is not timed."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(layers):
            call(layer)
    torch.cuda.synchronize()
    time.sleep(method.rest_seconds)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(method.replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1000 / layers
