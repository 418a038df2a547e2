"""How Weft and its peers write and read a 4-bit cache. A peer is called as its backend in vLLM calls it."""

import functools
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from weft_attn._host.verify import read_cache
from weft_attn.integrations.cli._bench import peer_formats
from weft_attn.integrations.cli._bench.batch import OverOwnCache, Unsupported, Variants
from weft_attn.integrations.cli._bench.quantized import INT4, NVFP4, TURBOQUANT, QuantizedBatch

# vLLM's int4 kernel subtracts the zero points after a product in TF32, which costs it some percent over many keys.
_PEER_TOLERANCE = 0.1
_TRITON_REQUESTS, _TRITON_SEGMENTS = 128, 16  # vLLM splits the keys of so many requests' KV heads, into so many parts
_FLASHINFER_WORKSPACE = 512 << 20


def weft(weft: Any, batch: QuantizedBatch) -> Variants:
    work, layout = batch.work, (batch.offsets, batch.key_lengths, batch.table)
    sizes = *work.cache_shape[:3], work.head_dim, work.value_dim
    caches = [weft.make_cache(*sizes, kv_dtype=work.kv_dtype, device=batch.device) for _ in batch.caches]
    k_cache, v_cache = caches[0]
    weft.write_cache(batch.k, batch.v, k_cache, v_cache, batch.slots, kv_dtype=work.kv_dtype)
    for k, v in caches[1:]:  # a clone would lie otherwise in memory
        k.copy_(k_cache)
        v.copy_(v_cache)
    options = {**batch.options, "kv_dtype": work.kv_dtype, "max_query_length": work.max_queries}
    plan = weft.plan_attention(batch.q, k_cache, v_cache, *layout, **options)
    yield OverOwnCache(
        lambda layer: weft.paged_attention(batch.q, *caches[layer], *layout, plan, out=batch.out, **options),
        read_cache(k_cache, v_cache, work.kv_dtype, torch.float32),
    )


def triton(kernels: Any, batch: QuantizedBatch) -> Variants:
    """TRITON_ATTN. Its rotations of q and of the output are part of the call."""
    (write, attend, modes), work = kernels, _only(INT4, batch).work

    def views(cache: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        k_scale, v_scale = (words[..., -1] for words in cache.view(torch.float32).chunk(2, -1))
        return cache.chunk(2, -1), {"k_scale_cache": k_scale, "v_scale_cache": v_scale}

    caches, scales = views(first := batch.empty(work.head_dim + 8))
    write(batch.k, batch.v, *caches, batch.slots, **scales)
    held = peer_formats.int4(caches[0]), peer_formats.int4(caches[1])
    layers, usual = list(map(views, batch.for_each_layer(first))), _TRITON_REQUESTS // work.kv_heads
    rows = max(usual, len(work.lengths)), work.heads, _TRITON_SEGMENTS
    partials, row_max, row_sum = (
        torch.empty(size, device=batch.device) for size in ((*rows, work.head_dim), rows, rows)
    )

    def call(threshold: int, layer: int) -> Tensor:
        caches, scales = layers[layer]
        attend(
            batch.q, *caches, batch.out, cu_seqlens_q=batch.offsets, max_seqlen_q=work.max_queries,
            seqused_k=batch.key_lengths, max_seqlen_k=work.max_keys, block_table=batch.table,
            softmax_scale=batch.scale, causal=True, window_size=(-1, -1), softcap=0.0, q_descale=None, k_descale=None,
            v_descale=None, kv_quant_mode=modes.INT4_PER_TOKEN_HEAD, **scales,
            seq_threshold_3D=threshold, num_par_softmax_segments=_TRITON_SEGMENTS,
            softmax_segm_output=partials, softmax_segm_max=row_max, softmax_segm_expsum=row_sum,
        )  # fmt: skip
        return batch.out

    for threshold in sorted({usual, rows[0]}):  # and with the keys of any batch split
        yield OverOwnCache(functools.partial(call, threshold), held, _PEER_TOLERANCE)


def turboquant(kernels: Any, batch: QuantizedBatch) -> Variants:
    """TURBOQUANT's decode, with its rotation of q."""
    (write, attend, levels_for), work = kernels, _only(TURBOQUANT, batch).work
    if work.max_queries > 1:
        raise Unsupported("is set up here for decodes only")
    levels = levels_for(work.head_dim, 4).to(batch.device, torch.float32)
    rotation, key_bytes = peer_formats.hadamard(work.head_dim, batch.device), work.head_dim // 2 + 2
    preset = {"PiT": rotation, "mse_bits": 4, "key_packed_size": key_bytes, "value_quant_bits": 4}
    first = batch.empty(key_bytes + work.value_dim // 2 + 4)
    write(batch.k, batch.v, first, batch.slots, midpoints=(levels[:-1] + levels[1:]) / 2, **preset)
    keys, values = first.tensor_split([key_bytes], -1)
    caches, layout = batch.for_each_layer(first), (batch.table, batch.key_lengths)

    def call(layer: int) -> Tensor:
        return attend(batch.q, caches[layer], *layout, rotation, levels, batch.scale, norm_correction=True, **preset)

    held = peer_formats.turboquant_keys(keys, levels), peer_formats.turboquant_values(values)
    yield OverOwnCache(call, held, _PEER_TOLERANCE)


def flashinfer(flashinfer: Any, batch: QuantizedBatch) -> Variants:
    """FLASHINFER's decode under CUDA graphs, in each order of a page's tokens and heads. The layer's scales are 1."""
    work = _only(NVFP4, batch).work
    if work.max_queries > 1:
        raise Unsupported("is set up here for decodes only")
    if torch.cuda.get_device_capability()[0] not in (8, 9):
        raise Unsupported("is set up here for its fa2 kernels only, which vLLM takes for nvfp4 up to Hopper")
    starts, pages = batch.integers([0, *accumulate(map(len, batch.pages))]), torch.cat(batch.pages).to(batch.device)
    layout = starts, pages, (batch.key_lengths - 1) % work.page_size + 1
    names = "paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer"
    buffers = {name: tensor.clone() for name, tensor in zip(names, layout, strict=True)}
    workspace = torch.zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8, device=batch.device)

    def call(wrapper: Any, layers: list[Any], layer: int) -> Tensor:
        codes, scales = layers[layer]
        return wrapper.run(batch.q, codes, k_scale=1.0, v_scale=1.0, out=batch.out, kv_cache_sf=scales)

    for order in "NHD", "HND":
        codes, scales = nvfp4_views(first := batch.empty(work.head_dim + work.head_dim // 8), order)
        flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
            batch.k, batch.v, batch.slots, codes, scales, 1.0, 1.0, kv_layout=order
        )
        k, v = (rows.transpose(1, order.index("N") + 1) for rows in map(peer_formats.nvfp4, codes, scales))
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, order, use_cuda_graph=True, use_tensor_cores=True, **buffers
        )
        wrapper.plan(
            *layout, num_qo_heads=work.heads, num_kv_heads=work.kv_heads, head_dim=work.head_dim,
            page_size=work.page_size, sm_scale=batch.scale, q_data_type=work.dtype, kv_data_type=torch.uint8,
            o_data_type=work.dtype,
        )  # fmt: skip
        layers = [nvfp4_views(cache, order) for cache in batch.for_each_layer(first)]
        yield OverOwnCache(functools.partial(call, wrapper, layers), (k, v), _PEER_TOLERANCE)


def nvfp4_views(cache: Tensor, order: str) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The codes of K and V, and their scales. A page holds K's codes, K's scales, V's codes and V's scales in turn."""
    _, tokens, heads, width = cache.shape
    rows, scale_bytes = (tokens, heads) if order == "NHD" else (heads, tokens), tokens * heads * width // 18
    k, k_scales, v, v_scales = (
        block.unflatten(1, (*rows, -1)) for block in cache.flatten(1).split([8 * scale_bytes, scale_bytes] * 2, 1)
    )
    return (k, v), (k_scales.view(torch.float8_e4m3fn), v_scales.view(torch.float8_e4m3fn))


def _only(kv_dtype: str, batch: QuantizedBatch) -> QuantizedBatch:
    if batch.work.kv_dtype != kv_dtype:
        raise Unsupported(f"reads no 4-bit cache here but {kv_dtype}")
    return batch
