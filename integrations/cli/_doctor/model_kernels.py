"""What `doctor MODEL` says alike for each host: the GPU that it assumes, and the kernels of a shape."""

from weft_attn import Chip
from weft_attn._host.kernels import Shape, explain

_H100 = Chip("cuda", capability=90, processors=132, shared_memory=232448)


def assumed_chip(device: str) -> tuple[Chip, str]:
    return (Chip.of(device), "this GPU") if device == "cuda" else (_H100, "an H100, as no GPU is in use")


def count_layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"


def name_kernels(shape: Shape, chip: Chip, batch_invariant: bool = False, has_bias: bool = False) -> tuple[str, str]:
    """Those of a prefill and of a decode."""
    choices = (explain(shape, chip, decode=x, batch_invariant=batch_invariant, bias=has_bias) for x in (False, True))
    prefill, decode = (each.tier + (f" (fallback reason: {each.reason})" if each.reason else "") for each in choices)
    return prefill, decode
