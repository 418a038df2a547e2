"""What Weft does not serve, each with a backend that does."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.platforms import current_platform

from weft_attn._host.kernels import make_shape
from weft_attn.integrations.vllm._cache import FORMATS, SCALE_BYTES

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
BLOCK_MULTIPLE = 16
MLA_HEAD_SIZES = [320, 512, 576]  # those that vLLM's own handling of the latent takes
MLA_CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
SPARSE_HEAD_SIZES = [512, 576]
SPARSE_LATENT = 512  # the rest of a row is its rotary key
SPARSE_CACHE_DTYPES = [*MLA_CACHE_DTYPES, "fp8_ds_mla"]

# By the name of vLLM's flag for the feature.
FEATURES: dict[str, tuple[str, str | None]] = {
    "use_hisparse": ("HiSparse", "FLASHMLA_SPARSE"),
    "use_rswa": ("reference sliding window attention (R-SWA)", "TRITON_ATTN"),
    "use_pcp": ("prefill context parallelism", "FLASH_ATTN_MLA"),
}
SPARSE_FEATURES: dict[str, tuple[str, str | None]] = {
    **FEATURES,
    "use_pcp": ("prefill context parallelism", "FLASHMLA_SPARSE"),
    "use_batch_invariant": ("batch invariance with sparse attention", None),
    "use_non_causal": ("non-causal sparse attention", None),
    "has_sliding_window": ("a sliding window with sparse attention", None),
}
# By the start of the cache type's name; the first match counts.
CACHE_BACKENDS = {
    "int4_per_token_head": "TRITON_ATTN",
    "fp8_ds_mla": "FLASHMLA_SPARSE",
    "nvfp4_ds_mla": "FLASHMLA_SPARSE",
    "nvfp4": "FLASHINFER",
    "turboquant": "TURBOQUANT",
    "octave": "ROCM_OCTAVE",
    "ultraquant": "ULTRAQUANT",
}


def refusal(feature: str, backend: str | None = None) -> str:
    advice = f"use --attention-backend {backend}" if backend else "omit --attention-backend, so that vLLM picks one"
    return f"WEFT does not support {feature}: {advice}"


def _if_it_suits(backend: str | None, mla: bool, sparse: bool) -> str | None:
    """vLLM refuses a backend that is for another kind of layer. Their names tell the kind."""
    return backend if backend and ("MLA" in backend, "SPARSE" in backend) == (mla, sparse) else None


def feature_refusals(wanted: Mapping[str, object], mla: bool, sparse: bool) -> list[str]:
    asked = (entry for flag, entry in (SPARSE_FEATURES if sparse else FEATURES).items() if wanted.get(flag))
    return [refusal(feature, _if_it_suits(backend, mla, sparse)) for feature, backend in asked]


def cache_backend(cache_dtype: str) -> str | None:
    return next((backend for name, backend in CACHE_BACKENDS.items() if cache_dtype.startswith(name)), None)


def cache_refusal(
    cache_dtype: str | None, dtype: torch.dtype, head_size: int, mla: bool, sparse: bool = False
) -> str | None:
    if cache_dtype is None:
        return None
    if cache_dtype not in (SPARSE_CACHE_DTYPES if sparse else MLA_CACHE_DTYPES if mla else FORMATS):
        layers = " with sparse MLA" if sparse else " with dense MLA" if mla else ""
        return refusal(
            f"the KV cache type {cache_dtype}{layers}", _if_it_suits(cache_backend(cache_dtype), mla, sparse)
        )
    if cache_dtype in ("float16", "bfloat16") and getattr(torch, cache_dtype) != dtype:
        return refusal(f"a {cache_dtype} KV cache under a {dtype} model")
    if not mla and FORMATS[cache_dtype].scaled_by_token and head_size % SCALE_BYTES:
        return refusal(f"the KV cache type {cache_dtype} with head size {head_size}, which leaves its scales unaligned")
    if not mla and FORMATS[cache_dtype].packed:
        try:
            make_shape(1, 1, head_size, None, torch.float16, cache_dtype, BLOCK_MULTIPLE)
        except ValueError as error:
            return refusal(f"the KV cache type {cache_dtype} with head size {head_size} ({error})")
    if cache_dtype.startswith("fp8") and current_platform.is_fp8_fnuz():
        return refusal("this GPU's FP8 format (fnuz)", None if sparse else "TRITON_MLA" if mla else "TRITON_ATTN")
    return None


def fp8_prefill_refusal(layer: Any, query_dtype: torch.dtype) -> str | None:
    """Kimi K3's own layer asserts, at its first long prompt, that an FP8 cache comes with FP8 prefill queries."""
    classes = {kind.__name__ for kind in type(layer).__mro__}
    needs_fp8 = "MultiHeadLatentAttention" in classes and "K3DSparkAttention" not in classes  # that has no prefill
    if not needs_fp8 or not layer.kv_cache_dtype.startswith("fp8") or query_dtype.itemsize == 1:
        return None
    return (
        "WEFT does not support Kimi K3's layers with an FP8 KV cache, since they demand FP8 prefill queries: "
        "use --kv-cache-dtype auto, or on sm_100 set use_prefill_query_quantization in --attention-config"
    )


def refuse(*reasons: str | None) -> None:
    if any(reasons):
        raise NotImplementedError(". ".join(filter(None, reasons)) + ".")
