"""Workloads and batches over a 4-bit cache. Each implementation writes its own, from the same keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from weft_attn._host.kernels import row_bytes
from weft_attn.integrations.cli._bench.batch import Batch
from weft_attn.integrations.cli._bench.workload import Workload

INT4, TURBOQUANT, NVFP4 = "int4_per_token_head", "turboquant_4bit_nc", "nvfp4"
MULTIPLE = 16  # of the tokens in a page


@dataclass(frozen=True)
class QuantizedWorkload(Workload):
    """q, the output and the products stay in 16 bits."""

    kv_dtype: str = INT4

    @property
    def bytes_per_key(self) -> int:
        return sum(row_bytes(self.kv_dtype, self.head_dim, self.value_dim))


class QuantizedBatch(Batch):
    """`k` and `v` are what to write to `slots`, which are all the cache's. Every layer holds the same."""

    work: QuantizedWorkload

    def __init__(self, work: QuantizedWorkload, layers: int, device: str) -> None:
        super().__init__(work, 1, device)
        self.q *= 2  # with flatter scores, the output over many keys would be a mean that is lost in their rounding
        self.k, self.v = (rows.flatten(0, 1).contiguous() for rows in self.caches[0])
        self.slots = torch.arange(len(self.k), device=device)
        self.caches *= layers

    def empty(self, bytes_per_key: int) -> Tensor:
        """A peer's cache of [pages, page_size, kv_heads, bytes]."""
        return torch.zeros(*self.work.cache_shape[:3], bytes_per_key, dtype=torch.uint8, device=self.device)

    def for_each_layer(self, cache: Tensor) -> list[Tensor]:
        return [cache, *(cache.clone() for _ in self.caches[1:])]
