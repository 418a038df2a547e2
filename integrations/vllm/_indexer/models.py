"""Each sparse architecture's class with Weft's indexer, under the architecture's name. `choice` sends vLLM here."""

import functools
import pkgutil
from typing import Any

from vllm.config import VllmConfig

from weft_attn.integrations.vllm._indexer import choice, op


@functools.cache
def __getattr__(architecture: str) -> type:
    if architecture not in choice.MODELS:
        raise AttributeError(f"module {__name__!r} has no attribute {architecture!r}")
    classes = choice.MODELS | choice.GENERIC_MODELS if choice.lacks_fp8() else choice.MODELS
    base: Any = pkgutil.resolve_name(classes[architecture])

    class Model(base):
        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            op.WeftIndexer.register_in_place()
            if architecture.startswith("Glm5Next"):
                from weft_attn.integrations.vllm._indexer.glm_flash import WeftPooledIndexer

                WeftPooledIndexer.register_in_place()
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            if choice.chosen(vllm_config):
                for module in self.modules():
                    _adapt(module)

    Model.__name__, Model.__qualname__ = base.__name__, architecture
    return Model


def _adapt(module: Any) -> None:
    if hasattr(module, "_sparse_indexer_and_attn"):  # its decoder layer takes no other class
        from weft_attn.integrations.vllm._indexer.deepseek import WeftDeepseekV32Attention

        module.__class__ = WeftDeepseekV32Attention
    elif type(module).__module__ == "vllm.models.hy_v4.nvidia.hc" and choice.predates(90):
        from weft_attn.integrations.vllm._indexer import hy

        hy.unfuse(module)
