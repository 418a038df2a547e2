"""The runner for 4-bit caches, and Weft's writer apart from vLLM."""

import math
from dataclasses import dataclass, replace

import torch

import weft_attn
from weft_attn._host.verify import read_cache

from .built_in_formats import PAGE
from .runner import DEVICE, Request, Runner


def write_in_order(name, k, v, read_as=torch.float64, **scales):
    """A cache of Weft's own making, and the keys and values that it holds."""
    tokens, heads, dim = k.shape
    caches = weft_attn.make_cache(math.ceil(tokens / PAGE), PAGE, heads, dim, v.shape[2], kv_dtype=name, device=DEVICE)
    weft_attn.write_cache(k, v, *caches, torch.arange(tokens, device=DEVICE), kv_dtype=name, **scales)
    held = [rows.flatten(0, 1)[:tokens] for rows in read_cache(*caches, name, read_as)]
    if scales:
        held = [
            rows * torch.as_tensor(scales[side]).to(rows).view(-1, 1) for rows, side in zip(held, scales, strict=True)
        ]
    return caches, held


@dataclass(kw_only=True)
class PackedRequest(Request):
    """Dequantising is part of the formula, so a cache is rotated back in the formula's precision, or in float32."""

    name: str
    scales: dict

    def to(self, dtype):
        read_as = torch.promote_types(dtype, torch.float32)
        k, v = write_in_order(self.name, self.k, self.v, read_as, **self.scales)[1]
        return replace(self, q=self.q.to(dtype), k=k.to(dtype), v=v.to(dtype))


class PackedRunner(Runner):
    """A layer writes the old tokens too, since rows have no bytes of their own. The formula gets what a cache holds."""

    def draw(self, tokens):
        (q, k, v), _ = super().draw(tokens)
        return (q, k, v), torch.cat([k, v], dim=-1)

    def store(self, pages, places, stored):
        layer = self.layers[0]
        k, v = stored.split([layer.head_size, layer.head_size_v], dim=-1)
        layer.impl.do_kv_cache_update(layer, k, v, self.cache, pages * self.page + places)

    def prepare(self, *arguments, **keywords):
        batch, layer = super().prepare(*arguments, **keywords), self.layers[0]
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if layer.kv_cache_dtype == "nvfp4" else {}
        batch.requests = [PackedRequest(**vars(r), name=layer.kv_cache_dtype, scales=scales) for r in batch.requests]
        return batch
