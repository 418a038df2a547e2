"""Checks what it can before anything loads, and runs the server until it is stopped."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from weft_attn._host.settings import metrics_ports
from weft_attn.integrations._errors import CommandError, blamed_on
from weft_attn.integrations.cli._device import choose_device
from weft_attn.integrations.cli._output import plain_console
from weft_attn.integrations.cli._preflight import check_model, check_settings, require

_METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_ON_THE_CPU = "With no GPU in use, the kernels run under Triton's interpreter, which takes seconds for each token."


def run(arguments: argparse.Namespace) -> int:
    model, flags = arguments.model, arguments.flags
    _check(arguments)
    if choose_device() == "cpu":
        plain_console(stderr=True).print(_ON_THE_CPU)
        flags = ["--device", "cpu", "--dtype", "float32", *flags]
    from weft_attn.integrations.transformers._batching.manager import release_problem  # imports Triton

    if problem := release_problem():
        raise CommandError(problem)
    with blamed_on("this release of transformers has changed its server", (ImportError, AttributeError)):
        from weft_attn.integrations.transformers._cli.server import serve
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn stops, and then raises the signal again
    with _metrics_folder(), blamed_on(f"cannot serve {model}", (OSError, RuntimeError, ValueError)):
        serve(model, flags)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    if arguments.json:
        raise CommandError("serve has no result to print as JSON")
    if any(flag.partition("=")[0] == "--attn-implementation" for flag in arguments.flags):
        raise CommandError("serve sets --attn-implementation itself; for another one, run `transformers serve`")
    for module in "transformers", "accelerate", "fastapi", "openai", "uvicorn":
        require(module, "serving", "serve")
    check_model(arguments.model)
    check_settings()
    if metrics_ports():
        raise CommandError("serve shows its metrics at /metrics on the server's own port: unset WEFT_METRICS_PORT")
    if (folder := os.environ.get(_METRICS_FOLDER)) is not None and not os.path.isdir(folder):
        raise CommandError(f"{_METRICS_FOLDER}={folder!r} is not a folder: make it, or unset the variable")


@contextmanager
def _metrics_folder() -> Iterator[None]:
    """One that the server's processes share, unless the user has named it."""
    if _METRICS_FOLDER in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="weft-serve-", ignore_cleanup_errors=True) as folder:
        os.environ[_METRICS_FOLDER] = folder
        try:
            yield
        finally:
            del os.environ[_METRICS_FOLDER]
