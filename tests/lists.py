"""Random sparse batches. Every row of the cache that no list names holds NaN."""

import math
from dataclasses import dataclass

import torch
from batches import DEVICE, assert_accurate, nans

import weft_attn

FP8 = torch.float8_e4m3fn


def pack_ds_mla(real, rounds_scales):
    """[rows, 1, 576] values as fp8_ds_mla, and the values that those bytes stand for."""
    blocks, rotary = real[..., :512].unflatten(-1, (4, 128)), real[..., 512:].bfloat16()
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    scales = scales.log2().ceil().exp2() if rounds_scales else scales
    codes = (blocks / scales).to(FP8)
    fields = codes.flatten(-2), scales.flatten(-2), rotary
    stored = torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)
    return stored, torch.cat([(codes.double() * scales).flatten(-2), rotary], -1)


@dataclass
class Sparse:
    """Lists of the given lengths, unsorted and with repeats. `holes` is the share of their entries that name no row."""

    lengths: list
    heads: int = 4
    kv_heads: int = 1
    dim: int = 576
    value_dim: int | None = None  # of a cache of its own
    dtype: torch.dtype = torch.float16
    cache: str = "plain"
    rows: int = 300
    holes: float = 0.0
    has_counts: bool = False
    q_split: int | None = None
    index_dtype: torch.dtype = torch.int32
    size: float = 1.0  # of the cache's values
    rounds_scales: bool = True  # of fp8_ds_mla, up to powers of two
    seed: int = 0

    def __post_init__(self):
        torch.manual_seed(self.seed)
        tokens, width = len(self.lengths), max(self.lengths, default=0) + 3
        self.q = (torch.randn(self.heads, tokens, self.dim, device=DEVICE) / self.size).to(self.dtype).transpose(0, 1)
        self.counts = torch.tensor(self.lengths, dtype=self.index_dtype, device=DEVICE)
        entries = torch.randint(1, self.rows, (tokens, width), device=DEVICE)
        strays = torch.tensor([-1, -2, self.rows, 2**31 - 1, -(2**31)], device=DEVICE)[entries % 5]
        entries = entries.where(torch.rand(tokens, width, device=DEVICE) >= self.holes, strays)
        counted = torch.arange(width, device=DEVICE) < self.counts[:, None]
        self.indices = entries.where(counted, 0 if self.has_counts else -1).to(self.index_dtype)  # row 0 stays NaN
        self.listed = counted & (entries >= 0) & (entries < self.rows)

        columns = 576 if self.cache == "ds_mla" else self.dim + (self.value_dim or 0)
        real = self.size * torch.randn(self.rows, self.kv_heads, columns, device=DEVICE)
        real *= (
            torch.randint(-2, 2, (self.rows, 1, math.ceil(columns / 128)), device=DEVICE)
            .exp2()
            .repeat_interleave(128, -1)[..., :columns]
        )
        self.scales = {}
        if self.cache == "ds_mla":
            stored, self.real = pack_ds_mla(real, self.rounds_scales)
        elif self.cache == "fp8":
            self.scales = {"k_scale": torch.tensor(0.03 * self.size, device=DEVICE)}
            self.scales |= {"v_scale": self.scales["k_scale"]} if self.value_dim else {}
            stored = (real / self.scales["k_scale"]).clamp(-448, 448).to(FP8)
            self.real = stored.double() * self.scales["k_scale"]
        else:
            self.real = (stored := real.to(self.dtype)).double()
        unlisted = torch.ones(self.rows, dtype=torch.bool, device=DEVICE).index_fill(0, entries[self.listed], False)
        stored.view(torch.uint8)[unlisted] = 0xFF  # NaN in every format
        self.k, self.v = stored.split([self.dim, self.value_dim], -1) if self.value_dim else (stored, None)

    @property
    def arguments(self):
        q = self.q if self.q_split is None else (self.q[..., : self.q_split], self.q[..., self.q_split :].contiguous())
        return q, self.k, self.v, self.indices, self.counts if self.has_counts else None

    def run(self, **options):
        out = nans(*self.q.shape[:2], self.value_dim or min(self.dim, 512), dtype=self.dtype)
        return weft_attn.sparse_attention(*self.arguments, return_lse=True, out=out, **self.scales, **options)

    def reference(self, dtype, scale=None, sinks=None, num_splits=None):
        """Token by token, from the real values."""
        outs, lses, real = [], [], self.real.to(dtype).repeat_interleave(self.heads // self.kv_heads, 1)
        sink = torch.full((self.heads, 1), -math.inf, device=DEVICE) if sinks is None else sinks[:, None]
        for q, entries, listed in zip(self.q.to(dtype), self.indices, self.listed, strict=True):
            rows = real[entries[listed]]
            k, v = rows[..., : self.dim], rows[..., self.dim :] if self.value_dim else rows[..., : min(self.dim, 512)]
            scores = torch.einsum("hd,khd->hk", q, k) * (self.dim**-0.5 if scale is None else scale)
            scores = scores.to(torch.promote_types(dtype, torch.float32))
            lses.append(torch.cat([scores, sink], 1).logsumexp(1))
            outs.append(torch.einsum("hk,khd->hd", (scores - lses[-1][:, None]).exp().to(dtype), v))
        return torch.stack(outs), torch.stack(lses)

    def check(self, result=None, **options):
        result = result or self.run(**options)
        assert_accurate(result, self.reference(torch.float64, **options), self.reference(self.dtype, **options))
        return result
