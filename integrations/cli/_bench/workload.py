"""A batch's lengths and shape, and the least work that they imply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

Lengths = Sequence[tuple[int, int]]  # the queries and the keys of each request


@dataclass(frozen=True)
class Branches:
    """After the prefix that all share, each group of so many `requests` shares so many more `keys`."""

    requests: int = 1
    keys: int = 0


@dataclass(frozen=True)
class Workload:
    """Attention over a paged cache."""

    lengths: Lengths = ()
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int = 128
    mla: bool = False  # V is the first columns of K
    causal: bool = True
    window: int | None = None  # the keys that a causal query sees, its own included
    sinks: bool = False
    softcap: float | None = None
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False  # q, k and v are FP8, and only the output has `dtype`
    shared_prefix: int = 0
    branches: Branches = Branches()
    invariant: bool = False  # a request's result may not depend on its batch
    page_size: int = 64

    max_layers: ClassVar[int] = 32  # that are timed, each over a cache of its own

    @property
    def input_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else self.dtype

    @property
    def max_queries(self) -> int:
        return max(queries for queries, _ in self.lengths)

    @property
    def max_keys(self) -> int:
        return max(keys for _, keys in self.lengths)

    @property
    def shared_pages(self) -> int:
        return self.shared_prefix // self.page_size

    @property
    def branch_pages(self) -> list[int]:
        pages = (self.shared_prefix + self.branches.keys) // self.page_size - self.shared_pages
        return [pages] * math.ceil(len(self.lengths) / self.branches.requests)

    @property
    def own_pages(self) -> list[int]:
        shared = self.shared_pages + self.branch_pages[0]
        return [math.ceil(keys / self.page_size) - shared for _, keys in self.lengths]

    @property
    def cache_shape(self) -> tuple[int, int, int, int]:
        """Of one layer, with K and V side by side as in vLLM."""
        pages = self.shared_pages + sum(self.branch_pages) + sum(self.own_pages)
        return pages, self.page_size, self.kv_heads, self._cache_width

    @property
    def flops(self) -> int:
        pairs = sum(
            min(keys - row, self.window or keys) if self.causal else keys
            for queries, keys in self.lengths
            for row in range(queries)
        )
        return 2 * pairs * self.heads * (self.head_dim + self.value_dim)

    @property
    def bytes(self) -> int:
        """Of the distinct keys and values that any kernel has to read."""
        seen = sum(min(keys, (self.window or keys) + queries - 1) for queries, keys in self.lengths)
        distinct = seen - self.shared_prefix * (len(self.lengths) - 1)
        distinct -= self.branches.keys * (len(self.lengths) - len(self.branch_pages))
        return distinct * self.kv_heads * self.bytes_per_key

    @property
    def bytes_per_key(self) -> int:
        """Of one head's key and value."""
        return self._cache_width * self.input_dtype.itemsize

    @property
    def _cache_width(self) -> int:
        return self.head_dim if self.mla else self.head_dim + self.value_dim
