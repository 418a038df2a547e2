"""How the paged cache keeps each layer's keys, which it takes from the model's config."""

from typing import Any

import torch
from torch import Tensor

_PROBE_TOKENS = 16


def sliding_window(config: Any, layer: int) -> int | None:
    """Without a mask, this is all that tells of the window of a layer that passes none, such as PhiMoE's."""
    types = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if types is None or types[layer] == "sliding_attention" else None


class CacheProbe:
    """Stands in for the paged cache in one pass, to learn whether attention gets the keys and values that it returns.

    Beside a page table those are only a step's new ones, so a layer that changes them, as DiffLlama's does, needs all.
    """

    def __init__(self) -> None:
        self.is_unchanged = True
        self._returned: tuple[Tensor, ...] = ()

    def update(self, key: Tensor, value: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        kwargs["weft_cache_probe"], self._returned = self, (key.clone(), value.clone())
        return key, value

    def compare(self, *received: Tensor) -> None:
        self.is_unchanged &= all(map(torch.equal, received, self._returned))

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


@torch.no_grad()
def has_page_table(model: Any) -> bool:
    """A window's keys lie in a ring, and MLA's latents have to be expanded first. Both are always gathered."""
    config = model.config.get_text_config()
    slides = any(sliding_window(config, layer) is not None for layer in range(config.num_hidden_layers))
    kinds = set(getattr(config, "layer_types", None) or ())
    if slides or kinds - {"full_attention"} or getattr(config, "kv_lora_rank", None) is not None:
        return False
    probe, device = CacheProbe(), next(model.parameters()).device
    positions = torch.arange(_PROBE_TOKENS, device=device)[None]
    model(input_ids=positions * (config.vocab_size // _PROBE_TOKENS), position_ids=positions, cache=probe)
    return probe.is_unchanged
