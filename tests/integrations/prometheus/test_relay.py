import os
import resource
import shutil
import stat
import tempfile
import threading

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from weft_attn import telemetry
from weft_attn.integrations.prometheus import _relay
from weft_attn.integrations.prometheus._families import families
from weft_attn.integrations.prometheus._relay import Publisher, collect_from_workers, publish_in_background


def snapshot(launches):
    counts = tuple(launches * (bucket % 3) for bucket in range(len(telemetry.BUCKETS) + 1))
    measured = telemetry.Measured(telemetry.Histogram(counts, 0.5), bytes=1e9, flops=1e20)
    activity = telemetry.Activity(launches, 0, {"small": measured, "huge": measured}, saved_bytes=launches << 40)
    return telemetry.Snapshot(
        activity={telemetry.Series(kernel, "portable"): activity for kernel in ("prefill", "decode")},
        dropped=launches,
        fallbacks={"dtype": 2},
        scratch_bytes=100 * launches,
    )


def values(metrics):
    return {(m.type, s.name, *sorted(s.labels.items())): s.value for m in metrics for s in m.samples}


def dropped(registry, rank="0"):
    return registry.get_sample_value("weft_dropped_samples_total", {"rank": rank})


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(_relay, "_publishing_process", None)


@pytest.fixture
def registry():
    registry = CollectorRegistry()
    collect_from_workers(registry)
    return registry


@pytest.mark.parametrize("multiprocess_host", [False, True])
def test_every_workers_totals_arrive_unchanged(registry, tmp_path, multiprocess_host):
    if multiprocess_host:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)
    expected = {}
    for rank in range(2):
        labels = {"model_name": 'org/mödel "1"', "rank": str(rank)}
        publisher = Publisher(labels)
        publisher.publish(snapshot(1))
        publisher.publish(snapshot(5 + rank))
        expected |= values(families(snapshot(5 + rank), labels))
    assert values(registry.collect()) == expected


def test_a_restarted_worker_adds_to_its_predecessors_counts_and_replaces_its_gauges(registry):
    for launches in (5, 1):
        Publisher({"rank": "0"}).publish(snapshot(launches))
    assert dropped(registry) == 6
    decode = {"rank": "0", "kernel": "decode", "tier": "portable"}
    assert registry.get_sample_value("weft_shared_prefix_saved_bytes_total", decode) == 6 << 40
    assert registry.get_sample_value("weft_scratch_bytes", {"rank": "0"}) == 100


def test_without_a_worker_there_is_no_file_and_no_metric(registry, tmp_path):
    assert generate_latest(registry) == b""
    assert not list(tmp_path.iterdir())


def test_files_are_private(registry, tmp_path):
    Publisher({}).publish(snapshot(1))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_a_folder_open_to_others_is_neither_read_nor_written(registry, tmp_path, caplog):
    Publisher({}).publish(snapshot(1))
    (folder,) = tmp_path.iterdir()
    folder.chmod(0o777)
    assert generate_latest(registry) == b""
    Publisher({}).publish(snapshot(1))
    assert "not a folder private to this user" in caplog.text


def test_a_server_started_by_another_keeps_its_own_metrics(registry):
    Publisher({"rank": "0"}).publish(snapshot(1))
    inner = CollectorRegistry()
    collect_from_workers(inner)
    Publisher({"rank": "0"}).publish(snapshot(7))
    assert (dropped(registry), dropped(inner)) == (1, 7)


def test_failed_writes_warn_once_and_are_made_up_for(registry, tmp_path, caplog):
    publisher = Publisher({"rank": "0"})
    publisher.publish(snapshot(1))
    (folder,) = tmp_path.iterdir()
    files = set(folder.iterdir())

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))  # writes now fail, as on a full disk
    try:
        publisher.publish(snapshot(2))
        publisher.publish(snapshot(3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (dropped(registry), len(caplog.records), set(folder.iterdir())) == (1, 1, files)

    publisher.publish(snapshot(3))
    assert dropped(registry) == 3


def test_a_folder_that_a_cleaner_removed_comes_back(registry, tmp_path):
    publisher = Publisher({"rank": "0"})
    publisher.publish(snapshot(1))
    shutil.rmtree(*tmp_path.iterdir())
    publisher.publish(snapshot(2))
    assert dropped(registry) == 2


def test_a_worker_that_nobody_collects_from_names_the_remedy(caplog):
    publish_in_background({})
    assert "set WEFT_METRICS_PORT" in caplog.text


@pytest.mark.parametrize(("enabled", "threads"), [(True, 1), (False, 0)])
def test_one_thread_publishes_unless_metrics_are_off(registry, monkeypatch, enabled, threads):
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.daemon))
    monkeypatch.setattr(telemetry, "enabled", lambda: enabled)
    publish_in_background({})
    publish_in_background({})
    assert started == [True] * threads
