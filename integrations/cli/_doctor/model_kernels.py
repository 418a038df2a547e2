"""What `doctor MODEL` says alike for each framework: the GPU that it assumes, and the kernels of a shape."""

from weft_attn import Chip
from weft_attn._host.kernels import Phase, Shape, explain
from weft_attn.integrations.cli._device import has_gpu

H100 = Chip("cuda", capability=90, processors=132, shared_memory=232448)


def assumed_chip() -> tuple[Chip, str]:
    return (Chip.of("cuda"), "this GPU") if has_gpu() else (H100, "an H100, as no GPU is in use")


def name_kernel(shape: Shape | None, chip: Chip, phase: Phase, **call: bool) -> str:
    if shape is None:
        return "portable"
    tier, reason = explain(shape, chip, phase, **call)
    return f"{tier} (fallback reason: {reason})" if reason else tier
