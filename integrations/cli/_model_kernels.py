"""What `doctor MODEL` says alike for each host: the GPU that it assumes, and the kernels of a shape."""

from weft_attn import Chip, _settings
from weft_attn._demands import Demands
from weft_attn._shape import Shape
from weft_attn._tiers import tier_for_shape

_H100 = Chip("cuda", capability=90, processors=132, shared_memory=232448)


def assumed_chip(device: str) -> tuple[Chip, str]:
    return (Chip.of(device), "this GPU") if device == "cuda" else (_H100, "an H100, as no GPU is in use")


def count_layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"


def name_kernels(shape: Shape, chip: Chip, batch_invariant: bool = False, has_bias: bool = False) -> tuple[str, str]:
    """Those of a prefill and of a decode."""
    tier = tier_for_shape(shape, chip, Demands(num_splits=_settings.num_splits(), batch_invariant=batch_invariant))
    obstacle = tier.obstacle or ("options" if has_bias else None)
    return _name(tier.wants_hopper, obstacle), _name(tier.wants_latent, tier.latent_obstacle)


def _name(wants_hopper: bool, obstacle: str | None) -> str:
    if not wants_hopper:
        return "portable"
    return f"portable (fallback reason: {obstacle})" if obstacle else "hopper"
