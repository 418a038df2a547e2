"""Writes metrics in prometheus-client's multiprocess format."""

import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.mmap_dict import MmapedDict, mmap_key

# The reader takes the type from a file's name. It adds up workers' counts, and takes a gauge from the last to write.
_PREFIXES = {"histogram": "histogram", "counter": "counter", "gauge": "gauge_mostrecent"}
_ENTRY_OVERHEAD_BYTES = 32  # a key's length, padding, value and timestamp; the file's header fits in one too


def write(folder: Path, writer: str, families: Sequence[Metric], *, private: bool) -> list[Path]:
    """Replace the files of `writer`, a name without underscores, and return them.

    Unless `private`, they get the mode of prometheus-client's own, whose reader fails on a file that it may not open.
    """
    files = {kind: folder / f"{prefix}_{writer}.db" for kind, prefix in _PREFIXES.items()}
    for kind, file in files.items():
        entries = dict(entry for family in families if family.type == kind for entry in _entries(family))
        _replace(file, entries, mode=0o600 if private else 0o666)
    return list(files.values())


def _entries(family: Metric) -> Iterator[tuple[str, float]]:
    """Keys and values as the files hold them: buckets are not cumulative, and the reader derives the count."""
    below = 0.0
    for name, labels, value, *_ in family.samples:
        if name.endswith("_count"):
            below = 0.0
            continue
        if name.endswith("_bucket"):
            value, below = value - below, value
        yield _key(family.name, name, tuple(labels), tuple(labels.values()), family.documentation), value


_key = functools.cache(mmap_key)  # the labels' values are few


def _replace(path: Path, entries: Mapping[str, float], mode: int) -> None:
    """Replace the file in one step, so that a scrape never sees half a histogram."""
    size = _ENTRY_OVERHEAD_BYTES + sum(len(key.encode()) + _ENTRY_OVERHEAD_BYTES for key in entries)
    draft = path.with_suffix(".tmp")
    try:
        # Claim the space first: on a full disk a write raises, where a store to a sparse mapping kills the process.
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(bytes(size))
        now = time.time()
        with closing(MmapedDict(draft)) as values:
            for key, value in entries.items():
                values.write_value(key, value, now)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
