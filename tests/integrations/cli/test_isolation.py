"""What the user is told when a trial's process fails. A script stands in for the host."""

import sys
import tempfile

import pytest

from weft_attn.integrations.cli._isolation import run_isolated
from weft_attn.integrations.cli._output import CommandError
from weft_attn.integrations.cli._trial import Trial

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
    host = tmp_path / "host"
    host.write_text(f"#!/bin/sh\ncat <<'END'\n{log}\nEND\nexit 3\n")
    host.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(host))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CommandError) as failure:
        run_isolated(Trial("vLLM", "WEFT", "some/model", "auto", "cuda", [], None, 2))
    (kept,) = tmp_path.glob("weft-compare-*")
    assert str(failure.value) == f"vLLM failed with WEFT: {cause}\nThe whole log is in {kept}"
    assert log in kept.read_text()
