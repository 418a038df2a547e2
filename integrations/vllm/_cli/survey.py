"""Finds which backend serves each layer, by having vLLM build the model for a fake GPU, without weights."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from weft_attn._host.kernels import Shape
from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.vllm._cli.fake_gpu import WithoutStorage, first_of_ranks
from weft_attn.integrations.vllm._cli.flags import configure, parse_flags
from weft_attn.integrations.vllm._contract import check_layer
from weft_attn.integrations.vllm._indexer import choice
from weft_attn.integrations.vllm._packed_pages import check_sharing
from weft_attn.integrations.vllm._planning.group import Layer
from weft_attn.integrations.vllm._startup import count_backends, split_layers
from weft_attn.integrations.vllm._versions import NAME


class Served(NamedTuple):
    """A layer on Weft, as one worker has it."""

    cache: Shape
    cache_dtype: str
    window: int | None
    prefill: Shape | None  # None stays off the Hopper tier whatever its shape
    decode: Shape | None
    other_prefill: str | None  # the backend that takes its prefills in Weft's place
    sparse: bool  # then `decode` is its sparse attention, and `prefill` is None unless short prefills are dense


class Survey(NamedTuple):
    dtype: torch.dtype
    batch_invariant: bool
    served: Counter[Served]
    others: Counter[str]  # by backend
    indexer: str | None  # why Weft's indexer takes the place of vLLM's


def survey(model: str, flags: Sequence[str]) -> Survey:
    """Raises what `vllm serve MODEL FLAGS --attention-backend WEFT` would raise until it loads the weights."""
    parsed = parse_flags(model, flags)
    parsed.attention_backend, parsed.attention_config.backend = NAME, None
    parsed.pipeline_parallel_size = 1  # so that one worker has every layer
    config = configure(parsed)
    with set_current_vllm_config(config), first_of_ranks(config.parallel_config):
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), WithoutStorage():
            initialize_model(config)
        check_sharing(config)
        ours, others = split_layers(config)
        served = Counter(_describe(layer, config) for layer in ours)
        indexer = choice.chosen(config)
        return Survey(config.model_config.dtype, batch_invariant(), served, count_backends(others), indexer)


def _describe(layer: Layer, config: Any) -> Served:
    check_layer(layer, config)
    impl, (prefill, decode) = layer.impl, layer.impl.hopper_shapes(layer)
    cache = impl.cache_shape(layer)
    other_prefill = impl.other_prefill(layer)
    return Served(cache, impl.kv_cache_dtype, impl.sliding_window, prefill, decode, other_prefill, impl.is_sparse)
