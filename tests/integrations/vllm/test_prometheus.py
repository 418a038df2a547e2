"""A real Prometheus, with the files in deploy/, scrapes a real `vllm serve`.

The server keeps its metrics in a folder, as one with several API servers does, and forks its engine.
test_serve_cpu.py has the other way of each.
"""

import json
import math
import re
import resource
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import yaml
from deploy.kit import DASHBOARD, DEPLOY, ROOT, RULES, dashboard_queries, interpolate, needs, run

from weft_attn.integrations.prometheus._publisher import _PERIOD_SECONDS

pytestmark = [pytest.mark.vllm, needs("prometheus", "promtool")]

TRACKS = "baseline", "canary"
PATIENCE_SECONDS = 120


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE_SECONDS) as reply:
        return reply.read().decode()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return True
        time.sleep(0.5)
    return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def exporter_port():
    return free_port()


@pytest.fixture(scope="module")
def server(start_server, make_llama, cpu_environment, exporter_port, tmp_path_factory):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "max_position_embeddings": 64}
    server = start_server(
        make_llama(torch.float32, num_hidden_layers=1, **shape),
        "--attention-backend=WEFT",
        "--dtype=float32",
        "--enforce-eager",
        "--block-size=16",
        "--max-num-seqs=2",
        "--max-num-batched-tokens=64",
        "--kv-cache-memory-bytes=1000000",
        "--no-enable-prefix-caching",
        PROMETHEUS_MULTIPROC_DIR=str(tmp_path_factory.mktemp("metrics")),
        WEFT_VERIFY="1000",
        WEFT_METRICS_PORT=str(exporter_port),
        VLLM_WORKER_MULTIPROC_METHOD="fork",
        **cpu_environment,
    )
    server.wait_until_ready()
    return server


@pytest.fixture(scope="module")
def answers(server):
    """Keeps the server busy, and grows by what it answers to one prompt."""
    answers, done = [], threading.Event()

    def load():
        while not done.is_set():
            answers.append(server.complete(list(range(30)), 4).tokens)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load)
        yield answers
        done.set()
        running.result()


@pytest.fixture(scope="module")
def query(server, answers, tmp_path_factory):
    """Returns the finite values of a query. The one server stands in for both tracks."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    config |= {"global": dict.fromkeys(config["global"], "1s"), "rule_files": [str(RULES)]}
    (job,) = config["scrape_configs"]
    labels, targets = job["static_configs"][0]["labels"], [server.url.removeprefix("http://")]
    job["static_configs"] = [
        {"targets": targets, "labels": labels | {"track": track, "instance": track}} for track in TRACKS
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        reply = json.loads(get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"))
        return [value for series in reply["data"]["result"] if math.isfinite(value := float(series["value"][1]))]

    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder) as prometheus:
        try:
            assert eventually(lambda: len(query("rate(weft_kernel_launches_total{kernel='decode'}[5m]) > 0")) == 2)
            yield query
        finally:
            prometheus.kill()


def test_every_dashboard_query_returns_data(query):
    """test_rules.py has those that need a GPU."""
    empty = set(dashboard_queries(needing_a_gpu=False))
    assert empty

    def all_answered():
        empty.difference_update([expression for expression in empty if query(expression)])
        return not empty

    assert eventually(all_answered), empty


def test_vllm_has_each_metric_that_the_rules_name(query):
    names = set(re.findall(r"vllm:\w+", RULES.read_text()))
    assert names and all(map(query, names))


def test_every_dashboard_variable_has_values(query):
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", interpolate(variable["query"])).groups()
        assert query(f'{series} and on ({label}) {{__name__=~"vllm:.+", {label}!=""}}')


def test_the_references_queries_return_data(query):
    (examples,) = re.findall(r"```promql\n(.*?)```", (ROOT / "docs" / "metrics.md").read_text("utf-8"), re.DOTALL)
    assert all(map(query, examples.split("\n\n")))


def test_the_worker_reports_its_state(server, query):
    assert server.total("weft_ready") == server.total("weft_layers", backend="weft") == 1
    assert server.total("weft_scratch_bytes") > 0
    assert server.total("weft_verifications_total", outcome="match") == server.total("weft_verifications_total") > 0
    assert server.total("weft_kernel_flops_total", kernel="prefill") > 0


def test_the_workers_own_exporter_has_the_same_series(server, exporter_port, query):
    def series(url):
        return set(re.findall(r"^(weft_.*) ", get(f"{url}/metrics"), re.MULTILINE))

    assert series(f"http://127.0.0.1:{exporter_port}") >= series(server.url) != set()


def test_promtool_has_no_remark_on_our_part_of_the_page(server, query):
    """vLLM's own names have colons, which it frowns on."""
    ours = re.findall(r"^(?:# \w+ )?weft_.*\n", get(f"{server.url}/metrics"), re.MULTILINE)
    assert ours
    assert run("promtool", "check", "metrics", input="".join(ours)) == ""


def test_a_full_disk_stops_no_request_and_loses_no_count(server, answers, query):
    import psutil

    def limit_files(size):
        for process in psutil.Process(server.process.pid).children(recursive=True):
            process.rlimit(resource.RLIMIT_FSIZE, (size, hard))

    def launches_after_more_load():
        answered, deadline = len(answers), time.monotonic() + 1.5 * _PERIOD_SECONDS
        assert eventually(lambda: len(answers) > answered + 1 and time.monotonic() > deadline)
        return server.total("weft_kernel_launches_total", kernel="prefill")

    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit_files(0)
    try:
        assert launches_after_more_load() == launches_after_more_load() > 0
    finally:
        limit_files(soft)
    answered = len(answers)
    assert eventually(lambda: server.total("weft_kernel_launches_total", kernel="prefill") >= answered)
    assert all(answer == answers[0] for answer in answers)


def test_no_count_went_backwards_and_no_alert_is_pending(server, query):
    names = set(re.findall(r"^weft_\w+_(?:total|bucket|sum|count)\b", get(f"{server.url}/metrics"), re.MULTILINE))
    assert {resets for name in names for resets in query(f"resets({name}[1h])")} == {0}
    assert query("ALERTS") == []
