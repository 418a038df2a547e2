"""Exports the telemetry of this process."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from prometheus_client import REGISTRY, CollectorRegistry, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from weft_attn import telemetry
from weft_attn._host.metrics import at_first_call, catch_up, contained
from weft_attn.integrations.prometheus import _folder
from weft_attn.integrations.prometheus._families import families
from weft_attn.integrations.prometheus._publisher import start_publisher

_collectors: WeakKeyDictionary[CollectorRegistry, Collector] = WeakKeyDictionary()


class ProcessCollector(Collector):
    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels

    def collect(self) -> list[Metric]:
        with contained("collect its metrics"):
            if telemetry.enabled():
                catch_up()
                return families(telemetry.snapshot(), self._labels)
        return []


class _RegistryCollector(ProcessCollector):
    """It gives way to a reader of the shared folder in the same registry, which shows this process too."""

    def __init__(self, registry: CollectorRegistry) -> None:
        super().__init__(labels={})
        self._neighbours = registry._collector_to_names

    def describe(self) -> list[Metric]:
        return [] if _folder.multiproc_dir() else self.collect()

    def collect(self) -> list[Metric]:
        shared = any(isinstance(neighbour, MultiProcessCollector) for neighbour in list(self._neighbours))
        return [] if shared else super().collect()


def register(registry: CollectorRegistry = REGISTRY) -> None:
    """Show this process's Weft metrics in `registry`. A second call with the same registry does nothing.

    Under `PROMETHEUS_MULTIPROC_DIR`, this process and those forked from it also keep their metrics in that folder.
    """
    with contained("register its metrics"):
        collector = _RegistryCollector(registry)
        if _collectors.setdefault(registry, collector) is collector:
            registry.register(collector)
    at_first_call(_share)


def _share() -> None:
    if _folder.multiproc_dir():
        start_publisher(labels={})
