"""Writes metrics in prometheus-client's multiprocess format. Its own writer holds the GIL for longer."""

import functools
import os
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.mmap_dict import mmap_key

# The reader takes the type from a file's name. It adds up workers' counts, and takes a gauge from the last to write.
_PREFIXES = {"histogram": "histogram", "counter": "counter", "gauge": "gauge_mostrecent"}
_HEADER = struct.Struct("i4x")  # the bytes in use
_VALUE = struct.Struct("dd")  # with its timestamp


def write(folder: Path, writer: str, families: Sequence[Metric], *, private: bool) -> list[Path]:
    """Replace the files of `writer`, a name without underscores, and return them.

    Unless `private`, they get the mode of prometheus-client's own, whose reader fails on a file that it may not open.
    """
    files = {kind: folder / f"{prefix}_{writer}.db" for kind, prefix in _PREFIXES.items()}
    now = time.time()
    for kind, file in files.items():
        entries = b"".join(entry for family in families if family.type == kind for entry in _entries(family, now))
        _replace(file, entries, mode=0o600 if private else 0o666)
    return list(files.values())


def _entries(family: Metric, now: float) -> Iterator[bytes]:
    """As the files hold them: buckets are not cumulative, and the reader derives the count."""
    below = 0.0
    for name, labels, value, *_ in family.samples:
        if name.endswith("_count"):
            below = 0.0
            continue
        if name.endswith("_bucket"):
            value, below = value - below, value
        yield _key(family.name, name, family.documentation, *labels.items()) + _VALUE.pack(value, now)


@functools.cache  # the labels' values are few
def _key(family: str, name: str, help: str, *labels: tuple[str, str]) -> bytes:
    """Its length, its text, and spaces up to the next multiple of 8 bytes."""
    text = mmap_key(family, name, [label for label, _ in labels], [value for _, value in labels], help).encode()
    key = struct.pack("i", len(text)) + text
    return key + b" " * (8 - len(key) % 8)


def _replace(path: Path, entries: bytes, mode: int) -> None:
    """Replace the file in one step, so that a scrape never sees half a histogram."""
    draft = path.with_suffix(".tmp")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(_HEADER.pack(_HEADER.size + len(entries)) + entries)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
