"""Writes metrics in prometheus-client's multiprocess format.

A serving process waits on the GIL meanwhile. So the library lays a file out only when its series change, and other
writes set all the numbers in a copy of it at once.
"""

import functools
import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from prometheus_client.mmap_dict import MmapedDict, mmap_key

from weft_attn.integrations.prometheus._families import blank, samples
from weft_attn.telemetry import Snapshot

# The reader takes the type from a file's name. It adds up workers' counts, and takes a gauge from the last to write.
_PREFIXES = {"histogram": "histogram", "counter": "counter", "gauge": "gauge_mostrecent"}
_ENTRY_OVERHEAD_BYTES = 32  # a key's length, padding, value and timestamp; the file's header fits in one too


class Writer:
    """Keeps one process's files. Its name has no underscores.

    Unless `private`, they get the mode of prometheus-client's own, whose reader fails on a file that it may not open.
    """

    def __init__(self, folder: Path, name: str, *, private: bool) -> None:
        mode = 0o600 if private else 0o666
        self._files = {kind: _File(folder / f"{prefix}_{name}.db", mode) for kind, prefix in _PREFIXES.items()}

    def write(self, snapshot: Snapshot, labels: Mapping[str, str]) -> list[Path]:
        """Replace the files, and return them."""
        entries: dict[str, tuple[list[str], list[float]]] = {kind: ([], []) for kind in _PREFIXES}
        shared = tuple(labels.items())
        for name, own, *values in samples(snapshot):
            kind, keys = _keys(name, tuple(own), shared)
            entries[kind][0].extend(keys)
            entries[kind][1].extend(values)
        for kind, file in self._files.items():
            file.replace(*entries[kind])
        return [file.path for file in self._files.values()]


class _File:
    def __init__(self, path: Path, mode: int) -> None:
        self.path, self._draft = path, path.with_suffix(".tmp")
        self._opener = functools.partial(os.open, mode=mode)
        self._keys: list[str] | None = None

    def replace(self, keys: list[str], values: list[float]) -> None:
        """In one step, so that a scrape never sees half a histogram."""
        try:
            if keys != self._keys:
                self._lay_out(keys)
            self._doubles[self._values], self._doubles[self._timestamps] = values, time.time()
            self._write_draft(self._doubles.data)
            os.replace(self._draft, self.path)
        except BaseException:
            with suppress(OSError):
                self._draft.unlink()
            raise

    def _lay_out(self, keys: list[str]) -> None:
        # Claim the space first: on a full disk a write raises, but a store to a sparse mapping kills the process.
        self._write_draft(bytes(_ENTRY_OVERHEAD_BYTES * (1 + len(keys)) + len("".join(keys).encode())))
        with closing(MmapedDict(self._draft)) as entries:
            for key in keys:
                entries.write_value(key, 0, 0)
        places = np.array([place for *_, place in MmapedDict.read_all_values_from_file(self._draft)], dtype=np.intp)
        doubles = np.fromfile(self._draft, np.float64)
        self._draft.unlink()
        self._keys, self._doubles = keys, doubles
        self._values, self._timestamps = places // doubles.itemsize, places // doubles.itemsize + 1

    def _write_draft(self, contents: bytes | memoryview) -> None:
        with open(self._draft, "xb", opener=self._opener) as file:
            file.write(contents)


@functools.cache  # the labels' values are few
def _keys(name: str, own: tuple[str, ...], labels: tuple[tuple[str, str], ...]) -> tuple[str, list[str]]:
    """A series' type, and the key of each of its values. The reader derives a histogram's count."""
    metric = blank(name, own, dict(labels))
    return metric.type, [
        mmap_key(metric.name, sample.name, list(sample.labels), list(sample.labels.values()), metric.documentation)
        for sample in metric.samples
        if sample.name != f"{name}_count"
    ]
