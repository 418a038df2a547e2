"""Finds what a model's layers ask of attention, by running it on tensors that have no storage."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AutoConfig, AutoModel, PreTrainedConfig

from weft_attn.integrations._errors import blamed_on

_PROBE = "weft_probe"
_TOKENS = 4


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    softcap: bool
    sinks: bool
    bias: bool
    latent: tuple[int, int] | None  # the widths of K and V in MLA's compressed form
    indexed: bool  # an indexer chooses each query's keys, or blocks of them
    listed: bool  # it chooses single keys, which `sparse_attention` can take

    @property
    def traits(self) -> dict[str, bool]:
        return {"softcap": self.softcap, "sinks": self.sinks, "position bias": self.bias, "top-k keys": self.indexed}


def find_layers(model: str) -> tuple[torch.dtype, Counter[Layer]]:
    """The dtype of the weights, which are not read, and the layers that attend to text through AttentionInterface."""
    with blamed_on(f"cannot load {model}"):
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    with blamed_on(f"cannot trace {model} without its weights"):
        return config.dtype or config.get_text_config().dtype or torch.float32, _trace(config)


def _trace(config: PreTrainedConfig) -> Counter[Layer]:
    layers: Counter[Layer] = Counter()

    def record(
        module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **kwargs: Any
    ) -> tuple[torch.Tensor, None]:
        batch, heads, tokens, head_dim = query.shape
        rank = getattr(module, "kv_lora_rank", None)  # a config may have one for each layer
        layer = Layer(
            heads=heads,
            kv_heads=key.shape[1],
            head_dim=head_dim,
            value_dim=value.shape[-1],
            window=kwargs.get("sliding_window"),
            softcap=kwargs.get("softcap") is not None,
            sinks=kwargs.get("s_aux") is not None,
            bias=kwargs.get("position_bias") is not None,
            latent=(rank + module.qk_rope_head_dim, rank) if rank else None,
            indexed=kwargs.get("indices") is not None or kwargs.get("block_indices") is not None,
            listed=kwargs.get("indices") is not None,
        )
        layers[layer] += 1
        return query.new_empty(batch, tokens, heads, layer.value_dim), None

    AttentionInterface.register(_PROBE, record)
    with torch.device("meta"), torch.no_grad():
        try:
            model = AutoModel.from_config(config, attn_implementation=_PROBE, dtype=torch.bfloat16)
        except KeyError as error:
            if error.args == (_PROBE,):  # the model looks the name up in a table of its own
                return layers
            raise
        names = ("input_ids", "decoder_input_ids") if config.is_encoder_decoder else ("input_ids",)
        model.eval()(**dict.fromkeys(names, torch.zeros(1, _TOKENS, dtype=torch.long)))
    return layers
