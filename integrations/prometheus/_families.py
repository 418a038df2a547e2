"""The metrics' names, labels and help texts. A name that has been released never changes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, cast, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from weft_attn._host.metrics import Outcome
from weft_attn._host.versions import installed_version
from weft_attn.telemetry import BUCKETS, Snapshot

_SERIES = "kernel", "tier"
_SIZE = *_SERIES, "size"
_BOUNDS = [floatToGoString(bound) for bound in (*BUCKETS, float("inf"))]

# Each one's help text, then its labels.
_HISTOGRAMS = {"weft_kernel_duration_seconds": ("Duration of one launch of a Weft kernel.", *_SIZE)}
_COUNTERS = {
    "weft_kernel_moved_bytes_total": ("Bytes that the timed launches had to read and write.", *_SIZE),
    "weft_kernel_flops_total": ("Floating-point operations in the matrix products of the timed launches.", *_SIZE),
    "weft_kernel_launches_total": ("Launches that had work to do, timed or not.", *_SERIES),
    "weft_kernel_split_parts_total": ("Partial results that split-K computed and combined.", *_SERIES),
    "weft_shared_prefix_saved_bytes_total": (
        "Bytes of keys and values that launches did not have to read, because requests share a prefix.",
        *_SERIES,
    ),
    "weft_dropped_samples_total": ("Kernel launches whose duration was lost before it could be read.",),
    "weft_fallbacks_total": ("Calls that took the portable kernel in place of a Hopper kernel.", "reason"),
    "weft_verifications_total": (
        "Calls that were due for a check against the reference, under WEFT_VERIFY.",
        "outcome",
    ),
    "weft_compilations_total": ("Kernels compiled, or loaded from Triton's cache.", "phase"),
    "weft_compilation_seconds_total": ("Time spent compiling and loading kernels.", "phase"),
}
_GAUGES = {
    "weft_ready": ("1 once warm-up is over.",),
    "weft_layers": ("The model's attention layers in this worker.", "backend"),
    "weft_scratch_bytes": ("Device memory held by plans.",),
    "weft_device_peak_bytes_per_second": ("The GPU's memory bandwidth, by its data sheet.",),
    "weft_device_peak_flops_per_second": ("The GPU's rate of dense 16-bit matrix arithmetic, by its data sheet.",),
    "weft_build_info": ("Always 1; the labels name the releases in use.", "version", "torch_version", "triton_version"),
}
_KINDS: Any = {HistogramMetricFamily: _HISTOGRAMS, CounterMetricFamily: _COUNTERS, GaugeMetricFamily: _GAUGES}
_DEFINITIONS = {name: (kind, texts) for kind, definitions in _KINDS.items() for name, texts in definitions.items()}
OWN_LABELS = {"le", *(label for _, (_, *labels) in _DEFINITIONS.values() for label in labels)}


def families(snapshot: Snapshot, labels: Mapping[str, str]) -> list[Metric]:
    """The metrics that `snapshot` amounts to, with `labels` on every series."""
    by_name = {name: _family(name, labels) for name in _DEFINITIONS}
    for name, own, *value in samples(snapshot):
        by_name[name].add_metric([*labels.values(), *own], *(_cumulative(*value) if name in _HISTOGRAMS else value))
    return list(by_name.values())


def blank(name: str, own: Sequence[str], labels: Mapping[str, str]) -> Metric:
    """A metric with one series, at zero."""
    metric = _family(name, labels)
    metric.add_metric(
        [*labels.values(), *own], *(_cumulative(*[0] * (len(_BOUNDS) + 1)) if name in _HISTOGRAMS else [0])
    )
    return cast(Metric, metric)


def _family(name: str, labels: Mapping[str, str]) -> Any:
    kind, (help, *own) = _DEFINITIONS[name]
    return kind(name, help, labels=[*labels, *own])


def _cumulative(*values: float) -> tuple[list[tuple[str, float]], float]:
    *counts, total = values
    return list(zip(_BOUNDS, accumulate(counts), strict=True)), total


def samples(snapshot: Snapshot) -> Iterator[tuple[Any, ...]]:
    """Each has its metric's name, the values of the labels, and a number, or a histogram's counts and sum."""
    for series, activity in snapshot.activity.items():
        yield "weft_kernel_launches_total", series, activity.launches
        yield "weft_kernel_split_parts_total", series, activity.split_parts
        yield "weft_shared_prefix_saved_bytes_total", series, activity.saved_bytes
        for size, (latency, moved, flops) in activity.sizes.items():
            yield "weft_kernel_duration_seconds", (*series, size), *latency.counts, latency.seconds
            yield "weft_kernel_moved_bytes_total", (*series, size), moved
            yield "weft_kernel_flops_total", (*series, size), flops
    yield "weft_dropped_samples_total", [], snapshot.dropped
    for reason, count in snapshot.fallbacks.items():
        yield "weft_fallbacks_total", [reason], count
    for outcome in get_args(Outcome):
        yield "weft_verifications_total", [outcome], snapshot.verifications.get(outcome, 0)
    # Both phases are there from the start, since `increase` misses the step with which a series appears.
    for phase in "warmup", "serving":
        totals = [total for (_, when), total in snapshot.compilations.items() if when == phase]
        yield "weft_compilations_total", [phase], sum(total.launches for total in totals)
        yield "weft_compilation_seconds_total", [phase], sum(total.seconds for total in totals)
    yield "weft_ready", [], float(snapshot.ready)
    if snapshot.layers:
        yield "weft_layers", ["weft"], snapshot.layers.served
        yield "weft_layers", ["other"], snapshot.layers.total - snapshot.layers.served
    yield "weft_scratch_bytes", [], snapshot.scratch_bytes
    if snapshot.peaks:
        yield "weft_device_peak_bytes_per_second", [], snapshot.peaks.bytes_per_second
        yield "weft_device_peak_flops_per_second", [], snapshot.peaks.flops_per_second
    yield "weft_build_info", [installed_version(name) or "unknown" for name in ("weft-attn", "torch", "triton")], 1
