"""Programs that fork and spawn. Each runs in a process of its own, which needs no torch."""

import os
import socket
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

PRELUDE = """
import multiprocessing, os, signal, sys, time
from prometheus_client import REGISTRY, CollectorRegistry
from weft_attn import telemetry
from weft_attn.telemetry import _recorder
from weft_attn.integrations import prometheus
from weft_attn.integrations.prometheus import _exporter, _relay

def call(times):
    for _ in range(times):
        with _recorder.time_reference():
            pass

def launches(registry=REGISTRY):
    samples = (sample for family in registry.collect() for sample in family.samples)
    return sorted(sample.value for sample in samples if sample.name == "weft_kernel_launches_total")

def wait_for(expected, registry=REGISTRY):
    while launches(registry) != expected:
        time.sleep(0.02)

def in_child(method, function, *arguments):
    child = multiprocessing.get_context(method).Process(target=function, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0

signal.alarm(60)
os.register_at_fork(after_in_child=lambda: signal.alarm(60))
"""
REFERENCE = {"kernel": "reference", "tier": "pytorch"}


@pytest.fixture
def run(tmp_path):
    def run(program, prelude=PRELUDE, **settings):
        (tmp_path / "program.py").write_text(prelude + program)
        environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONWARNINGS": "ignore::DeprecationWarning"} | settings
        done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stderr.decode()

    return run


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    return {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "shared")}


def shared_count(shared, **series):
    registry = CollectorRegistry()
    MultiProcessCollector(registry, shared["PROMETHEUS_MULTIPROC_DIR"])
    return registry.get_sample_value("weft_kernel_launches_total", series)


def test_two_transformers_processes_add_up_on_the_shared_page(run, shared):
    pytest.importorskip("transformers")
    program = """
import multiprocessing, torch, weft_attn, weft_attn.integrations.transformers

def call(times):
    for _ in range(times):
        weft_attn.attention(*torch.ones(3, 1, 1, 1, 16))

child = multiprocessing.get_context("fork").Process(target=call, args=(3,))
child.start()
call(2)
"""
    run(program, prelude="", TRITON_INTERPRET="0", **shared)
    assert shared_count(shared, **REFERENCE) == 5


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_shared_page_counts_each_call_once(run, shared, method):
    program = f"""
prometheus.register()
if __name__ == "__main__":
    call(2)
    in_child({method!r}, call, 3)
    in_child({method!r}, call, 0)
    call(1)
"""
    assert run(program, **shared) == ""
    assert shared_count(shared, **REFERENCE) == 6
    assert len(os.listdir(shared["PROMETHEUS_MULTIPROC_DIR"])) == 2 * 3


def test_a_process_that_serves_the_shared_page_is_on_it_once(run, shared):
    program = """
from prometheus_client.multiprocess import MultiProcessCollector

call(2)
prometheus.register()
wait_for([2], MultiProcessCollector(None))
MultiProcessCollector(REGISTRY)
assert launches() == [2]
"""
    assert run(program, **shared) == ""


def test_a_missing_shared_folder_costs_one_warning(run, tmp_path):
    log = run("prometheus.register(); call(2)", PROMETHEUS_MULTIPROC_DIR=str(tmp_path / "absent"))
    assert len(log.splitlines()) == 1 and "cannot publish" in log and "absent" in log


def test_a_child_forked_under_our_locks_starts_from_zero(run):
    program = """
def child():
    assert telemetry.snapshot() == telemetry.Snapshot()
    prometheus.register(CollectorRegistry())
    prometheus.start_exporter()
    call(3)
    assert launches() == [3]

prometheus.register()
call(2)
_recorder.count_fallback("dtype"), _recorder.count_compilation("decode", 1), _recorder.count_verification("match")
_recorder.track_scratch(child, 8)
with _recorder._lock, _exporter._lock:
    in_child("fork", child)
assert launches() == [2]
"""
    assert run(program) == ""


def test_a_forked_child_leaves_its_parents_port_and_takes_the_next(run):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = """
def child(parents_socket):
    assert parents_socket.fileno() == -1
    call(1)
    assert _exporter._server.server_address[1] > port

port = prometheus.start_exporter()
in_child("fork", child, _exporter._server.socket)
"""
    assert run(program, WEFT_METRICS_PORT=f"{port}-{port + 20}") == ""


def test_each_api_server_of_a_supervisor_shows_its_own_workers(run, tmp_path):
    """The processes of vLLM's --data-parallel-multi-port-external-lb. Each loads the plugin."""
    program = """
def worker(calls):
    _relay.collect_from_workers()
    call(calls)
    _relay.publish_in_background({"engine": str(calls)})
    wait_for([calls])

def api_server(calls):
    _relay.collect_from_workers()
    _relay.collect_from_workers()
    in_child("spawn", worker, calls)
    assert launches() == [calls]

if __name__ == "__main__":
    _relay.collect_from_workers()
    in_child("spawn", api_server, 2)
    in_child("spawn", api_server, 3)
    assert launches() == [2, 3]
"""
    assert run(program) == ""
    assert not list(tmp_path.glob("weft-*"))


@pytest.mark.gpu
def test_a_gpus_last_launches_reach_the_shared_page_at_exit(run, shared):
    program = """
signal.alarm(300)  # for Triton to compile
import torch, weft_attn

prometheus.register()
for _ in range(3):
    weft_attn.attention(*torch.ones(3, 1, 1, 1, 16, device="cuda", dtype=torch.float16))
in_child("fork", telemetry.snapshot)
"""
    run(program, **shared)
    assert shared_count(shared, kernel="decode", tier="portable") == 3
