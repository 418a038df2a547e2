"""Carries metrics from worker processes to the process that is scraped.

Workers keep their totals in files. A server that has set `PROMETHEUS_MULTIPROC_DIR` reads them itself. For any other,
`collect_from_workers` does.
"""

import multiprocessing
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

from prometheus_client import REGISTRY, CollectorRegistry, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from weft_attn import telemetry
from weft_attn._host.metrics import contained
from weft_attn.integrations.prometheus import _folder
from weft_attn.integrations.prometheus._exporter import start_exporter
from weft_attn.integrations.prometheus._publisher import start_publisher

_collectors: WeakKeyDictionary[CollectorRegistry, Collector] = WeakKeyDictionary()


def collect_from_workers(registry: CollectorRegistry = REGISTRY) -> None:
    """Show in `registry` what this process and those started from here publish.

    This only names the folder; the first worker to publish creates it. A child of `multiprocessing` may be a worker or
    a supervisor's API server, so it stays in its parent's folder, and both show its workers. A program that merely
    inherited the name, such as a server started by another one, gets a folder of its own.
    """
    with contained("collect its workers' metrics"):
        if not (_folder.is_named() and multiprocessing.parent_process()):
            _folder.name_for_workers()
            _folder.remove_leftovers()
        else:
            _folder.extend_lineage()
        if registry in _collectors:
            registry.unregister(_collectors[registry])
        _collectors[registry] = _FolderCollector(*_folder.files_from_here())
        registry.register(_collectors[registry])


def publish_in_background(labels: Mapping[str, str]) -> None:
    """Publish this process's metrics from now on, with `labels` on every series. Only the first call counts."""
    if telemetry.enabled():
        port = start_exporter(labels)
        with contained("publish its metrics"):
            if port is None or _folder.is_named() or _folder.multiproc_dir():
                start_publisher(labels)


class _FolderCollector(Collector):
    def __init__(self, folder: Path, pattern: str) -> None:
        self._folder, self._pattern = folder, pattern

    def collect(self) -> list[Metric]:
        with contained("read its workers' metrics"):
            if self._folder.exists():
                _folder.require_private(self._folder)
                return _merge(sorted(self._folder.glob(self._pattern)))
        return []


def _merge(files: list[Path]) -> list[Metric]:
    try:
        return list(MultiProcessCollector.merge(files))
    except Exception:  # one bad file must not hide the others
        return list(MultiProcessCollector.merge(filter(_is_readable, files)))


def _is_readable(file: Path) -> bool:
    with contained(f"read {file}, and leaves it out of the metrics"):
        MultiProcessCollector.merge([file])
        return True
    return False
