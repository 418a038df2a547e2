"""These tests start many processes, which each import a framework."""

import os
import runpy
import sys
from pathlib import Path

# Container images often forbid bytecode, and uv installs none. Each import of vLLM then takes over twice as long.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SITE = Path(__file__).with_name("site")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
runpy.run_path(SITE / "sitecustomize.py")
