"""Which backend serves each layer, for a worker's log and for `weft-attn doctor`."""

from collections import Counter

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase

from weft_attn.integrations.vllm._planning.group import Layer
from weft_attn.integrations.vllm._versions import NAME


def split_layers(config: VllmConfig) -> tuple[list[Layer], list[Layer]]:
    """The attention layers on Weft, and the others."""
    layers = config.compilation_config.static_forward_context.values()
    attending = [each for each in layers if isinstance(each, AttentionLayerBase) and not isinstance(each, MambaBase)]
    ours = [layer for layer in attending if layer.get_attn_backend().get_name() == NAME]
    return ours, [layer for layer in attending if layer not in ours]


def count_backends(layers: list[Layer]) -> Counter[str]:
    return Counter(layer.get_attn_backend().get_name() for layer in layers)
