"""The kernels that come with vLLM, for `weft-attn bench`. Each function raises if its kernel cannot run here."""

from typing import Any


def flash_attention(version: int) -> tuple[Any, Any]:
    """FlashAttention-3's planner, and the kernel."""
    from vllm.vllm_flash_attn import fa_version_unsupported_reason, flash_attn_varlen_func, get_scheduler_metadata

    if reason := fa_version_unsupported_reason(version):
        raise RuntimeError(reason)
    return get_scheduler_metadata, flash_attn_varlen_func


def triton_attention() -> tuple[Any, Any]:
    """The kernel of the TRITON_ATTN backend, and the enum of its cache's formats."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    return unified_attention, KVQuantMode


def triton_int4() -> tuple[Any, Any, Any]:
    """The writer of an `int4_per_token_head` cache, and then as `triton_attention`."""
    from vllm.v1.attention.ops.int4_per_token_head import reshape_and_cache_int4

    return reshape_and_cache_int4, *triton_attention()


def turboquant() -> tuple[Any, Any, Any]:
    """The writer and the decode of the TURBOQUANT backend, and what gives the levels for a head size and its bits."""
    from vllm.model_executor.layers.quantization.turboquant.centroids import get_centroids
    from vllm.v1.attention.ops.triton_turboquant_decode import triton_turboquant_decode_attention
    from vllm.v1.attention.ops.triton_turboquant_store import triton_turboquant_store

    return triton_turboquant_store, triton_turboquant_decode_attention, get_centroids


def flash_mla() -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """The planner and the kernel for a 16-bit cache, and those for FP8."""
    from vllm.v1.attention.ops import flashmla

    supported, reason = flashmla.is_flashmla_dense_supported()
    if not supported:
        raise RuntimeError(reason)
    return (
        (flashmla.get_mla_metadata, flashmla.flash_mla_with_kvcache),
        (flashmla.get_mla_metadata_dense_fp8, flashmla.flash_mla_with_kvcache_fp8),
    )


def flash_mla_sparse() -> tuple[Any, Any, Any]:
    """The planner and the kernel for an `fp8_ds_mla` cache, and the kernel for a 16-bit one."""
    from vllm.v1.attention.ops import flashmla

    supported, reason = flashmla.is_flashmla_sparse_supported()
    if not supported:
        raise RuntimeError(reason)
    return flashmla.get_mla_metadata, flashmla.flash_mla_with_kvcache, flashmla.flash_mla_sparse_fwd
