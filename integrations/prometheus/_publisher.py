"""Keeps a process's totals in files, which outlive it, so that no count goes backwards."""

import logging
import multiprocessing.util
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from weft_attn import telemetry
from weft_attn._host.metrics import catch_up, contained
from weft_attn.integrations.prometheus import _files, _folder

_PERIOD_SECONDS = 2.0  # during a write, the worker may have to wait on the GIL
_EXIT_SECONDS = 5.0  # the last write waits for the GPU, which may hang

_logger = logging.getLogger(__name__)
_publishers: dict[int, "Publisher"] = {}  # by process, since a forked child inherits no thread


def start_publisher(labels: Mapping[str, str]) -> None:
    """Publish from now on, with the first `labels` that are not empty on every series."""
    new = Publisher(labels)
    publisher = _publishers.setdefault(os.getpid(), new)
    if publisher is new:
        publisher.start()
    publisher.labels = publisher.labels or labels


class Publisher:
    def __init__(self, labels: Mapping[str, str]) -> None:
        self.labels = labels
        self._lease = _folder.Lease()
        self._writer = _files.Writer(self._lease.folder, _folder.name_for_files(), private=self._lease.private)
        self._published: tuple[telemetry.Snapshot, Mapping[str, str]] | None = None
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        self._failing = False
        self._exiting = threading.Event()
        self._thread = threading.Thread(target=self._run, name="weft-metrics", daemon=True)

    def start(self) -> None:
        self._thread.start()
        # Unlike `atexit`, this also runs in the children of `multiprocessing`.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def publish(self, snapshot: telemetry.Snapshot) -> None:
        """Write `snapshot` if the files lack it. Totals are cumulative, so a write makes up for one that failed."""
        news = snapshot, self.labels
        if self._are_intact() and news == self._published:
            return
        try:
            self._lease.renew()
            files = self._writer.write(*news)
        except OSError as error:
            if not self._failing:
                _logger.warning("Weft cannot publish its metrics, and will keep trying: %s", error)
            self._failing = True
        else:
            self._published, self._failing = news, False
            self._stamps = {file: _stamp(file) for file in files}

    def _are_intact(self) -> bool:
        """A folder that is gone does not count: its server removes it on the way out."""
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp and os.path.isdir(file.parent):
                with contained("rely on a file of its metrics, and writes it again"):
                    raise OSError(f"something has changed or removed {file}")
                return False
        return True

    def _run(self) -> None:
        while not self._exiting.is_set():
            with contained("publish its metrics"):
                catch_up()
                self.publish(telemetry.snapshot())
            self._exiting.wait(_PERIOD_SECONDS)
        if not self._lease.private:  # a private folder goes with its server
            with contained("collect its last launches"):
                telemetry.flush()
            with contained("publish its metrics"):
                self.publish(telemetry.snapshot())

    def _finish(self) -> None:
        self._exiting.set()
        self._thread.join(_EXIT_SECONDS)


def _stamp(file: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None
