"""`doctor MODEL`: the kernels that each kind of layer would get."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from weft_attn import Chip, Workload, _settings, _tiers, choose_config
from weft_attn._demands import Demands
from weft_attn._shape import make_shape
from weft_attn.integrations.cli._finding import Finding
from weft_attn.integrations.transformers._errors import ModelError
from weft_attn.integrations.transformers._layers import Layer, find_layers

_H100 = Chip("cuda", capability=90, processors=132, shared_memory=232448)
_PROMPT_TOKENS = 4096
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
    shape = make_shape(layer.heads, layer.kv_heads, layer.head_dim, layer.value_dim, dtype, None, None)
    prefill = Workload(
        batch=1,
        queries=_PROMPT_TOKENS,
        keys=_PROMPT_TOKENS,
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        head_dim=layer.head_dim,
        value_dim=layer.value_dim,
        dtype=dtype,
        num_splits=_settings.num_splits(),
    )
    tier = _tiers.tier_for_shape(shape, chip, Demands(num_splits=prefill.num_splits))
    obstacle = tier.obstacle or ("options" if layer.bias else None)
    if not tier.wants_hopper:
        prefill_tier = "portable"
    else:
        prefill_tier = f"portable (fallback reason: {obstacle})" if obstacle else "hopper"

    decode = replace(prefill, queries=1)
    kernels = f"prefill: {prefill_tier}; decode: {_decode_tier(decode, chip)}"
    if layer.latent is None:
        return kernels
    latent = replace(decode, kv_heads=1, head_dim=layer.latent[0], value_dim=layer.latent[1], page_size=64)
    return f"{kernels}; decode of vLLM's latent of {latent.head_dim}: {_decode_tier(latent, chip)}"


def _decode_tier(workload: Workload, chip: Chip) -> str:
    return "portable" if _settings.tier() == "portable" else choose_config(workload, chip).tier
