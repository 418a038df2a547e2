"""vLLM checks each architecture's configuration before the weights load. Weft adds its own steps to those checks."""

from collections.abc import Callable, Iterable
from typing import Any


def when_selected(backend: Any, architectures: Iterable[str], step: Callable[[Any, str], None]) -> None:
    """Under this backend, call `step` with the configuration and the architecture. Each has room for one step."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    def extend(architecture: str, check: Any) -> type:
        class Extended(check):
            @staticmethod
            def verify_and_update_config(vllm_config: Any) -> None:
                if vllm_config.attention_config.backend is backend:
                    step(vllm_config, architecture)
                check.verify_and_update_config(vllm_config)

        return Extended

    for architecture in architectures:
        check = MODELS_CONFIG_MAP.get(architecture, VerifyAndUpdateConfig)
        if check.__module__ != __name__:
            MODELS_CONFIG_MAP[architecture] = extend(architecture, check)
