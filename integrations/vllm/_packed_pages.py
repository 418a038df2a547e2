"""Who else may touch a 4-bit cache. Only Weft can read its pages, and they can be copied only whole."""

from typing import Any

from vllm.config import VllmConfig

from weft_attn.integrations.vllm._cache import PACKED
from weft_attn.integrations.vllm._refusals import cache_backend, refusal, refuse
from weft_attn.integrations.vllm._versions import NAME

# These give an engine back its own whole pages, or read none. Others hand pages to a peer or a store, whose backend and
# block size are unknown here, and some regroup their tokens on the way.
_PRIVATE_CONNECTORS = ("SimpleCPUOffloadConnector", "ExampleHiddenStatesConnector", "DecodeBenchConnector")
_PRIVATE_OFFLOADING = "CPUOffloadingSpec"  # OffloadingConnector's default


def shared_cache_dtype(own: str, target: str | None, config: VllmConfig) -> str:
    """The type of the cache that a layer reads.

    vLLM keeps TurboQuant's boundary layers in 16 bits by their numbers, though one may share another layer's cache.
    """
    theirs = getattr(config.compilation_config.static_forward_context.get(target), "kv_cache_dtype", own)
    return theirs if theirs in PACKED or own in PACKED else own


def check_cache(cache_dtype: str, config: VllmConfig) -> None:
    """As a layer is built."""
    if cache_dtype not in PACKED:
        return
    if connector := _foreign_connector(config.kv_transfer_config):
        feature = f"{connector} with the KV cache type {cache_dtype}, whose pages only this engine can read"
        refuse(refusal(feature, cache_backend(cache_dtype)))
    if hasattr(config.model_config.hf_config, "single_forward"):
        refuse(f"WEFT does not support the KV cache type {cache_dtype} under ZAYA's drafting, which reads it directly")


def check_sharing(config: VllmConfig) -> None:
    """Once the model and its drafter are built."""
    layers = config.compilation_config.static_forward_context
    for name, layer in layers.items():
        owner = layers.get(getattr(layer, "kv_sharing_target_layer_name", None))
        if owner is None or getattr(owner, "kv_cache_dtype", None) not in PACKED:
            continue
        backends = [each.get_attn_backend().get_name() for each in (owner, layer)]
        if backends.count(NAME) == 1:
            refuse(
                f"WEFT does not support sharing a KV cache of type {owner.kv_cache_dtype} between backends, but {name} "
                f"on {backends[1]} reads one that {backends[0]} writes: give both layers one backend"
            )


def _foreign_connector(transfer: Any) -> str | None:
    if transfer is None or transfer.kv_connector in (None, *_PRIVATE_CONNECTORS):
        return None
    if transfer.kv_connector != "OffloadingConnector":
        return f"the KV connector {transfer.kv_connector}"
    spec = transfer.kv_connector_extra_config.get("spec_name", _PRIVATE_OFFLOADING)
    return None if spec == _PRIVATE_OFFLOADING else f"offloading by {spec}"
