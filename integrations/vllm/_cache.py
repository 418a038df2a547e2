"""vLLM's cache of one layer, as the views and scales that Weft takes.

The bytes lie as the built-in backends' do, except in a packed format: there, only a page's size is the same.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from weft_attn._host.kernels import row_bytes

SCALE_BYTES = 4


class Format(NamedTuple):
    element: torch.dtype | None = None  # None is the model's own
    scaled_by_token: bool = False  # a float32 scale follows each head's key, and another its value
    scaled_by_layer: bool = False
    packed: str | None = None  # the name of a 4-bit format, whose codes and scales Weft arranges


FORMATS = {
    "auto": Format(),
    "float16": Format(),
    "bfloat16": Format(),
    "fp8": Format(torch.float8_e4m3fn, scaled_by_layer=True),
    "fp8_e4m3": Format(torch.float8_e4m3fn, scaled_by_layer=True),
    "fp8_e5m2": Format(torch.float8_e5m2, scaled_by_layer=True),
    "fp8_per_token_head": Format(torch.float8_e4m3fn, scaled_by_token=True),
    "int8_per_token_head": Format(torch.int8, scaled_by_token=True),
    "int4_per_token_head": Format(packed="int4_per_token_head"),
    "turboquant_4bit_nc": Format(packed="turboquant_4bit_nc"),
    "turboquant_k8v4": Format(packed="turboquant_k8v4"),
    "nvfp4": Format(packed="nvfp4", scaled_by_layer=True),
}
PACKED = [name for name, cache_format in FORMATS.items() if cache_format.packed]
_PACKED_BY_MODE = {get_kv_quant_mode(name): name for name in PACKED}


class Views(NamedTuple):
    k: Tensor  # [pages, page_size, kv_heads, dim], or in a packed format a row's bytes for dim
    v: Tensor
    k_scale: Tensor | None = None  # [pages, page_size, kv_heads]
    v_scale: Tensor | None = None


def token_bytes(spec: AttentionSpec) -> int | None:
    """Of one head's K and V, where the cache holds more or less than an element for each value."""
    if name := _PACKED_BY_MODE.get(spec.kv_quant_mode):
        return sum(row_bytes(name, spec.head_size, spec.head_size_v))
    return spec.head_size + spec.head_size_v + 2 * SCALE_BYTES if spec.kv_quant_mode.is_per_token_head else None


def split(kv_cache: Tensor, head_size: int, value_size: int, cache_format: Format) -> Views:
    """Take apart `[pages, kv_heads, page_size, K then V]`."""
    if cache_format.packed:
        return _split_packed(kv_cache.detach(), *row_bytes(cache_format.packed, head_size, value_size))
    pages = kv_cache.detach().transpose(1, 2)
    if cache_format.element is not None:
        pages = pages.view(cache_format.element)
    if not cache_format.scaled_by_token:
        return Views(pages[..., :head_size], pages[..., head_size:])
    k, k_scale, v, v_scale = pages.split([head_size, SCALE_BYTES, value_size, SCALE_BYTES], dim=-1)
    return Views(k, v, k_scale.view(torch.float32)[..., 0], v_scale.view(torch.float32)[..., 0])


def _split_packed(kv_cache: Tensor, k_bytes: int, v_bytes: int) -> Views:
    """Each head of a page is one run of bytes: its keys, then its values.

    Where vLLM's layout puts tokens before heads, the page as a whole is one run, and Weft divides that by head instead.
    """
    pages, heads, page_size, width = kv_cache.shape
    page = kv_cache[0]
    by_head, by_token = page[0].is_contiguous(), page.transpose(0, 1).is_contiguous()
    if kv_cache.dtype != torch.uint8 or width != k_bytes + v_bytes or not (by_head or by_token):
        raise ValueError(
            f"WEFT needs dense pages of {k_bytes + v_bytes} uint8 a head and token for this 4-bit KV cache, but vLLM's "
            f"is {kv_cache.dtype} of shape {tuple(kv_cache.shape)} and strides {kv_cache.stride()}"
        )
    if not by_head:
        kv_cache = kv_cache.transpose(1, 2).view(pages, -1)
    k, v = kv_cache.view(pages, heads, -1).split([page_size * k_bytes, page_size * v_bytes], dim=-1)
    return Views(*(run.view(pages, heads, page_size, -1).transpose(1, 2) for run in (k, v)))
