"""The latency that Weft exports agrees with the profiler's, for launches replayed from a CUDA graph."""

import re
import statistics

import pytest
import torch
from batches import Batch
from prometheus_client import CollectorRegistry
from torch.profiler import ProfilerActivity, profile

import weft_attn
from weft_attn import telemetry
from weft_attn.integrations.prometheus import register

pytestmark = pytest.mark.gpu

REPLAYS = 200
KERNELS = re.compile("_attend|_prefill")


def exported(kernel):
    """The seconds and the count of the kernel's histogram, as Prometheus would read them."""
    telemetry.flush()
    registry = CollectorRegistry()
    register(registry)
    samples = [s for family in registry.collect() for s in family.samples if s.labels.get("kernel") == kernel]
    totals = [sum(s.value for s in samples if s.name == f"weft_kernel_duration_seconds_{n}") for n in ("sum", "count")]
    return torch.tensor(totals, dtype=torch.float64)


@pytest.mark.parametrize(
    ("kernel", "lengths"),
    [
        pytest.param("decode", [(1, 512)] * 4, id="small decode"),
        pytest.param("decode", [(1, 8192)] * 16, id="long decode"),
        pytest.param("prefill", [(4096, 4096)], id="prefill"),
    ],
)
def test_the_exported_mean_is_within_a_tenth_or_two_microseconds_of_the_profilers(kernel, lengths):
    batch = Batch("paged", lengths, heads=32, kv_heads=8, dim=128, page_size=64, dtype=torch.bfloat16)
    plan = weft_attn.plan_attention(*batch.arguments, causal=True, max_query_length=lengths[0][0])
    out = weft_attn.paged_attention(*batch.arguments, plan)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weft_attn.paged_attention(*batch.arguments, plan, out=out)
    graph.replay()

    before = exported(kernel)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(REPLAYS):
            graph.replay()
            torch.cuda.synchronize()  # else a dependent launch starts early, and the profiler counts its wait
    seconds, count = (exported(kernel) - before).tolist()

    durations = [event.time_range.elapsed_us() for event in profiler.events() if KERNELS.match(event.name)]
    threshold = statistics.mean(durations) / 2  # a prefill's plan may also launch the decode kernel, with no work
    ours, theirs = 1e6 * seconds / count, statistics.mean(us for us in durations if us > threshold)
    print(f"exported {ours:.2f} us, profiler {theirs:.2f} us, over {count:.0f} launches")
    assert count == REPLAYS
    assert ours == pytest.approx(theirs, rel=0.1, abs=2)
