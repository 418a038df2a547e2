"""Each sparse architecture's class with Weft's indexer, under the architecture's name. `choice` sends vLLM here."""

import functools
import pkgutil
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import Indexer

from weft_attn.integrations.vllm._indexer import choice, op


@functools.cache
def __getattr__(architecture: str) -> type:
    if architecture not in choice.MODELS:
        raise AttributeError(f"module {__name__!r} has no attribute {architecture!r}")
    lacks_fp8 = choice.lacks_fp8()
    base: Any = pkgutil.resolve_name((choice.GENERIC_MODELS if lacks_fp8 else choice.MODELS)[architecture])

    class Model(base):
        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            op.register()
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            if choice.chosen(vllm_config):
                for module in self.modules():
                    _adapt(module, lacks_fp8)

    Model.__name__, Model.__qualname__ = base.__name__, architecture
    return Model


def _adapt(module: Any, lacks_fp8: bool) -> None:
    if isinstance(module, Indexer) and lacks_fp8:
        module.use_fused_indexer_q = False
    elif hasattr(module, "_sparse_indexer_and_attn"):  # its decoder layer takes no other class
        from weft_attn.integrations.vllm._indexer.deepseek import WeftDeepseekV32Attention

        module.__class__ = WeftDeepseekV32Attention
