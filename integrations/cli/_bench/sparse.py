"""Workloads and batches of sparse attention, in which each token attends to its own list of a latent cache's rows."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import ClassVar

import torch
from torch import Tensor

from weft_attn.integrations.cli._bench.batch import Batch
from weft_attn.integrations.cli._bench.workload import Workload

_SPREAD = 0.7  # of a token's score for a key, around a standard normal one that its request's tokens share
_QUANTILES = 4096
_DS_MLA_BYTES, _DS_MLA_BLOCK = 656, 128


@dataclass(frozen=True)
class SparseWorkload(Workload):
    """All requests have the same lengths."""

    kv_heads: int = 1
    head_dim: int = 576
    value_dim: int = 512
    mla: bool = True
    top_k: int = 2048
    ds_mla: bool = False  # the cache is `fp8_ds_mla`, while q and the products stay in 16 bits

    max_layers: ClassVar[int] = 64  # 32 lists of FP8 rows would fit in L2

    @property
    def tokens(self) -> int:
        return len(self.lengths) * self.max_queries

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.top_k * self.heads * (self.head_dim + self.value_dim)

    @property
    def bytes(self) -> int:
        """Of the distinct rows that the lists are expected to hold."""
        row_bytes = _DS_MLA_BYTES if self.ds_mla else self.head_dim * self.dtype.itemsize
        return len(self.lengths) * _distinct_keys(self.max_queries, self.max_keys, self.top_k) * row_bytes


@functools.cache
def _distinct_keys(queries: int, keys: int, top_k: int) -> int:
    """In a request's lists. A token lists a key if its score is past a threshold that `top_k` of the keys pass."""
    threshold = NormalDist(0, math.hypot(1, _SPREAD)).inv_cdf(1 - top_k / keys)
    shared = (NormalDist().inv_cdf((rank + 0.5) / _QUANTILES) for rank in range(_QUANTILES))
    return round(keys * fmean(1 - NormalDist(score, _SPREAD).cdf(threshold) ** queries for score in shared))


class SparseBatch(Batch):
    """Each token is a request of its own, and its list is its row of a `table` of one-token pages.

    `stored` has each layer's cache as the kernels take it, [rows, 1, columns], and `caches` the values that it holds.
    """

    work: SparseWorkload

    def __init__(self, work: SparseWorkload, layers: int, device: str) -> None:
        super().__init__(work, layers, device)
        self.q *= 2  # so that a few keys of each list carry its weight
        positions = self._draw_positions()
        rows = self.table.gather(1, positions // work.page_size) * work.page_size + positions % work.page_size
        self.table, self.lengths = rows.int().view(work.tokens, work.top_k), [(1, work.top_k)] * work.tokens
        self.offsets = self.integers(list(range(work.tokens + 1)))
        self.key_lengths = self.integers([work.top_k] * work.tokens)

        latents = [k.flatten(0, 1) for k, _ in self.caches]
        self.stored = [_round_to_ds_mla(latent, work.value_dim) for latent in latents] if work.ds_mla else latents
        self.caches = [(latent[:, None], latent[:, None, :, : work.value_dim]) for latent in latents]

    def _draw_positions(self) -> Tensor:
        """[requests, queries * top_k]: each token's best keys, among those up to its own."""
        requests, queries, keys = len(self.work.lengths), self.work.max_queries, self.work.max_keys
        normal, position = functools.partial(torch.randn, device=self.device), torch.arange(keys, device=self.device)
        scores = normal(requests, 1, keys) + _SPREAD * normal(requests, queries, keys)
        scores.masked_fill_(position > position[-queries:, None], -math.inf)
        return scores.topk(self.work.top_k, sorted=False).indices.flatten(1)


def _round_to_ds_mla(rows: Tensor, latent_dim: int) -> Tensor:
    """Rows of `fp8_ds_mla`, with scales of 1/2 and 1. `rows` is left with the values that they stand for."""
    blocks = rows[..., :latent_dim].unflatten(-1, (-1, _DS_MLA_BLOCK))
    codes, scales = blocks.to(torch.float8_e4m3fn), torch.randint(1, 3, blocks.shape[:-1], device=rows.device) / 2
    blocks.copy_(codes.to(rows.dtype).mul_(scales[..., None]))
    fields = codes.flatten(-2), scales, rows[..., latent_dim:].bfloat16()
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)
