"""Finds which backend serves each layer, by having vLLM build the model for a stand-in GPU, without weights."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from weft_attn._host.kernels import Shape, make_shape
from weft_attn.integrations.vllm._cli.fake_gpu import WithoutStorage, first_of_ranks
from weft_attn.integrations.vllm._cli.flags import configure, parse_flags
from weft_attn.integrations.vllm._contract import check_layer
from weft_attn.integrations.vllm._name import NAME
from weft_attn.integrations.vllm._planning.group import Heads, Layer

_PAGE_SIZE = 16  # the backend takes only multiples of it, and each gets the same tier


class Served(NamedTuple):
    """A layer on Weft, as one worker has it."""

    cache: Shape
    cache_dtype: str
    window: int | None
    prefill: Shape | None  # None stays off the Hopper tier whatever its shape
    decode: Shape | None
    other_prefill: str | None  # the backend that takes its prefills in Weft's place


class Survey(NamedTuple):
    dtype: torch.dtype
    batch_invariant: bool
    served: Counter[Served]
    others: Counter[str]  # by backend


def survey(model: str, flags: Sequence[str]) -> Survey:
    """Raises what `vllm serve MODEL FLAGS --attention-backend WEFT` would raise until it loads the weights."""
    parsed = parse_flags(model, flags)
    parsed.attention_backend, parsed.attention_config.backend = NAME, None
    parsed.pipeline_parallel_size = 1  # so that one worker has every layer
    config = configure(parsed)
    with set_current_vllm_config(config), first_of_ranks(config.parallel_config):
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), WithoutStorage():
            initialize_model(config)
        found = Survey(config.model_config.dtype, envs.VLLM_BATCH_INVARIANT, Counter(), Counter())
        for layer in config.compilation_config.static_forward_context.values():
            if isinstance(layer, AttentionLayerBase) and not isinstance(layer, MambaBase):
                if (backend := layer.get_attn_backend().get_name()) == NAME:
                    found.served[_describe(layer, config)] += 1
                else:
                    found.others[backend] += 1
    return found


def _describe(layer: Layer, config: Any) -> Served:
    def shape(heads: Heads) -> Shape:
        return make_shape(**heads, page_size=_PAGE_SIZE)

    check_layer(layer, config)
    impl = layer.impl
    prefill, decode = (shape(heads) if heads else None for heads in impl.hopper_heads(layer))
    cache = shape(impl.cache_heads(layer))
    return Served(cache, impl.kv_cache_dtype, impl.sliding_window, prefill, decode, impl.other_prefill(layer))
