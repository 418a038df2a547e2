"""The GPU that the benchmark runs on."""

import os
from typing import NamedTuple

import torch

import weft_attn
from weft_attn._host.metrics import PEAKS
from weft_attn._host.settings import SETTINGS
from weft_attn._host.versions import installed_version
from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench.workload import Workload
from weft_attn.integrations.cli._device import has_gpu
from weft_attn.telemetry import Peaks

_VERSIONED = ("weft-attn", "torch", "triton", "vllm", "flashinfer-python")


class Machine(NamedTuple):
    device: str
    name: str
    free_bytes: int
    peaks: Peaks | None
    multiplies_fp8: bool  # at twice the 16-bit rate

    def limit_microseconds(self, work: Workload) -> float | None:
        """The least time that the data sheet allows."""
        if self.peaks is None:
            return None
        flops_per_second = self.peaks.flops_per_second * (2 if work.fp8 and self.multiplies_fp8 else 1)
        return 1e6 * max(work.bytes / self.peaks.bytes_per_second, work.flops / flops_per_second)


def find_machine() -> Machine:
    if not has_gpu():
        cause = "TRITON_INTERPRET=1 keeps it from one" if torch.cuda.is_available() else "torch finds none"
        raise CommandError(
            f"bench needs a GPU, and {cause}. `weft-attn doctor` checks the installation, and --from FILE shows a "
            "saved result without one"
        )
    try:
        chip, (free, _) = weft_attn.Chip.of("cuda"), torch.cuda.mem_get_info()
    except (ValueError, RuntimeError) as error:
        raise CommandError(f"cannot use the GPU: {error}") from error
    name = torch.cuda.get_device_name()
    return Machine("cuda", name, free, PEAKS.get(name), chip.converts_fp8 or chip.backend == "hip")


def software() -> dict[str, str]:
    """The releases and the settings that figures depend on."""
    versions = {name: version for name in _VERSIONED if (version := installed_version(name))}
    return versions | {name: os.environ[name] for name in SETTINGS if name in os.environ}
