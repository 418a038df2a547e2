"""Real worker processes, which are killed or cannot write while they are being scraped."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from weft_attn.integrations.prometheus import _folder
from weft_attn.integrations.prometheus._relay import collect_from_workers

WORKER = """
import sys
from weft_attn.telemetry import _recorder
from weft_attn.integrations.prometheus import _publisher, _relay

_publisher._PERIOD_SECONDS = 0.01
_relay.publish_in_background({"rank": sys.argv[1]})
for request in sys.stdin:
    with _recorder.time_reference():
        print(request, end="", flush=True)
"""


class Worker:
    def __init__(self, rank):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen([sys.executable, "-P", "-c", WORKER, rank], text=True, **pipes)
        self.rank, self.served = rank, 0

    def serve(self):
        print("request", file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "request\n"
        self.served += 1

    def kill(self):
        """Returns what it logged."""
        self.process.kill()
        return self.process.communicate()[1] if self.process.returncode is None else ""


class Server:
    """Checks at every scrape that no count has gone backwards."""

    def __init__(self):
        self.registry, self.seen = CollectorRegistry(), {}
        collect_from_workers(self.registry)
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self.registry = CollectorRegistry()
            MultiProcessCollector(self.registry)

    def launches(self, rank):
        counting = (family for family in self.registry.collect() if family.type != "gauge")
        counts = {(s.name, *sorted(s.labels.items())): s.value for family in counting for s in family.samples}
        assert all(value >= self.seen.get(series, 0) for series, value in counts.items())
        self.seen |= counts
        return counts.get(("weft_kernel_launches_total", ("kernel", "reference"), ("rank", rank), ("tier", "pytorch")))

    def load(self, *workers, seconds=0.3):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for worker in workers:
                worker.serve()
                self.launches(worker.rank)

    def wait_for(self, rank, launches):
        deadline = time.monotonic() + 30
        while self.launches(rank) != launches and time.monotonic() < deadline:
            time.sleep(0.01)
        assert self.launches(rank) == launches


@pytest.fixture(params=["one API server", "several"])
def server(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv(_folder._OUR_VARIABLE, "")
    monkeypatch.delenv(_folder._OUR_VARIABLE)  # and again after the test
    if request.param == "several":
        (tmp_path / "host").mkdir()
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "host"))
    return Server()


@pytest.fixture
def start_worker(server):
    def start(rank):
        worker = Worker(rank)
        stack.callback(worker.kill)
        worker.serve()
        return worker

    with ExitStack() as stack:
        yield start


def test_a_killed_worker_keeps_its_counts_and_the_rest_go_on(server, start_worker):
    victim, survivor = start_worker("0"), start_worker("1")
    server.load(victim, survivor)
    server.wait_for("0", victim.served)
    published = victim.served
    victim.serve()
    victim.kill()  # perhaps in the middle of a write
    last = server.launches("0")
    assert last in (published, published + 1)

    successor = start_worker("0")
    server.load(survivor, successor)
    server.wait_for("0", last + successor.served)
    server.wait_for("1", survivor.served)


def test_a_full_disk_costs_one_warning_and_no_count(server, start_worker):
    worker = start_worker("0")
    server.wait_for("0", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    server.load(worker)
    assert "cannot publish" in worker.process.stderr.readline()
    server.load(worker)
    assert server.launches("0") == 1

    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, limits)
    server.wait_for("0", worker.served)
    assert worker.kill() == ""


def test_a_folder_that_is_unwritable_from_the_start_costs_no_count(server, start_worker, tmp_path):
    """A file takes its place, since root may write whatever the mode says."""
    folder = tmp_path / os.environ.get("PROMETHEUS_MULTIPROC_DIR", os.environ[_folder._OUR_VARIABLE])
    if folder.exists():
        folder.rmdir()
    folder.touch()
    worker = start_worker("0")
    assert "cannot publish" in worker.process.stderr.readline()
    server.load(worker)
    assert server.launches("0") is None

    folder.unlink()
    folder.mkdir(mode=0o700, exist_ok=True)
    server.wait_for("0", worker.served)


def test_the_next_server_clears_up_after_a_killed_one_but_not_a_live_one(server, start_worker, tmp_path):
    others = {tmp_path / "host" / "counter_1.db", tmp_path / "weft-metrics-notes" / "counter_1.db"}
    for file in others:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        file.write_bytes(bytes(8))
    worker = start_worker("0")
    server.wait_for("0", 1)
    Server()
    assert server.launches("0") == 1

    worker.kill()
    assert not list(Server().registry.collect())
    assert set(tmp_path.glob("*/*")) == others
