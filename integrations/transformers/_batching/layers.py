"""How the paged cache keeps each layer's keys, which it takes from the model's config."""

from typing import Any

# Their layers rearrange the heads of what the cache returns, which beside a page table is only the step's new keys.
_REARRANGE_KEYS = ("diffllama", "jetmoe")


def sliding_window(config: Any, layer: int) -> int | None:
    """Without a mask, this is all that tells of the window of a layer that passes none, such as PhiMoE's."""
    types = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if types is None or types[layer] == "sliding_attention" else None


def has_page_table(config: Any) -> bool:
    """A window's keys lie in a ring, and MLA's latents have to be expanded first. Both are always gathered."""
    slides = any(sliding_window(config, layer) is not None for layer in range(config.num_hidden_layers))
    return not slides and getattr(config, "kv_lora_rank", None) is None and config.model_type not in _REARRANGE_KEYS
