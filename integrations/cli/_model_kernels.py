"""`doctor MODEL`: the kernels that each kind of layer would get."""

from collections.abc import Iterator

import torch

from weft_attn import Chip, _settings, _tiers
from weft_attn._demands import Demands
from weft_attn._shape import make_shape
from weft_attn.integrations.cli._finding import Finding
from weft_attn.integrations.transformers._errors import ModelError
from weft_attn.integrations.transformers._layers import Layer, find_layers

_H100 = Chip("cuda", capability=90, processors=132, shared_memory=232448)
_PAGE_SIZE = 16  # every block size that the vLLM backend takes gets the same tier
_TRY_IT = "If vLLM serves it, `weft-attn compare MODEL --against auto` tries it on Weft."


def model_kernels(model: str, device: str) -> Iterator[Finding]:
    try:
        dtype, layers = find_layers(model)
    except ModelError as error:
        yield Finding("problem", "Layers", str(error), f"Check the name, and your access to it. {_TRY_IT}")
        return
    if not layers:
        yield Finding("problem", "Layers", "none attends through transformers' AttentionInterface", _TRY_IT)
        return
    chip = Chip.of(device) if device == "cuda" else _H100
    where = "this GPU" if device == "cuda" else "an H100, as no GPU is in use"
    yield Finding("note", "Assuming", f"{str(dtype).removeprefix('torch.')} on {where}")
    for layer, count in layers.items():
        subject = f"{count} layers" if count > 1 else "1 layer"
        try:
            yield Finding("ok", subject, f"{describe_layer(layer)}\n{_kernels(layer, dtype, chip)}")
        except (ValueError, TypeError) as error:
            yield Finding(
                "problem", subject, f"{describe_layer(layer)}\n{error}", "Use another backend for this model."
            )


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


def _kernels(layer: Layer, dtype: torch.dtype, chip: Chip) -> str:
    demands = Demands(num_splits=_settings.num_splits())
    shape = make_shape(layer.heads, layer.kv_heads, layer.head_dim, layer.value_dim, dtype, None, None)
    tier = _tiers.tier_for_shape(shape, chip, demands)
    prefill = _name(tier.wants_hopper, tier.obstacle or ("options" if layer.bias else None))
    kernels = f"prefill: {prefill}; decode: {_name(tier.wants_latent, tier.latent_obstacle)}"
    if layer.latent is None:
        return kernels
    latent = make_shape(layer.heads, 1, *layer.latent, dtype, None, _PAGE_SIZE)
    tier = _tiers.tier_for_shape(latent, chip, demands)
    return f"{kernels}; decode of vLLM's latent of {latent.head_dim}: {_name(tier.wants_latent, tier.latent_obstacle)}"


def _name(wants_hopper: bool, obstacle: str | None) -> str:
    if not wants_hopper:
        return "portable"
    return f"portable (fallback reason: {obstacle})" if obstacle else "hopper"
