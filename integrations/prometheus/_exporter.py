"""A `/metrics` page of the process's own, where no API server can show its metrics."""

import errno
import logging
import os
import socket
import socketserver
import threading
from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from weft_attn import telemetry
from weft_attn._host import settings
from weft_attn._host.metrics import at_first_call, contained
from weft_attn.integrations.prometheus._collector import ProcessCollector
from weft_attn.integrations.prometheus._families import OWN_LABELS

_PATIENCE_SECONDS = 10.0

_logger = logging.getLogger(__name__)
_lock = threading.Lock()
_server: "_Server | None" = None
_labels: Mapping[str, str] = {}


def start_exporter(labels: Mapping[str, str] | None = None) -> int | None:
    """Serve this process's metrics if WEFT_METRICS_PORT is set, with `labels` on every series. Returns the port.

    Of a range, it takes the first free port. If it can listen on none, it logs a warning and returns None. Once it
    listens, further calls only return the port. A forked child looks for a port of its own when it first calls Weft.
    """
    global _server, _labels
    if taken := OWN_LABELS.intersection(labels or ()):
        raise ValueError(f"labels cannot hold {min(taken)!r}, which is a label of Weft's own metrics")
    ports, host = settings.metrics_ports(), settings.metrics_host()
    with _lock:
        if ports and telemetry.enabled() and _server is None:
            _labels = {name: str(value) for name, value in (labels or {}).items()}
            with contained(f"export metrics on {host}, WEFT_METRICS_PORT={os.environ['WEFT_METRICS_PORT']}"):
                registry = CollectorRegistry(auto_describe=True)  # a scraper may then ask for metrics by name
                registry.register(ProcessCollector(_labels))
                server = _listen(host, ports, registry)
                threading.Thread(target=server.serve_forever, name="weft-exporter", daemon=True).start()
                _server = server
        return _server.server_address[1] if _server else None


class _Server(socketserver.ThreadingTCPServer):
    """Unlike prometheus-client's own server, it hangs up on a stuck scraper, whose threads would pile up."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        handler: Any = MetricsHandler.factory(registry)
        handler.timeout = _PATIENCE_SECONDS
        super().__init__(address, handler)  # type: ignore[arg-type]

    def handle_error(self, request: Any, client_address: Any) -> None:
        _logger.debug("A scrape from %s failed", client_address, exc_info=True)


def _listen(host: str, ports: range, registry: CollectorRegistry) -> _Server:
    for port in ports[:-1]:
        try:
            return _Server(host, port, registry)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return _Server(host, ports[-1], registry)


def _leave_the_port() -> None:
    """A forked child has the socket but not its thread. It would hold the port, unanswered, once the parent is gone."""
    global _lock, _server
    _lock = threading.Lock()
    if _server:
        _server.socket.close()
        _server = None
        at_first_call(_start_again)


def _start_again() -> None:
    start_exporter(_labels)


os.register_at_fork(after_in_child=_leave_the_port)
