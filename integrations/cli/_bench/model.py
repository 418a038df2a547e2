"""Gives a suite's workloads the shapes of a model's layers."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench.suites import Suite
from weft_attn.integrations.cli._bench.workload import Workload
from weft_attn.integrations.cli._output import describe_layers
from weft_attn.integrations.transformers._cli.layers import Layer, find_layers

_SOFTCAP = 50.0  # its value does not change the work
_DECODE_QUERIES = 8  # up to which a request counts as a decode, and so reads MLA's latent


def reshape_for(model: str, suite: Suite) -> tuple[Suite, list[str]]:
    """The suite once for each kind of layer, and a description of each kind. Several kinds are told apart by number."""
    dtype, layers = find_layers(model)
    if not layers:
        raise CommandError(f"no layer of {model} attends through transformers' AttentionInterface")
    if any(layer.bias for layer in layers):
        raise CommandError(f"{model} adds a position bias to its scores, and the workloads have none")
    if any(layer.indexed for layer in layers):
        raise CommandError(f"an indexer chooses the keys of {model}, and these workloads are dense: use --suite sparse")

    reshaped: Suite = {}
    kinds = []
    for number, (layer, count) in enumerate(layers.items(), 1):
        tag = f"#{number} " if len(layers) > 1 else ""
        kinds.append(tag + describe_layers(count, layer, layer.window, layer.traits))
        reshaped |= {tag + name: work for name, work in _reshape(suite, layer, dtype)}
    return reshaped, kinds


def _reshape(suite: Suite, layer: Layer, dtype: torch.dtype) -> Iterator[tuple[str, Workload]]:
    for name, work in suite.items():
        work = replace(
            work,
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            value_dim=layer.value_dim,
            window=layer.window,
            sinks=layer.sinks,
            softcap=_SOFTCAP if layer.softcap else None,
            dtype=torch.float16 if dtype == torch.float16 else torch.bfloat16,
        )
        decodes = [queries <= _DECODE_QUERIES for queries, _ in work.lengths]
        # With MLA, prefills and decodes have different shapes, so no one call takes a mix.
        if layer.latent is None or not any(decodes):
            yield name, work
        elif all(decodes):
            yield name, replace(work, kv_heads=1, head_dim=layer.latent[0], value_dim=layer.latent[1], mla=True)
