"""Writes metrics in prometheus-client's multiprocess format."""

import functools
import os
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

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

    def __init__(self, name: str, *, private: bool) -> None:
        self._name, self._mode = name, 0o600 if private else 0o666
        self._last: dict[str, tuple[dict[str, float], bytes]] = {}  # each file's entries and contents

    def write(self, folder: Path, snapshot: Snapshot, labels: Mapping[str, str]) -> list[Path]:
        """Replace the files, and return them."""
        entries: dict[str, dict[str, float]] = {kind: {} for kind in _PREFIXES}
        for name, own, *values in samples(snapshot):
            kind, keys = _keys(name, tuple(own), *labels.items())
            entries[kind].update(zip(keys, values, strict=True))
        files = {kind: folder / f"{prefix}_{self._name}.db" for kind, prefix in _PREFIXES.items()}
        for kind, file in files.items():
            self._replace(file, kind, entries[kind])
        return list(files.values())

    def _replace(self, path: Path, kind: str, entries: dict[str, float]) -> None:
        """In one step, so that a scrape never sees half a histogram. The new file starts as a copy of the last."""
        old, contents = self._last.get(kind, ({}, b""))
        if not contents or old.keys() != entries.keys():
            old, contents = {}, bytes(_ENTRY_OVERHEAD_BYTES * (1 + len(entries)) + len("".join(entries).encode()))
        draft, now = path.with_suffix(".tmp"), time.time()
        try:
            # Claim the space first: on a full disk a write raises, but a store to a sparse mapping kills the process.
            with open(draft, "xb", opener=functools.partial(os.open, mode=self._mode)) as file:
                file.write(contents)
            with closing(MmapedDict(draft)) as values:
                for key, value in entries.items():
                    if value != old.get(key) or kind == "gauge":  # whose time counts too
                        values.write_value(key, value, now)
            self._last[kind] = entries, draft.read_bytes()
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


@functools.cache  # the labels' values are few
def _keys(name: str, own: tuple[str, ...], *labels: tuple[str, str]) -> tuple[str, list[str]]:
    """A series' type, and the key of each of its values. The reader derives a histogram's count."""
    metric = blank(name, own, dict(labels))
    return metric.type, [
        mmap_key(metric.name, sample.name, list(sample.labels), list(sample.labels.values()), metric.documentation)
        for sample in metric.samples
        if sample.name != f"{name}_count"
    ]
