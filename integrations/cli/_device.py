"""Chooses where a command runs the kernels."""

import os
from importlib.metadata import version

import torch

from weft_attn._host.settings import check_interpreter
from weft_attn.integrations._errors import CommandError


def has_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"


def choose_device() -> str:
    """Return "cuda", or "cpu" with Triton's interpreter switched on. Call it before anything imports Triton."""
    if has_gpu():
        return "cuda"
    try:
        check_interpreter(version("triton"))
    except RuntimeError as error:
        raise CommandError(f"without a GPU the kernels are interpreted, and {error}") from error
    os.environ["TRITON_INTERPRET"] = "1"
    return "cpu"
