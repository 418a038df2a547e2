"""Keeps faults of telemetry from the program that it watches."""

import contextlib
import logging
from collections.abc import Iterator

_log = logging.getLogger("weft_attn")
_said: set[tuple[str, type]] = set()


@contextlib.contextmanager
def contained(task: str) -> Iterator[None]:
    """End the block at an exception, and log the first of each type as "Weft cannot <task>"."""
    try:
        yield
    except Exception as error:
        if (task, type(error)) not in _said:
            _said.add((task, type(error)))
            _log.warning("Weft cannot %s: %s", task, f"{type(error).__name__}: {error}")
