"""Whose indexer a sparse model gets. Every vLLM beside Weft loads this, so it imports the rest only when asked."""

import functools
from importlib.util import find_spec
from typing import Any

from weft_attn._host.settings import flag

# By architecture: vLLM's class.
MODELS = {
    "DeepseekV32ForCausalLM": "vllm.models.deepseek_v32:DeepseekV32ForCausalLM",
    "DeepseekV32MTPModel": "vllm.models.deepseek_v32:DeepseekV32MTP",
    "Glm5NextForCausalLM": "vllm.models.glm5next:Glm5NextForCausalLM",
    "Glm5NextForConditionalGeneration": "vllm.models.glm5next:Glm5NextForConditionalGeneration",
    "GlmMoeDsaForCausalLM": "vllm.models.deepseek_v32:GlmMoeDsaForCausalLM",
    "HYV4ForCausalLM": "vllm.models.hy_v4:HYV4ForCausalLM",
    "HYV4VLForConditionalGeneration": "vllm.models.hy_v4:HYV4VLForConditionalGeneration",
    "KimiK31ForConditionalGeneration": "vllm.models.kimi_k3:KimiK3ForConditionalGeneration",
    "KimiK3ForConditionalGeneration": "vllm.models.kimi_k3:KimiK3ForConditionalGeneration",
    "KimiLinearForCausalLM": "vllm.models.kimi_k3:KimiLinearForCausalLM",
    "MistralLarge4ForCausalLM": "vllm.models.mistral.mistral_large4:MistralLarge4ForCausalLM",
    "PixtralForConditionalGeneration": "vllm.model_executor.models.pixtral:PixtralForConditionalGeneration",
}
# V3.2's classes have Triton convert to e4m3 throughout, which it does only from sm_89 on. These can do without.
GENERIC_MODELS = {
    "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM",
    "DeepseekV32MTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
    "GlmMoeDsaForCausalLM": "vllm.model_executor.models.deepseek_v2:GlmMoeDsaForCausalLM",
}
_DRAFT = "DeepseekV32MTPModel"
_CLASSES = "weft_attn.integrations.vllm._indexer.models"
_KEY = "weft_indexer"  # in the additional config, which carries the choice to each worker and each draft
_OLDEST_NVCC = 12, 9


def choose(config: Any, architecture: str) -> None:
    """The model's class is replaced for this engine alone, and only if it needs Weft's indexer."""
    if not getattr(config.model_config.hf_text_config, "index_topk", None) or not (reason := reason_to_replace()):
        return
    if not isinstance(config.additional_config, dict):
        kind = type(config.additional_config).__name__
        raise TypeError(f"Weft's indexer is needed ({reason}), so additional_config must be a dict, not {kind}")
    from vllm.logger import init_logger
    from vllm.model_executor.model_loader import utils

    init_logger("vllm.weft").info("Weft's indexer takes the place of vLLM's: %s.", reason)
    ours = {name: f"{_CLASSES}:{name}" for name in (architecture, _DRAFT)}
    config.model_config.model_class_overrides = ours | config.model_config.model_class_overrides
    utils._MODEL_ARCH_BY_HASH.clear()  # vLLM has looked a multimodal model's class up already, and would keep it
    config.additional_config = {**config.additional_config, _KEY: reason}


def chosen(config: Any) -> str | None:
    """Why this engine has Weft's indexer, if it does."""
    return config.additional_config.get(_KEY) if isinstance(config.additional_config, dict) else None


def reason_to_replace() -> str | None:
    return "WEFT_INDEXER is set" if flag("WEFT_INDEXER", False) else _deep_gemm_problem()


def lacks_fp8() -> bool:
    return predates(89)


def predates(capability: int) -> bool:
    from vllm.platforms import current_platform

    return current_platform.is_cuda() and not current_platform.has_device_capability(capability)


@functools.cache
def _deep_gemm_problem() -> str | None:
    """vLLM's own test also heeds VLLM_USE_DEEP_GEMM, which its indexer does not. This one leaves CUDA untouched."""
    from vllm.platforms import current_platform
    from vllm.utils import deep_gemm

    if not current_platform.is_cuda():
        return None
    if not current_platform.support_deep_gemm():
        return "DeepGEMM has no kernels for this GPU"
    if not any(map(find_spec, ("deep_gemm", "vllm.third_party.deep_gemm"))):
        return "DeepGEMM is not installed"
    nvcc = deep_gemm._deep_gemm_nvcc_path()
    if nvcc is None or (deep_gemm._nvcc_version(nvcc) or _OLDEST_NVCC) < _OLDEST_NVCC:
        return "DeepGEMM finds no nvcc {}.{} or later".format(*_OLDEST_NVCC)
    return None
