"""The metrics' names, labels and help texts. A name that has been released never changes."""

import functools
from collections.abc import Callable, Mapping
from importlib import metadata
from itertools import accumulate
from typing import Any, NamedTuple, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from weft_attn._host.metrics import Outcome
from weft_attn.telemetry import BUCKETS, Histogram, Snapshot

_Values = Mapping[tuple[str, ...], Any]  # by the values of the labels
_Reader = Callable[[Snapshot], _Values]

_SERIES = "kernel", "tier"
_SIZE = *_SERIES, "size"
_BOUNDS = [floatToGoString(bound) for bound in (*BUCKETS, float("inf"))]


class _Definition(NamedTuple):
    kind: type[CounterMetricFamily | GaugeMetricFamily | HistogramMetricFamily]
    name: str
    help: str
    read: _Reader
    labels: tuple[str, ...] = ()


_counter = functools.partial(_Definition, CounterMetricFamily)
_gauge = functools.partial(_Definition, GaugeMetricFamily)
_histogram = functools.partial(_Definition, HistogramMetricFamily)


def _by_series(field: str) -> _Reader:
    return lambda snapshot: {series: getattr(activity, field) for series, activity in snapshot.activity.items()}


def _by_size(field: str) -> _Reader:
    return lambda snapshot: {
        (*series, size): getattr(measured, field)
        for series, activity in snapshot.activity.items()
        for size, measured in activity.sizes.items()
    }


def _by_phase(field: str) -> _Reader:
    """Both phases are there from the start, since `increase` misses the step with which a series appears."""
    return lambda snapshot: {
        (phase,): sum(getattr(total, field) for (_, when), total in snapshot.compilations.items() if when == phase)
        for phase in ("warmup", "serving")
    }


def _single(field: str) -> _Reader:
    return lambda snapshot: {(): float(getattr(snapshot, field))}


def _peak(field: str) -> _Reader:
    return lambda snapshot: {(): getattr(snapshot.peaks, field)} if snapshot.peaks else {}


def _layers(snapshot: Snapshot) -> _Values:
    if snapshot.layers is None:
        return {}
    served, total = snapshot.layers
    return {("weft",): served, ("other",): total - served}


@functools.cache
def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # ROCm's builds of PyTorch bring Triton under another name
        return "unknown"


_DEFINITIONS = (
    _histogram("weft_kernel_duration_seconds", "Duration of one launch of a Weft kernel.", _by_size("latency"), _SIZE),
    _counter(
        "weft_kernel_moved_bytes_total",
        "Bytes that the timed launches had to read and write.",
        _by_size("bytes"),
        _SIZE,
    ),
    _counter(
        "weft_kernel_flops_total",
        "Floating-point operations in the matrix products of the timed launches.",
        _by_size("flops"),
        _SIZE,
    ),
    _counter(
        "weft_kernel_launches_total", "Launches that had work to do, timed or not.", _by_series("launches"), _SERIES
    ),
    _counter(
        "weft_kernel_split_parts_total",
        "Partial results that split-K computed and combined.",
        _by_series("split_parts"),
        _SERIES,
    ),
    _counter(
        "weft_shared_prefix_saved_bytes_total",
        "Bytes of keys and values that launches did not have to read, because requests share a prefix.",
        _by_series("saved_bytes"),
        _SERIES,
    ),
    _counter(
        "weft_dropped_samples_total",
        "Kernel launches whose duration was lost before it could be read.",
        _single("dropped"),
    ),
    _counter(
        "weft_fallbacks_total",
        "Calls that took the portable kernel in place of a Hopper kernel.",
        lambda snapshot: {(reason,): count for reason, count in snapshot.fallbacks.items()},
        ("reason",),
    ),
    _counter(
        "weft_verifications_total",
        "Calls that were due for a check against the reference, under WEFT_VERIFY.",
        lambda snapshot: {(outcome,): snapshot.verifications.get(outcome, 0) for outcome in get_args(Outcome)},
        ("outcome",),
    ),
    _counter(
        "weft_compilations_total", "Kernels compiled, or loaded from Triton's cache.", _by_phase("launches"), ("phase",)
    ),
    _counter(
        "weft_compilation_seconds_total", "Time spent compiling and loading kernels.", _by_phase("seconds"), ("phase",)
    ),
    _gauge("weft_ready", "1 once warm-up is over.", _single("ready")),
    _gauge("weft_layers", "The model's attention layers in this worker.", _layers, ("backend",)),
    _gauge("weft_scratch_bytes", "Device memory held by plans.", _single("scratch_bytes")),
    _gauge(
        "weft_device_peak_bytes_per_second", "The GPU's memory bandwidth, by its data sheet.", _peak("bytes_per_second")
    ),
    _gauge(
        "weft_device_peak_flops_per_second",
        "The GPU's rate of dense 16-bit matrix arithmetic, by its data sheet.",
        _peak("flops_per_second"),
    ),
    _gauge(
        "weft_build_info",
        "Always 1; the labels name the releases in use.",
        lambda snapshot: {tuple(map(_version, ("weft-attn", "torch", "triton"))): 1},
        ("version", "torch_version", "triton_version"),
    ),
)


def families(snapshot: Snapshot, labels: Mapping[str, str]) -> list[Metric]:
    """The metrics that `snapshot` amounts to, with `labels` on every series."""
    return [_family(definition, snapshot, labels) for definition in _DEFINITIONS]


def _family(definition: _Definition, snapshot: Snapshot, labels: Mapping[str, str]) -> Metric:
    family = definition.kind(definition.name, definition.help, labels=[*labels, *definition.labels])
    for own, value in definition.read(snapshot).items():
        if isinstance(family, HistogramMetricFamily):
            family.add_metric([*labels.values(), *own], _buckets(value), value.seconds)
        else:
            family.add_metric([*labels.values(), *own], value)
    return family


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    return list(zip(_BOUNDS, accumulate(histogram.counts), strict=True))
