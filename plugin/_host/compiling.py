"""Compiling many kernels at once, for a warm-up."""

from collections.abc import Callable

import torch
from triton import knobs

from weft_attn.kernels.runtime.launch import dry_run, in_dry_run

__all__ = ["compile_ahead", "in_dry_run"]


def compile_ahead(calls: Callable[[], object]) -> None:
    """Compile in parallel the kernels of `calls`, which run without launching them, and so give undefined results.

    On ROCm it does nothing, since LLVM's AMD backend may abort when two threads use it.
    """
    if torch.version.hip:
        return
    with dry_run(), knobs.runtime.scope():
        knobs.runtime.launch_enter_hook = lambda launch: None  # under a hook, no prepared call is used or kept
        calls()
