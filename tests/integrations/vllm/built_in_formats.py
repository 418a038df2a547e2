"""The 4-bit caches as vLLM's built-in backends write and read them. Nothing here comes from Weft.

A cache is `[pages, PAGE, kv_heads, K then V]` in bytes, with its tokens in order.
"""

import functools
import math
from contextlib import contextmanager
from unittest import mock

import torch
from vllm.model_executor.layers.quantization.turboquant.centroids import get_centroids
from vllm.v1.attention.ops import int4_per_token_head, triton_turboquant_store
from vllm.v1.attention.ops.triton_turboquant_decode import triton_turboquant_decode_attention
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

PAGE = 16


@functools.cache
def hadamard(size, device):
    """Orthonormal and symmetric."""
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float64, device=device)
    return (
        torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device).double(), hadamard(size // 2, device))
        / 2**0.5
    )


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).long()


def number(raw, dtype):
    return raw.clone(memory_format=torch.contiguous_format).view(dtype)


class BuiltIn:
    """Writes `[tokens, kv_heads, dim]` keys and values. `k` and `v` are what it then holds, in float64."""

    def __init__(self, k, v):
        (self.tokens, heads, self.dim), self.device = k.shape, k.device
        shape = math.ceil(self.tokens / PAGE), PAGE, heads, sum(self.row_bytes)
        self.cache = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        self.write(k, v, torch.arange(self.tokens, device=self.device))
        self.k, self.v = self.decode(*self.cache.flatten(0, 1)[: self.tokens].split(self.row_bytes, dim=-1))

    @property
    def rotations(self):
        """Take a key and a value to the axes along which they are rounded."""
        return [torch.eye(self.dim, dtype=torch.float64, device=self.device)] * 2


class Int4(BuiltIn):
    @property
    def row_bytes(self):
        return [self.dim // 2 + 4] * 2

    @property
    def rotations(self):
        size = self.dim & -self.dim
        signs = int4_per_token_head._get_rht_signs(size, 0, self.device)
        return [torch.block_diag(*[signs[:, None] * hadamard(size, self.device)] * (self.dim // size))] * 2

    def views(self):
        k, v = self.cache.split(self.row_bytes, dim=-1)
        scales = {"k_scale_cache": k.view(torch.float32)[..., -1], "v_scale_cache": v.view(torch.float32)[..., -1]}
        return (k, v), scales

    def write(self, k, v, slots):
        caches, scales = self.views()
        int4_per_token_head.reshape_and_cache_int4(k, v, *caches, slots, **scales)

    def decode(self, *sides):
        for rows, rotation in zip(sides, self.rotations, strict=True):
            word = number(rows[..., -4:], torch.int32)
            rotated = (nibbles(rows[..., :-4]) - (word & 15)) * (word & ~15).view(torch.float32).double()
            yield rotated @ rotation.T / (self.dim & -self.dim) ** 0.5

    def attend(self, q, offsets, lengths, table, scale):
        (caches, scales), out = self.views(), torch.empty_like(q)
        queries, keys = int(offsets.diff().max()), int(lengths.max())
        unified_attention(
            q, *caches, out, offsets, queries, lengths, keys, scale, True, (-1, -1), table, 0.0, None, None, None,
            kv_quant_mode=KVQuantMode.INT4_PER_TOKEN_HEAD, **scales,
        )  # fmt: skip
        return out


class TurboQuant(BuiltIn):
    key_fp8 = False

    @property
    def row_bytes(self):
        return [self.dim if self.key_fp8 else self.dim // 2 + 2, self.dim // 2 + 4]

    @property
    def rotations(self):
        plain = super().rotations
        return plain if self.key_fp8 else [hadamard(self.dim, self.device), plain[1]]

    @property
    def levels(self):
        return get_centroids(self.dim, 4).to(self.device, torch.float32)

    @property
    def preset(self):
        sizes = {"mse_bits": 0 if self.key_fp8 else 4, "key_packed_size": self.row_bytes[0], "value_quant_bits": 4}
        return {"key_fp8": self.key_fp8, "PiT": self.rotations[0].float(), **sizes}

    def write(self, k, v, slots):
        midpoints = (self.levels[1:] + self.levels[:-1]) / 2
        triton_turboquant_store.triton_turboquant_store(k, v, self.cache, slots, midpoints=midpoints, **self.preset)

    def decode(self, k, v):
        step, minimum = number(v[..., -4:], torch.float16).double().split(1, dim=-1)
        values = nibbles(v[..., :-4]) * step + minimum
        if self.key_fp8:
            return number(k, torch.float8_e4m3fn).double(), values
        direction = torch.nn.functional.normalize(self.levels[nibbles(k[..., :-2])].double(), dim=-1)
        return direction @ self.rotations[0].T * number(k[..., -2:], torch.float16), values

    def attend(self, q, offsets, lengths, table, scale):
        """By its decode kernel, a row at a time, as the backend attends for a chunk of up to 128 tokens."""
        request = torch.repeat_interleave(offsets.diff().long())
        visible = lengths[request] - offsets[request + 1] + 1 + torch.arange(len(q), device=self.device)
        return triton_turboquant_decode_attention(
            q, self.cache, table[request], visible.int(), self.rotations[0].float(), self.levels, scale,
            norm_correction=not self.key_fp8, **self.preset,
        )  # fmt: skip


class TurboQuantK8(TurboQuant):
    key_fp8 = True


class NVFP4(BuiltIn):
    """FlashInfer's writer is in CUDA, so this is its arithmetic in PyTorch. A GPU test holds the two together."""

    MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

    def __init__(self, k, v, k_scale=1.0, v_scale=1.0):
        self.layer_scales = [torch.tensor(scale, device=k.device) for scale in (k_scale, v_scale)]
        super().__init__(k, v)

    @property
    def row_bytes(self):
        return [self.dim // 2 + self.dim // 16] * 2

    def write(self, k, v, slots):
        self.cache.flatten(0, 1)[slots] = torch.cat([*map(self.encode, (k, v), self.layer_scales)], dim=-1)

    def encode(self, rows, layer_scale):
        groups = rows.float().unflatten(-1, (-1, 16))
        scales = (groups.abs().amax(-1) / (6 * layer_scale)).clamp(max=448).to(torch.float8_e4m3fn)
        inverse = (1 / (scales.float() * layer_scale)).nan_to_num(posinf=0)
        scaled = (groups * inverse[..., None]).flatten(-2)
        magnitudes = scaled.new_tensor(self.MAGNITUDES)
        midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
        down, up = (torch.bucketize(scaled.abs(), midpoints, right=right) for right in (False, True))
        codes = (up.where(down % 2 == 1, down) + 8 * scaled.signbit()).byte()  # a tie goes to the even code
        return torch.cat([codes[..., ::2] | codes[..., 1::2] << 4, scales.view(torch.uint8)], dim=-1)

    def decode(self, *sides):
        magnitudes = torch.tensor(self.MAGNITUDES, dtype=torch.float64, device=self.device)
        for rows, layer_scale in zip(sides, self.layer_scales, strict=True):
            codes, scales = rows.split([self.dim // 2, self.dim // 16], dim=-1)
            scales = number(scales, torch.float8_e4m3fn).double().repeat_interleave(16, dim=-1)
            yield torch.cat([magnitudes, -magnitudes])[nibbles(codes)] * scales * layer_scale


BUILT_IN = {
    "int4_per_token_head": Int4,
    "turboquant_4bit_nc": TurboQuant,
    "turboquant_k8v4": TurboQuantK8,
    "nvfp4": NVFP4,
}


def assert_holds_the_same(built_in, ours, written, rounding, ties):
    """Of a key and of a value in turn. Along the axes that are rounded, values agree to `rounding` of a row's largest.

    The exceptions, a fraction `ties` at most, lay so near the middle of two levels that the writers chose differently.
    Either choice is as good, so the whole loss is the same.
    """
    for mine, theirs, exact, rotation in zip(ours, (built_in.k, built_in.v), written, built_in.rotations, strict=True):
        mine, theirs, exact = (rows.double() @ rotation for rows in (mine, theirs, exact))
        apart = ~((mine - theirs).abs() <= rounding * theirs.abs().amax(-1, keepdim=True))
        losses = [((rows - exact).norm(dim=-1) / (exact.norm(dim=-1) + 1e-3)).mean() for rows in (mine, theirs)]
        print(f"\n{apart.double().mean():.3%} apart; loss: WEFT {losses[0]:.5f}, built-in {losses[1]:.5f}", end="")
        assert apart.double().mean() <= ties
        assert losses[0] <= 1.01 * losses[1]


def varied_rows(tokens, heads, dim, dtype, device):
    """Keys and values of many sizes, with an outlying channel, and with rows of one sign and of zeros."""
    rows = torch.randn(2, tokens, heads, dim, generator=torch.Generator().manual_seed(0))
    rows[..., 3] *= 6
    rows *= torch.logspace(-1, 1, tokens)[:, None, None]
    rows[:, 1], rows[:, 2] = rows[:, 1].abs() + 1, 0
    return rows.to(device, dtype).unbind()


@contextmanager
def quantised_llama(name, layers):
    """Has these layers of transformers' Llama attend to what the built-in backend's cache would hold."""
    from transformers.models.llama import modeling_llama

    eager = modeling_llama.eager_attention_forward

    def attend(module, q, k, v, *arguments, **keywords):
        if module.layer_idx in layers:
            cache = BUILT_IN[name](*(rows[0].transpose(0, 1).contiguous() for rows in (k, v)))
            k, v = (rows.transpose(0, 1)[None].to(q) for rows in (cache.k, cache.v))
        return eager(module, q, k, v, *arguments, **keywords)

    with mock.patch.object(modeling_llama, "eager_attention_forward", attend):
        yield
