"""One attention layer: writes its keys and values to the cache, then attends to the cache. Encoders have none."""

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8StaticTensorSym
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import weft_attn
from weft_attn._host import verify
from weft_attn._host.kernels import Shape, make_shape, takes_fp8_queries
from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.vllm import _cache, _contract, _packed_pages
from weft_attn.integrations.vllm._planning import shards
from weft_attn.integrations.vllm._planning.group import Layer
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._planning.router import empty_step
from weft_attn.integrations.vllm._planning.scratch import Reservation
from weft_attn.integrations.vllm._refusals import BLOCK_MULTIPLE, cache_refusal, refusal, refuse

_FP8 = torch.float8_e4m3fn


class WeftImpl(AttentionImpl[WeftMetadata]):
    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    max_query_length = None  # of a request that attends to the cache

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **unknown: object,
    ) -> None:
        _contract.check_arguments(unknown)
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.attn_type = attn_type
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.sliding_window = sliding_window
        self.logits_soft_cap = logits_soft_cap or None
        self.alibi_slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.alibi_sqrt = use_alibi_sqrt and alibi_slopes is not None
        self.sinks = sinks  # the parameter itself: its values load later
        self.reservation = Reservation()
        self._config, self._dtype = get_current_vllm_config(), torch.get_default_dtype()
        self.kv_cache_dtype = _packed_pages.shared_cache_dtype(
            kv_cache_dtype, kv_sharing_target_layer_name, self._config
        )
        # Some models name their backend themselves, and so skip vLLM's checks.
        refuse(cache_refusal(self.kv_cache_dtype, self._dtype, head_size, mla=False))
        _packed_pages.check_cache(self.kv_cache_dtype, self._config)
        if self.dcp_world_size > 1 and (alibi_slopes is not None or attn_type == AttentionType.ENCODER_DECODER):
            feature = "cross attention" if alibi_slopes is None else "ALiBi"
            refuse(f"WEFT does not support {feature} with decode context parallelism: use tensor parallelism alone")
        self._format = _cache.FORMATS[self.kv_cache_dtype if self.has_cache else "auto"]
        # The Hopper kernel can multiply FP8 queries with such a cache as it is, which is faster.
        suits = self._format == _cache.FORMATS["fp8"] and self._dtype.itemsize == 2 and takes_fp8_queries(head_size)
        multiplies_fp8 = suits and current_platform.is_device_capability_family(90)
        self.supports_quant_query_input = multiplies_fp8 and self.dcp_world_size == 1
        self._q_dtype = _FP8 if self.supports_quant_query_input else self._dtype
        self._output_scale: Tensor | None = None  # if vLLM has fused the next layer's quantisation into this one
        self._verifies = verify.enabled()
        self._views: tuple[weakref.ref[Tensor], _cache.Views] | None = None
        self._q_scales: tuple[Tensor, Tensor] | None = None  # by KV head, and the same by query head
        self._attributes = _contract.attributes(self)

    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        return quant_key == kFp8StaticTensorSym and self.dcp_world_size == 1 and current_platform.fp8_dtype() == _FP8

    @torch.inference_mode()
    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Every reload ends here. It writes in place, for the graphs that read the scales."""
        if self._q_scales is not None:
            by_kv_head, by_head = self._q_scales
            by_head.view(len(by_kv_head), -1).copy_(by_kv_head[:, None])

    def do_kv_cache_update(
        self, layer: Layer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor, **unknown: object
    ) -> None:
        _contract.check_arguments(unknown)
        if not self.has_cache:
            return
        tokens = slot_mapping.shape[0]
        if key.shape[0] > tokens:  # rows that pad the batch to a graph's size
            key, value = key[:tokens], value[:tokens]
        k_cache, v_cache, k_scale, v_scale = self._cache_views(layer, kv_cache)
        weft_attn.write_cache(
            key, value, k_cache, v_cache, slot_mapping, k_scale, v_scale, kv_dtype=self._format.packed
        )

    def forward(
        self,
        layer: Layer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: WeftMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
        **unknown: object,
    ) -> Tensor:
        _contract.check_arguments(unknown)
        if output_block_scale is not None:
            refuse(refusal("output quantisation by blocks", "FLASHINFER"))
        self._output_scale = output_scale
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            if not self.has_cache:
                return self._profile_encoder(layer, query, key, value, output)
            if query.dtype.itemsize == 1 and not self.supports_quant_query_input:
                refuse(refusal("the layer argument 'query_pre_quantized' with this GPU, cache and parallelism"))
            if self.reservation.due:
                self.reservation.make(self, self._config, query.device)
            return output.zero_()
        if not self._verifies:
            return self._run(layer, query, key, value, kv_cache, attn_metadata, output)
        with verify.layer(layer.layer_name):
            return self._run(layer, query, key, value, kv_cache, attn_metadata, output)

    def warm_up(self, layer: Layer, step: WeftMetadata) -> None:
        shapes = (
            (self.num_heads, self.head_size),
            (self.num_kv_heads, self.head_size),
            (self.num_kv_heads, layer.head_size_v),
            (self.num_heads, layer.head_size_v),
        )
        q, k, v, out = (layer.kv_cache.new_zeros(step.num_actual_tokens, *size, dtype=self._dtype) for size in shapes)
        self.do_kv_cache_update(layer, k, v, layer.kv_cache, step.slot_mapping)
        out = out if self._output_scale is None else out.to(_FP8)
        self._run(layer, q.to(self._q_dtype), k, v, layer.kv_cache, step, out)

    def cache_shape(self, layer: Layer) -> Shape:
        """With the smallest pages: each block size that we take gets the same tier."""
        sizes = self.num_heads, self.num_kv_heads, self.head_size, layer.head_size_v
        return make_shape(*sizes, self._q_dtype, self._format.packed or self._format.element, BLOCK_MULTIPLE)

    def hopper_shapes(self, layer: Layer) -> tuple[Shape | None, Shape | None]:
        """Of a prefill and of a decode. None stays off the Hopper tier whatever its shape."""
        has_portable_options = self.alibi_slopes is not None or self._format.scaled_by_token
        shape = None if has_portable_options else self.cache_shape(layer)
        decode_may_have_spans = self.dcp_world_size > 1 or self._config.model_config.is_diffusion
        return shape, None if decode_may_have_spans else shape

    def other_prefill(self, layer: Layer) -> str | None:
        """The backend that takes this layer's prefills in Weft's place."""
        return None

    def may_be_non_causal(self, layer: Layer) -> bool:
        return bool(self._config.attention_config.use_non_causal)

    def _run(
        self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, step: WeftMetadata, out: Tensor
    ) -> Tensor:
        route = step.mm_prefix_range if step.mm_prefix_range and layer.use_mm_prefix else step.route
        if route is None:
            assert step.encoder_plans is not None
            offsets = step.query_start_loc
            step.encoder_plans[layer.layer_name].attend(q, k, v, offsets, offsets, out=out, **self._options())
            return out
        k_cache, v_cache, k_scale, v_scale = self._cache_views(layer, kv_cache)
        plan, spans = route.select(layer, q)
        batch = k_cache, v_cache, step.query_start_loc, step.key_lengths, step.block_table, plan
        options = self._options()
        if spans is not None:
            options["key_spans"] = spans
        if self._format.packed:
            options["kv_dtype"] = self._format.packed
        if k_scale is not None:
            options.update(k_scale=k_scale, v_scale=v_scale)
        if self.supports_quant_query_input:
            options["q_scale"] = self._q_scale(layer._q_scale)
        if not step.sharded:
            return weft_attn.paged_attention(q, *batch, out=out, **options)
        q, options["sinks"] = shards.gather_heads(q, self.sinks)
        partial, lse = weft_attn.paged_attention(q, *batch, return_lse=True, **options)
        return out.copy_(shards.merge_heads(partial, lse, self._config.parallel_config))

    def _profile_encoder(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        """An empty batch compiles the kernels, and gives zeros."""
        if self.reservation.due:
            self.reservation.make_for_encoder(layer, self._config, q.device)
        window = None if self.sliding_window is None else (self.sliding_window - 1, self.sliding_window - 1)
        options = self._options()
        options.update(window=window, batch_invariant=batch_invariant())
        return weft_attn.ragged_attention(q, k, v, empty_step(0, q.device).query_start_loc, out=out, **options)

    def _options(self) -> dict[str, Any]:
        """Only those that are set, since each costs host time."""
        options: dict[str, Any] = {"scale": self.scale}
        if self.logits_soft_cap is not None:
            options["softcap"] = self.logits_soft_cap
        if self._output_scale is not None:
            options["out_scale"] = self._output_scale.squeeze()
        if self.sinks is not None:
            options["sinks"] = self.sinks
        if self.alibi_slopes is not None:
            options.update(alibi_slopes=self.alibi_slopes, alibi_sqrt=self.alibi_sqrt)
        return options

    def _q_scale(self, scale: Tensor) -> Tensor:
        """vLLM has one for the layer, or one for each KV head. Weft takes those by query head."""
        if scale.numel() == 1:
            return scale
        if self._q_scales is None or self._q_scales[0] is not scale:
            self._q_scales = scale, scale.repeat_interleave(self.num_heads // len(scale))
        return self._q_scales[1]

    def _cache_views(self, layer: Layer, kv_cache: Tensor) -> _cache.Views:
        """The cache's views. A layer's scales go as tensors, so that graphs follow a reload of the weights.

        Making views costs microseconds of host time, so they are kept, but only while vLLM keeps the cache: it frees
        the one that it profiles with.
        """
        if self._views is None or self._views[0]() is not kv_cache:
            views = _cache.split(kv_cache, self.head_size, layer.head_size_v, self._format)
            self._views = weakref.ref(kv_cache, self._drop_views), views
        views = self._views[1]
        return _cache.Views(views.k, views.v, layer._k_scale, layer._v_scale) if self._format.scaled_by_layer else views

    def _drop_views(self, source: object) -> None:
        self._views = None
