"""What runs a device's tensors: a GPU, Triton's interpreter, or the PyTorch reference."""

import functools
from typing import Any, Literal, NamedTuple

import torch
import triton

from weft_attn._base.interpreter import check_interpreter


class Chip(NamedTuple):
    """What the choice of a kernel depends on. `Chip.of(device)` reads a real one."""

    backend: Literal["cuda", "hip", "interpreter"]
    capability: int  # 90 for sm_90; 0 on other backends
    processors: int
    shared_memory: int  # the bytes that one program may use

    @staticmethod
    def of(device: torch.device | str | int) -> "Chip":
        if (chip := _describe(torch.device(device))) is None:
            raise ValueError(f"device {device} runs the PyTorch reference, not kernels")
        return chip

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90 or self.backend == "interpreter"


INTERPRETER = Chip("interpreter", 0, processors=3, shared_memory=232448)
_INTERPRETED = triton.knobs.runtime.interpret  # Triton reads it when kernels are defined, and so do we
_OLDEST_CAPABILITY = 80


def chip_for(device: torch.device, *dtypes: torch.dtype | str | None) -> Chip | None:
    """None stands for the reference."""
    chip = _describe(device)
    if chip is INTERPRETER and torch.bfloat16 in dtypes:
        raise TypeError(
            "Triton's interpreter computes bfloat16 wrongly: use float16 or float32, or unset TRITON_INTERPRET"
        )
    return chip


@functools.cache
def _describe(device: torch.device) -> Chip | None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"Weft runs on CUDA, ROCm and CPU tensors; got device {device}")
    if _INTERPRETED:
        check_interpreter(triton.__version__)
        return INTERPRETER
    if device.type == "cpu":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Chip("hip", 0, gpu.multi_processor_count, gpu.shared_memory_per_block)
    capability = 10 * gpu.major + gpu.minor
    if capability < _OLDEST_CAPABILITY:
        raise ValueError(
            f"Weft needs sm_{_OLDEST_CAPABILITY} or later; device {device}, {gpu.name}, is sm_{capability}"
        )
    return Chip("cuda", capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
