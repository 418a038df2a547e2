"""What differs between transformers 5.17 and 5.27.

In later releases, a sparse layer's mask goes to its indexer alone, as running counts of real tokens that know nothing
of `position_ids`. From 5.26 on, MiniMax-M3 then passes blocks of keys, which may hold padding, and no mask. A hook on
each layer that has an indexer hands on what the layer was given.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LayerInputs(NamedTuple):
    mask: Tensor | None
    position_ids: Tensor | None


def kept_padding(layer: torch.nn.Module, inputs: LayerInputs | None, keys: int) -> Tensor | None:
    """`[batch, 1, 1, keys]`, false at padding, for a layer that passed no mask.

    The last count is the newest token's. The row begins with negative numbers for a static cache's unfilled slots.
    """
    if inputs is None or (counts := inputs.mask) is None:
        if type(layer).__name__ == "MiniMaxM3VLAttention":
            raise NotImplementedError(
                "MiniMaxM3VLAttention keeps its padding from attn_implementation='weft': import "
                "weft_attn.integrations.transformers before loading the model"
            )
        return None
    columns = (torch.arange(keys, device=counts.device) - counts[:, :1]).clamp(max=counts.shape[1] - 2)
    return (counts.diff().gather(1, columns) > 0)[:, None, None]


def hook_sparse_layer(layer: torch.nn.Module, name: str, part: torch.nn.Module | None) -> None:
    kind = type(layer)
    attends = name == "indexer" and kind.__module__.startswith("transformers.") and kind.__name__.endswith("Attention")
    if attends and "kwargs" in inspect.signature(kind.forward).parameters:
        layer.register_forward_pre_hook(_hand_on_inputs, with_kwargs=True)


def _hand_on_inputs(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if getattr(getattr(layer, "config", None), "_attn_implementation", None) != "weft":
        return None
    return args, {**kwargs, "weft_layer_inputs": LayerInputs(kwargs.get("attention_mask"), kwargs.get("position_ids"))}
