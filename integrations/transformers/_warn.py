"""Warnings that do not break a compiled graph."""

import warnings

import torch

from weft_attn._host.kernels import runs_kernels

_reference_announced = False


@torch.compiler.assume_constant_result
def warn(message: str) -> bool:
    """torch.compile calls this while it traces, and leaves it out of the graph."""
    warnings.warn(message, stacklevel=1)
    return True


@torch.compiler.assume_constant_result
def announce_reference() -> bool:
    """For a model on the CPU. It warns once in a process, whatever the warning filters."""
    global _reference_announced
    if not _reference_announced and not runs_kernels(torch.device("cpu")):
        _reference_announced = True
        warn(
            "This model is on the CPU, so Weft runs its PyTorch reference and none of its kernels. Move the model to a "
            "GPU with model.to('cuda'), or start Python with TRITON_INTERPRET=1 to run the kernels, slowly, on the CPU."
        )
    return True
