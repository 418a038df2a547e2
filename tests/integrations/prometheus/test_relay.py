import os
import resource
import shutil
import stat
import tempfile
import threading
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from weft_attn import telemetry
from weft_attn.integrations.prometheus import _publisher
from weft_attn.integrations.prometheus._families import families
from weft_attn.integrations.prometheus._publisher import Publisher
from weft_attn.integrations.prometheus._relay import collect_from_workers, publish_in_background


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
    monkeypatch.setattr(_publisher, "_publishers", {})


@pytest.fixture
def registry():
    registry = CollectorRegistry()
    collect_from_workers(registry)
    return registry


@pytest.mark.parametrize("multiprocess_mode", [False, True])
def test_every_workers_totals_arrive_unchanged(registry, tmp_path, multiprocess_mode):
    if multiprocess_mode:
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


def test_series_that_come_and_go_between_writes(registry):
    publisher = Publisher({})
    publisher.publish(telemetry.Snapshot())
    publisher.publish(snapshot(1))
    publisher.labels = {"rank": "0"}
    publisher.publish(snapshot(1))
    assert values(registry.collect()) == values(families(snapshot(1), publisher.labels))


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


DAMAGE = {
    "overwritten": lambda file: file.write_bytes(b"\xff\x00\x00\x00" + b"damaged" * 5),
    "truncated": lambda file: os.truncate(file, 100),
    "cut to a byte": lambda file: os.truncate(file, 1),
    "not JSON": lambda file: file.write_bytes(file.read_bytes().replace(b"[", b"(")),
    "unreadable": lambda file: (file.unlink(), file.mkdir()),
    "gone once listed": lambda file: (file.unlink(), file.symlink_to("absent")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_once_and_hides_no_other(registry, tmp_path, caplog, damage):
    Publisher({"rank": "0"}).publish(snapshot(1))
    (file,) = tmp_path.glob("*/counter*")
    Publisher({"rank": "1"}).publish(snapshot(2))
    DAMAGE[damage](file)
    assert [dropped(registry, "0"), dropped(registry, "1")] == [None, 2]
    assert len(caplog.records) == 1 and str(file) in caplog.text


@pytest.mark.parametrize("damage", [DAMAGE["truncated"], Path.unlink])
def test_an_idle_worker_mends_its_files(registry, tmp_path, caplog, damage):
    publisher = Publisher({"rank": "0"})
    publisher.publish(snapshot(1))
    (file,) = tmp_path.glob("*/counter*")
    damage(file)
    publisher.publish(snapshot(1))
    assert dropped(registry) == 1
    assert len(caplog.records) == 1 and str(file) in caplog.text


def test_whoever_may_read_the_hosts_files_may_read_ours(tmp_path):
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path)
    (tmp_path / "counter_1.db").touch()
    Publisher({}).publish(snapshot(1))
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_the_thread_outlives_an_exception(registry, monkeypatch, caplog):
    snapshots, publisher = [snapshot(3), None, None], Publisher({"rank": "0"})

    def take():
        if len(snapshots) == 1:
            publisher._exiting.set()
        return snapshots.pop()

    monkeypatch.setattr(_publisher, "_PERIOD_SECONDS", 0)
    monkeypatch.setattr(telemetry, "snapshot", take)
    publisher._run()
    assert (dropped(registry), len(caplog.records)) == (3, 1)


def test_a_worker_that_nobody_collects_from_names_the_remedy(caplog):
    publish_in_background({})
    assert "set WEFT_METRICS_PORT" in caplog.text


@pytest.mark.parametrize(("enabled", "threads"), [(True, 1), (False, 0)])
def test_one_thread_publishes_unless_metrics_are_off(registry, monkeypatch, enabled, threads):
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.daemon))
    monkeypatch.setattr(Publisher, "_finish", lambda publisher: None)
    monkeypatch.setattr(telemetry, "enabled", lambda: enabled)
    publish_in_background({})
    publish_in_background({})
    assert started == [True] * threads
