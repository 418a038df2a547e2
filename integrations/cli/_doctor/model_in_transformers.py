"""`doctor MODEL` for transformers: the kernels that each kind of layer would get."""

from collections.abc import Iterator

import torch

from weft_attn import Chip
from weft_attn._host.kernels import make_shape
from weft_attn.integrations.cli._doctor.finding import Finding
from weft_attn.integrations.cli._doctor.model_kernels import assumed_chip, count_layers, name_kernels
from weft_attn.integrations.transformers._cli.errors import ModelError
from weft_attn.integrations.transformers._cli.layers import Layer, find_layers

_HOST = "transformers"
_OTHER = "Use another attn_implementation for this model. To ask about vLLM alone, give --host vllm."


def model_in_transformers(model: str, device: str) -> Iterator[Finding]:
    try:
        dtype, layers = find_layers(model)
    except ModelError as error:
        yield _failure(error)
        return
    if not layers:
        yield Finding("problem", _HOST, "never runs Weft: no layer attends through its AttentionInterface", _OTHER)
        return
    chip, where = assumed_chip(device)
    yield Finding("note", _HOST, f"assuming {str(dtype).removeprefix('torch.')} on {where}")
    for layer, count in layers.items():
        heading = f"{count_layers(count)}: {describe_layer(layer)}"
        try:
            yield Finding("ok", _HOST, f"{heading}\n{_kernels(layer, dtype, chip)}")
        except (ValueError, TypeError) as error:
            yield Finding("problem", _HOST, f"{heading}\n{error}", _OTHER)


def describe_layer(layer: Layer) -> str:
    traits = {
        f"values of {layer.value_dim}": layer.value_dim != layer.head_dim,
        f"window of {layer.window}": layer.window,
        "softcap": layer.softcap,
        "sinks": layer.sinks,
        "position bias": layer.bias,
    }
    heads = f"{layer.heads} heads of {layer.head_dim} on {layer.kv_heads} KV"
    return ", ".join([heads, *(trait for trait, present in traits.items() if present)])


def _failure(error: ModelError) -> Finding:
    if isinstance(error.__cause__, OSError):
        return Finding("problem", _HOST, str(error), "Check the name, and your access to it.")
    remedy = (
        "If transformers runs the model, `weft-attn compare MODEL --against eager` tries it on Weft. "
        "To ask about vLLM alone, give --host vllm."
    )
    return Finding("problem", _HOST, str(error), remedy)


def _kernels(layer: Layer, dtype: torch.dtype, chip: Chip) -> str:
    shape = make_shape(layer.heads, layer.kv_heads, layer.head_dim, layer.value_dim, dtype, None, None)
    prefill, decode = name_kernels(shape, chip, has_bias=layer.bias)
    return f"prefill: {prefill}; decode: {decode}"
