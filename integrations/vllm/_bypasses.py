"""Warns of the architectures that never ask for the selected backend. No layer of Weft's exists there to do it."""

from typing import Any

# Each layer of these has a backend of the model's own. By architecture: what naming a backend costs.
ARCHITECTURES = {
    "DeepseekV4ForCausalLM": "",
    "DeepseekV4ForConditionalGeneration": "",
    "DeepseekV41ForCausalLM": " Naming any backend slows its decode on Hopper, and stops it on Ampere.",
    "InklingForCausalLM": "",
    "InklingForConditionalGeneration": "",
    "Inkling2ForConditionalGeneration": "",
    "Inkling2LoopForConditionalGeneration": "",
}


def warn_when_selected(backend: Any) -> None:
    """Extend vLLM's check of each architecture's configuration, which runs before the weights load."""
    from vllm.logger import init_logger
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    def extend(architecture: str, check: Any) -> type:
        class Warns(check):
            @staticmethod
            def verify_and_update_config(vllm_config: Any) -> None:
                if vllm_config.attention_config.backend is backend:
                    init_logger("vllm.weft").warning(
                        "Weft serves no layer of %s, which has its own attention: omit --attention-backend.%s",
                        architecture,
                        ARCHITECTURES[architecture],
                    )
                check.verify_and_update_config(vllm_config)

        return Warns

    for architecture in ARCHITECTURES:
        check = MODELS_CONFIG_MAP.get(architecture, VerifyAndUpdateConfig)
        if check.__module__ != __name__:
            MODELS_CONFIG_MAP[architecture] = extend(architecture, check)
