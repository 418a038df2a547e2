"""What Weft tells vLLM it can serve. vLLM refuses the rest at start-up, with our reasons."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from weft_attn._host.settings import MAX_VALUE_DIM
from weft_attn.integrations.vllm import _refusals
from weft_attn.integrations.vllm._cache import FORMATS, token_bytes
from weft_attn.integrations.vllm._contract import selector_refusals
from weft_attn.integrations.vllm._dense.builder import WeftMetadataBuilder
from weft_attn.integrations.vllm._dense.impl import WeftImpl
from weft_attn.integrations.vllm._mla.builder import WeftMLAMetadataBuilder
from weft_attn.integrations.vllm._mla.impl import WeftMLAImpl
from weft_attn.integrations.vllm._refusals import cache_refusal, feature_refusals, refusal
from weft_attn.integrations.vllm._sparse.builder import WeftSparseMetadataBuilder
from weft_attn.integrations.vllm._sparse.impl import WeftSparseImpl
from weft_attn.integrations.vllm._versions import NAME

_YES: Any = classmethod(lambda cls: True)  # vLLM asks for each feature by a method


class _Backend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = _refusals.DTYPES
    supports_sliding_window = supports_non_causal = supports_batch_invariance = _YES

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int | MultipleOf]:
        return [MultipleOf(_refusals.BLOCK_MULTIPLE)]

    @classmethod
    def validate_configuration(cls, **wanted: Any) -> list[str]:
        """Our own reasons say what to do instead. vLLM's, which do not, catch the rest."""
        reasons = feature_refusals(wanted, cls.is_mla(), cls.is_sparse()) + selector_refusals(wanted)
        cache = wanted["kv_cache_dtype"], wanted["dtype"], wanted["head_size"]
        if reason := cache_refusal(*cache, cls.is_mla(), cls.is_sparse()):
            reasons.append(reason)
        if not cls.supports_block_size(wanted["block_size"]):
            reasons.append(f"WEFT needs a --block-size that is a multiple of {_refusals.BLOCK_MULTIPLE}")
        if not cls.supports_head_size(wanted["head_size"]):
            reasons.append(refusal(f"head size {wanted['head_size']}{' with MLA' * cls.is_mla()}"))
        return reasons or [refusal(f"this layer ({reason})") for reason in super().validate_configuration(**wanted)]


class WeftDenseBackend(_Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(FORMATS)
    forward_includes_kv_cache_update = False
    supports_sink = supports_alibi_sqrt = supports_mm_prefix = supports_per_head_quant_scales = _YES

    @staticmethod
    def get_impl_cls() -> type[WeftImpl]:
        return WeftImpl

    @staticmethod
    def get_builder_cls() -> type[WeftMetadataBuilder]:
        return WeftMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, state_content_bytes=spec.state_content_bytes or token_bytes(spec))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_VALUE_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= MAX_VALUE_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in list(AttentionType)


class WeftMLABackend(_Backend, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = _refusals.MLA_CACHE_DTYPES

    @staticmethod
    def get_impl_cls() -> type[WeftMLAImpl]:
        return WeftMLAImpl

    @staticmethod
    def get_builder_cls() -> type[WeftMLAMetadataBuilder]:
        return WeftMLAMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return _refusals.MLA_HEAD_SIZES


class WeftSparseBackend(_Backend, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = _refusals.SPARSE_CACHE_DTYPES
    is_sparse = supports_sink = _YES

    @staticmethod
    def get_impl_cls() -> type[WeftSparseImpl]:
        return WeftSparseImpl

    @staticmethod
    def get_builder_cls() -> type[WeftSparseMetadataBuilder]:
        return WeftSparseMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return _refusals.SPARSE_HEAD_SIZES

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return align_blocks_to_rows(spec)


class _ByLayer(_Backend):
    """The name WEFT stands for three backends, so it validates each layer as the one that suits it.

    Straight afterwards, the CUDA platform asks this class which one to load. The others look the name up again.
    """

    validated: ClassVar[type[_Backend]] = WeftDenseBackend

    @classmethod
    def validate_configuration(cls, **wanted: Any) -> list[str]:
        latent = WeftSparseBackend if wanted["use_sparse"] else WeftMLABackend
        _ByLayer.validated = latent if wanted["use_mla"] else WeftDenseBackend
        return _ByLayer.validated.validate_configuration(**wanted)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return _ByLayer.validated.full_cls_name() if _ByLayer in cls.__bases__ else super().full_cls_name()


class WeftBackend(_ByLayer, WeftDenseBackend):
    pass


class WeftBackendAfterMLA(_ByLayer, WeftMLABackend):
    pass


class WeftBackendAfterSparse(_ByLayer, WeftSparseBackend):
    pass


def registered_class() -> type[_Backend]:
    """What the name resolves to: the backend of the last layer to be validated, and at first the dense one."""
    fronts = WeftBackend, WeftBackendAfterMLA, WeftBackendAfterSparse
    return next(front for front in fronts if issubclass(front, _ByLayer.validated))
