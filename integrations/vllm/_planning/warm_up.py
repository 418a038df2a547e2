"""Compiles every kernel before the server reports ready.

vLLM's own warm-up reaches only the kernels that its dummy batches happen to need. So the first of those batches is
preceded by an empty one on each route of each group. By then every builder exists and every layer has its cache, and no
graph is being captured. A dry run of those batches comes first, so that their kernels compile in parallel.
"""

import threading
import time
from typing import Protocol
from weakref import WeakKeyDictionary

from vllm.utils import jit_monitor

from weft_attn import telemetry
from weft_attn._host.compiling import compile_ahead

ROWS = 64  # enough for a prefill kernel to be launched


class Cold(Protocol):
    def run_empty_steps(self) -> None:
        """Launch every kernel that a step may need, and touch no page."""


_cold: WeakKeyDictionary[Cold, None] = WeakKeyDictionary()  # in order, since ranks warm up their collectives together
_pending = False
_follows_vllm = False


def expect_step(*, vllm_warms_up: bool) -> None:
    """Be ready when vLLM's own warm-up ends, which it marks by starting its monitor, or else after ours."""
    global _pending, _follows_vllm
    _pending = True
    if vllm_warms_up and not _follows_vllm:
        _follows_vllm = True
        threading.Thread(target=_await_monitor, name="weft-ready", daemon=True).start()


def add(cold: Cold) -> None:
    _cold[cold] = None


def before_step() -> None:
    global _pending
    if not _pending:
        return
    _pending = False
    compile_ahead(_run_empty_steps)
    _run_empty_steps()
    _cold.clear()
    if not _follows_vllm:
        telemetry.mark_ready()


def _run_empty_steps() -> None:
    for cold in _cold:
        cold.run_empty_steps()


def _await_monitor() -> None:
    while not jit_monitor.is_active():
        time.sleep(0.1)
    telemetry.mark_ready()
