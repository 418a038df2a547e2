"""The runner for sparse MLA layers. It stands in for the indexer too, and draws each token's list at random."""

from dataclasses import replace
from unittest import mock

import torch
from vllm.model_executor.layers.attention import sparse_mla_attention
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from .mla_runner import MLARunner, deepseek, make_mla_layer
from .runner import DEVICE, TOKENS, Request

TOP_K, WIDTH = 24, 128  # vLLM's lists are a multiple of 128 wide


def sparse_deepseek(rope=64):
    return deepseek(rope=rope) | {"index_topk": TOP_K}


def make_sparse_layer(config, **options):
    lists = torch.empty(TOKENS, WIDTH, dtype=torch.int32, device=DEVICE)
    with mock.patch.object(sparse_mla_attention, "get_tensor_model_parallel_world_size", lambda: 1):
        layer = make_mla_layer(config, use_sparse=True, topk_indices_buffer=lists, **options)
    layer._options |= {name: options[name] for name in options.keys() & {"sinks"}}
    return layer


def pack(latent, rotary):
    """`fp8_ds_mla`'s rows, and the values that they hold."""
    groups = latent.float().unflatten(-1, (4, 128))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    codes = (groups / scales).to(torch.float8_e4m3fn)
    rotary = rotary.bfloat16()
    parts = codes.flatten(-2), scales.flatten(-2), torch.nn.functional.pad(rotary, (0, 64 - rotary.shape[-1]))
    rows = torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1)
    return rows, (codes.float() * scales).flatten(-2).to(latent.dtype), rotary.to(latent.dtype)


def write_packed(latent, rotary, cache, slots, **_):
    """In place of vLLM's CUDA writer."""
    kept, page = slots >= 0, cache.shape[1]
    cache[slots[kept] // page, slots[kept] % page] = pack(latent[: len(slots)], rotary[: len(slots)])[0][kept]


class SparseRunner(MLARunner):
    """A token attends to the keys of its list, so each is checked as a request of its own."""

    def make_spec(self):
        if self.layers[0].kv_cache_dtype != "fp8_ds_mla":
            return super().make_spec()
        sizes = {"block_size": self.page, "num_kv_heads": 1, "head_size": self.layers[0].head_size}
        return MLAAttentionSpec(**sizes, dtype=torch.uint8, state_content_bytes=656)

    def draw(self, tokens):
        (q, latent, rotary), stored = super().draw(tokens)
        if self.layers[0].kv_cache_dtype == "fp8_ds_mla":  # a writer recovers scales that are powers of two exactly
            groups = latent.float().unflatten(-1, (4, 128))
            peaks = 448 * 2.0 ** torch.randint(-8, -6, (tokens, 1, 4, 1), device=DEVICE)
            latent = (groups / groups.abs().amax(-1, keepdim=True) * peaks).flatten(-2).to(self.dtype)
            stored, latent, rotary = pack(latent, rotary)
        return (q, latent, rotary), stored

    def prepare(self, shapes, *arguments, **keywords):
        """One row of padding is enough, and spares the interpreter."""
        batch, rows = super().prepare(shapes, *arguments, **keywords), 1 + sum(new for new, _ in shapes)
        batch.inputs = [tensor[:rows] for tensor in batch.inputs]
        batch.common = batch.common.unpadded(min(rows, batch.common.num_actual_tokens), batch.common.num_reqs)
        lists, tokens = self.layers[0].impl.topk_indices_buffer.fill_(-1), []
        for request in batch.requests:
            for visible, q in enumerate(request.q, 1 + len(request.k) - len(request.q)):
                chosen = torch.randperm(visible, device=DEVICE)[:TOP_K]
                lists[len(tokens), torch.randperm(WIDTH, device=DEVICE)[: len(chosen)]] = chosen.int()
                tokens.append(Request(q[None], request.k[chosen], request.v[chosen]))
        return replace(batch, requests=tokens)
