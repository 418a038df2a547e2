"""What the user is told when a framework's process fails, and that it ends with the command. A script plays it."""

import os
import select
import signal
import subprocess
import sys
import tempfile

import pytest

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._isolation import run_isolated

FAILED_WORKER = """
WARNING 01-02 03:04:05 [cpu.py:7] Failed to import: ModuleNotFoundError: optional
(Worker pid=9) ERROR 01-02 03:04:06 [executor.py:12] Traceback (most recent call last):
(Worker pid=9) ERROR 01-02 03:04:06 [executor.py:12] torch.OutOfMemoryError: CUDA out of memory.
(EngineCore pid=8) ERROR 01-02 03:04:07 [core.py:34] RuntimeError: Worker failed
RuntimeError: Engine core initialization failed. See root cause above.
"""


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (FAILED_WORKER, "torch.OutOfMemoryError: CUDA out of memory."),
        ("KeyError: 'handled'\nTraceback (most recent call last):\nValueError: the last", "ValueError: the last"),
        ("OSError: harmless\n[rank0]: Traceback:\n[rank0]: TypeError: the last", "TypeError: the last"),
        ("Loading", "its process ended with status 3"),
    ],
)
def test_the_cause_is_named_and_the_log_kept(log, cause, tmp_path, monkeypatch):
    framework = tmp_path / "framework"
    framework.write_text(f"#!/bin/sh\ncat <<'END'\n{log}\nEND\nexit 3\n")
    framework.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(framework))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CommandError) as failure:
        run_isolated(list, "vLLM with WEFT")
    (kept,) = tmp_path.glob("weft-attn-*")
    assert str(failure.value) == f"vLLM with WEFT failed: {cause}\nThe whole log is in {kept}"
    assert log in kept.read_text()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL, None])
def test_nothing_outlives_the_command(stop, tmp_path):
    """The framework and its child ignore what they can, and hold a pipe open. With no signal, it dies by itself."""
    os.mkfifo(pipe := tmp_path / "pipe")
    framework = tmp_path / "framework"
    framework.write_text(f"#!/bin/sh\ntrap '' TERM HUP INT\nexec >'{pipe}'\nsleep 600 &\necho $$\nwait\n")
    framework.chmod(0o700)
    program = (
        f"from {run_isolated.__module__} import *; sys.executable = {str(framework)!r}; run_isolated(list, 'framework')"
    )
    heeding = "env", "--default-signal", f"TMPDIR={tmp_path}"  # a shell's background jobs ignore SIGINT
    command = subprocess.Popen([*heeding, sys.executable, "-P", "-c", program])
    with pipe.open("rb", buffering=0) as output:
        framework_id = int(output.readline())
        os.kill(command.pid if stop else framework_id, stop or signal.SIGKILL)
        assert select.select([output], [], [], 60)[0] and output.read() == b""
    assert command.wait() != 0
