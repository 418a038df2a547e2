"""The folder in which a server's workers leave their totals.

It is `PROMETHEUS_MULTIPROC_DIR` if the server has set that, and otherwise a private one, whose name workers inherit.
Each worker holds a shared lock on it. So files in a folder that nobody has locked are those of a server that is gone.

Each process that collects adds a token to the lineage that its children inherit. A worker's lineage is in its files'
names, so that API servers which share a folder each find their own workers.
"""

import atexit
import fcntl
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MULTIPROC_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_OUR_VARIABLE = "_WEFT_METRICS_FOLDER"
_LINEAGE_VARIABLE = "_WEFT_METRICS_LINEAGE"
_PREFIX = "weft-metrics-"
_ANY_TOKEN = "[0-9a-f]" * 32


def multiproc_dir() -> str | None:
    return os.environ.get(_MULTIPROC_VARIABLE)


def is_named() -> bool:
    return _OUR_VARIABLE in os.environ


def name_for_workers() -> None:
    """Name a private folder, which the first worker creates, and which goes when this process exits."""
    folder = Path(tempfile.gettempdir(), _unique_name())
    os.environ[_OUR_VARIABLE] = str(folder)
    os.environ.pop(_LINEAGE_VARIABLE, None)
    atexit.register(_remove, folder, owner=os.getpid())


def extend_lineage() -> None:
    os.environ[_LINEAGE_VARIABLE] = f"{_lineage()}.{uuid.uuid4().hex[:8]}"


def name_for_files() -> str:
    return _unique_name() + _lineage()


def files_from_here() -> tuple[Path, str]:
    """The private folder, and a pattern for the files of this process and those started from it."""
    return Path(os.environ[_OUR_VARIABLE]), f"*{_lineage()}*.db" if _lineage() else "*.db"


def require_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder private to this user")


def remove_leftovers() -> None:
    """Remove what killed servers left behind, and what an earlier run left in `PROMETHEUS_MULTIPROC_DIR`."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(_PREFIX + _ANY_TOKEN):
            with suppress(OSError), _exclusively(folder):
                require_private(folder)
                shutil.rmtree(folder)
    if shared := multiproc_dir():
        with suppress(OSError), _exclusively(Path(shared)):
            for file in Path(shared).glob(f"*_{_PREFIX}{_ANY_TOKEN}.*"):
                file.unlink()


class Lease:
    """A worker's hold on its server's folder."""

    def __init__(self) -> None:
        shared, ours = multiproc_dir(), os.environ.get(_OUR_VARIABLE)
        if not (folder := shared or ours):
            raise FileNotFoundError("no process collects from this worker; set WEFT_METRICS_PORT to scrape it")
        self.folder, self.private = Path(folder), not shared
        self._descriptor: int | None = None

    def renew(self) -> None:
        """Lock the folder, and make it again if something has removed it."""
        if self.private:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            require_private(self.folder)
        earlier, self._descriptor = self._descriptor, os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        with suppress(OSError):  # a file system without locks refuses `remove_leftovers` too
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        if earlier is not None:
            os.close(earlier)


def _unique_name() -> str:
    return _PREFIX + uuid.uuid4().hex


def _lineage() -> str:
    return os.environ.get(_LINEAGE_VARIABLE, "")


@contextmanager
def _exclusively(folder: Path) -> Iterator[None]:
    """Raises OSError if a worker holds the folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits exit handlers
        shutil.rmtree(folder, ignore_errors=True)
