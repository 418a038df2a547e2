"""These tests start many processes, which each import a framework."""

import os
import runpy
import sys
from pathlib import Path

import pytest

# Container images often forbid bytecode, and uv installs none. Each import of vLLM then takes over twice as long.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SITE = Path(__file__).with_name("site")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
runpy.run_path(SITE / "sitecustomize.py")


@pytest.fixture
def no_interpreter(monkeypatch):
    """For work too large for Triton's interpreter: CPU tensors use the reference, and GPU tensors the kernels still."""
    from weft_attn._base import chip

    describe = chip._describe
    monkeypatch.setattr(chip, "_describe", lambda device: None if device.type == "cpu" else describe(device))
