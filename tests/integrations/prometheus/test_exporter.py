import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from weft_attn import telemetry
from weft_attn.integrations.prometheus import _exporter, _folder, _relay, start_exporter

LABELS = {"model_name": 'org/mödel "1"\\\n'}


@pytest.fixture(autouse=True)
def servers(monkeypatch):
    """Each test is a fresh process, whose exporters stop after it."""
    started, listen = [], _exporter._listen
    monkeypatch.setattr(_exporter, "_server", None)
    monkeypatch.setattr(_exporter, "_listen", lambda *where: started.append(listen(*where)) or started[-1])
    for name in "WEFT_METRICS_PORT", "WEFT_METRICS_HOST":
        monkeypatch.delenv(name, raising=False)
    yield started
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        yield other.getsockname()[1]


@pytest.fixture
def port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    monkeypatch.setenv("WEFT_METRICS_PORT", f" {free} ")
    return free


def scrape(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        return {s.name: s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples}


def test_it_is_off_by_default(servers):
    assert (start_exporter(), servers) == (None, [])


def test_it_is_off_without_metrics(port, servers, monkeypatch):
    monkeypatch.setattr(telemetry, "enabled", lambda: False)
    assert (start_exporter(), servers) == (None, [])


def test_it_starts_once_on_loopback_and_shows_weft_alone(port, servers):
    assert start_exporter(LABELS) == start_exporter() == port
    assert [server.socket.getsockname() for server in servers] == [("127.0.0.1", port)]
    page = scrape(port)
    assert page["weft_ready"].labels == LABELS
    assert all(name.startswith("weft_") for name in page)


def test_it_listens_where_it_is_told(port, servers, monkeypatch):
    monkeypatch.setenv("WEFT_METRICS_HOST", " 127.0.0.2 ")
    start_exporter()
    assert servers[0].socket.getsockname() == ("127.0.0.2", port)


def test_it_takes_a_free_port_of_a_range(taken, monkeypatch):
    monkeypatch.setenv("WEFT_METRICS_PORT", f"{taken}-{taken + 20}")
    assert taken < start_exporter() <= taken + 20


def test_a_taken_port_costs_a_warning(taken, monkeypatch, caplog):
    monkeypatch.setenv("WEFT_METRICS_PORT", str(taken))
    assert start_exporter() is start_exporter() is None
    assert len(caplog.records) == 1
    assert f"WEFT_METRICS_PORT={taken}" in caplog.text and "in use" in caplog.text


def test_a_bad_port_is_named(monkeypatch):
    monkeypatch.setenv("WEFT_METRICS_PORT", "http")
    with pytest.raises(ValueError, match=r"WEFT_METRICS_PORT.*'http'"):
        start_exporter()


@pytest.mark.parametrize("name", ["phase", "le"])
def test_a_label_that_wefts_own_would_overwrite_is_named(name, port):
    with pytest.raises(ValueError, match=f"cannot hold '{name}'"):
        start_exporter({name: "decode"})


def test_a_stuck_scraper_holds_up_nobody_and_is_cut_off(port, monkeypatch):
    monkeypatch.setattr(_exporter, "_PATIENCE_SECONDS", 2)
    start_exporter()
    with socket.create_connection(("127.0.0.1", port), timeout=30) as stuck:
        stuck.sendall(b"GET /metr")
        assert "weft_ready" in scrape(port)
        assert stuck.recv(1) == b""


def test_a_worker_on_another_machine_exports_by_itself(port, monkeypatch, caplog):
    monkeypatch.delenv(_folder._OUR_VARIABLE, raising=False)
    _relay.publish_in_background({"rank": "8"})
    assert scrape(port)["weft_ready"].labels == {"rank": "8"}
    assert not caplog.records
