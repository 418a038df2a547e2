import re
from importlib import metadata

import pytest
import torch
from batches import DEVICE
from deploy.kit import ROOT, needs, run
from prometheus_client import CollectorRegistry, Counter, generate_latest

import weft_attn
from weft_attn import telemetry
from weft_attn.integrations.prometheus import register
from weft_attn.telemetry._peaks import PEAKS
from weft_attn.telemetry._rings import _SERIES
from weft_attn.telemetry._series import SIZES

PAGE = (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8")


@pytest.fixture
def registry(monkeypatch):
    """Shows a process that has something to say in every metric."""
    latency = telemetry.Histogram((2, 0, 3, *[0] * (len(telemetry.BUCKETS) - 3), 1), 7.5)
    sizes = {"large": telemetry.Measured(latency, 12, 13)}
    activity = telemetry.Activity(launches=10, split_parts=11, sizes=sizes, saved_bytes=17)
    snapshot = telemetry.Snapshot(
        dropped=4,
        fallbacks={"dtype": 9},
        activity={telemetry.Series("decode", "portable"): activity},
        compilations={
            ("attend", "warmup"): telemetry.Compilations(2, 1.5),
            ("plan", "warmup"): telemetry.Compilations(1, 0.25),
        },
        ready=True,
        layers=telemetry.Layers(30, 32),
        scratch_bytes=14,
        peaks=telemetry.Peaks(15, 16),
        verifications={"match": 18, "mismatch": 19},
    )
    monkeypatch.setattr(telemetry, "snapshot", lambda: snapshot)
    registry = CollectorRegistry()
    register(registry)
    return registry


def samples(registry):
    return [sample for family in registry.collect() for sample in family.samples]


def test_a_launch_shows_once_however_often_we_register():
    registry = CollectorRegistry()
    register(registry)
    register(registry)

    def counts():
        telemetry.flush()
        series = {"kernel": "write_cache", "tier": "portable"}
        return [s.value for s in samples(registry) if (s.name, s.labels) == ("weft_kernel_launches_total", series)]

    before = sum(counts())
    kv, cache = torch.ones(1, 1, 16, device=DEVICE), torch.zeros(1, 16, 1, 16, device=DEVICE)
    weft_attn.write_cache(kv, kv, cache, cache.clone(), torch.tensor([3], device=DEVICE))
    assert counts() == [before + 1]


def test_buckets_are_cumulative(registry):
    buckets = [sample for sample in samples(registry) if "le" in sample.labels]
    assert [float(bucket.labels["le"]) for bucket in buckets] == [*telemetry.BUCKETS, float("inf")]
    assert [bucket.value for bucket in buckets] == [2, 2, *[5] * (len(telemetry.BUCKETS) - 2), 6]


def test_names_and_values(registry):
    assert {(s.name, *s.labels.values()): s.value for s in samples(registry) if "le" not in s.labels} == {
        ("weft_kernel_duration_seconds_count", "decode", "portable", "large"): 6,
        ("weft_kernel_duration_seconds_sum", "decode", "portable", "large"): 7.5,
        ("weft_kernel_moved_bytes_total", "decode", "portable", "large"): 12,
        ("weft_kernel_flops_total", "decode", "portable", "large"): 13,
        ("weft_kernel_launches_total", "decode", "portable"): 10,
        ("weft_kernel_split_parts_total", "decode", "portable"): 11,
        ("weft_shared_prefix_saved_bytes_total", "decode", "portable"): 17,
        ("weft_dropped_samples_total",): 4,
        ("weft_fallbacks_total", "dtype"): 9,
        ("weft_verifications_total", "match"): 18,
        ("weft_verifications_total", "mismatch"): 19,
        ("weft_verifications_total", "skipped"): 0,
        ("weft_compilations_total", "warmup"): 3,
        ("weft_compilations_total", "serving"): 0,
        ("weft_compilation_seconds_total", "warmup"): 1.75,
        ("weft_compilation_seconds_total", "serving"): 0,
        ("weft_ready",): 1,
        ("weft_layers", "weft"): 30,
        ("weft_layers", "other"): 2,
        ("weft_scratch_bytes",): 14,
        ("weft_device_peak_bytes_per_second",): 15,
        ("weft_device_peak_flops_per_second",): 16,
        ("weft_build_info", *map(metadata.version, ("weft-attn", "torch", "triton"))): 1,
    }


def test_what_is_not_known_is_not_exported(registry, monkeypatch):
    monkeypatch.setattr(telemetry, "snapshot", telemetry.Snapshot)
    assert not [sample for sample in samples(registry) if re.match("weft_(device|layers|kernel)", sample.name)]


@needs("promtool")
def test_promtool_has_no_remark(registry):
    assert run("promtool", "check", "metrics", input=generate_latest(registry).decode()) == ""


def test_the_reference_lists_each_metric_with_its_type_and_labels(registry):
    rows = re.findall(r"^\| `(weft_\w+)` \| (\w+) \|(.*?)\|", PAGE, re.MULTILINE)
    assert {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows} == {
        family.name + "_total" * (family.type == "counter"): (family.type, family.samples[0].labels.keys() - {"le"})
        for family in registry.collect()
    }


def test_the_reference_lists_the_labels_values_and_the_gpus():
    assert {*SIZES, *PEAKS, *(name for series in _SERIES for name in series)} <= set(re.findall(r"`([^`\n]+)`", PAGE))


def test_a_collector_that_fails_costs_one_warning_and_not_the_hosts_page(monkeypatch, caplog):
    monkeypatch.setattr(telemetry, "snapshot", lambda: 1 / 0)
    registry = CollectorRegistry(auto_describe=True)
    register(registry)
    Counter("requests", "The host's own", registry=registry).inc()
    assert all(b"requests_total 1.0" in generate_latest(registry) for _ in range(2))
    assert caplog.messages == ["Weft cannot collect its metrics: ZeroDivisionError: division by zero"]


def test_nothing_shows_with_metrics_off(monkeypatch):
    monkeypatch.setattr(telemetry, "enabled", lambda: False)
    registry = CollectorRegistry()
    register(registry)
    assert generate_latest(registry) == b""
