"""Each sparse layer hands its indexer to the backend as it is built, a draft's too. Here it is made fit to run."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.attention.backends.mla import compressor_utils, indexer

from weft_attn.integrations.vllm._indexer import choice
from weft_attn.integrations.vllm._indexer.builder import WeftIndexerBackend
from weft_attn.integrations.vllm._refusals import refuse


def prepare_indexer(module: Any, config: VllmConfig) -> None:
    """If it stays vLLM's, see that it can run. vLLM warms up its kernels only under backends that it knows by name."""
    if choice.chosen(config):
        _adapt(module)
    if issubclass(module.k_cache.get_attn_backend(), WeftIndexerBackend):
        return
    if reason := choice.reason_to_replace():
        refuse(f"WEFT has no indexer for this model ({type(module).__name__}), and cannot use vLLM's: {reason}")
    if config.kernel_config.enable_jit_warmup:
        indexer._PREPARE_UNIFORM_DECODE_KERNEL.register_warmup()
        indexer._BUILD_PREFILL_CHUNK_METADATA_KERNEL.register_warmup()
        compressor_utils._COMPRESSED_SLOT_MAPPING_KERNEL.register_warmup()


def _adapt(module: Any) -> None:
    """Before sm_89, Triton cannot convert to e4m3, so the fused kernels that prepare queries and keys must give way.

    A family's code is imported only for its own models.
    """
    match type(module).__module__:
        case "vllm.models.glm5next.common.attention":
            from weft_attn.integrations.vllm._indexer import glm_flash

            glm_flash.adapt(module)
        case "vllm.models.kimi_k3.nvidia.dsa":
            from weft_attn.integrations.vllm._indexer import kimi

            kimi.adapt(module)
        case "vllm.models.mistral.nvidia.indexer" if choice.lacks_fp8():
            from weft_attn.integrations.vllm._indexer.mistral import WeftMistralIndexer

            module.__class__ = WeftMistralIndexer
        case "vllm.models.hy_v4.nvidia.attention" if choice.lacks_fp8():
            module.scale_fmt = "ue8m0, unfused"  # its fused path asks for that name exactly, and its other for any
        case "vllm.model_executor.models.deepseek_v2" if choice.lacks_fp8():
            module.use_fused_indexer_q = False
