"""A workload's tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from weft_attn._host.verify import Keywords
from weft_attn.integrations.cli._bench.workload import Workload

Call = Callable[[int], Tensor]  # attends in one layer, and returns [tokens, heads, value_dim]
Variants = Iterator[Call]  # an implementation's settings that are worth trying, each already planned


@dataclass(frozen=True)
class OverOwnCache:
    """A call over a cache that its implementation quantised, so it is checked against the values which that holds."""

    call: Call
    held: tuple[Tensor, Tensor]  # K and V of the first layer
    tolerance: float | None = None  # if not the usual one

    def __call__(self, layer: int) -> Tensor:
        return self.call(layer)


class Unsupported(Exception):
    """The implementation is not run on this workload."""


class Batch:
    """Seeded normal values, in shuffled pages. `caches` holds each layer's K and V as [pages, page_size, heads, dim].

    The caches are cut from `pool` if there is one: a flat tensor of such values.
    """

    def __init__(self, work: Workload, layers: int, device: str, pool: Tensor | None = None) -> None:
        torch.manual_seed(0)
        self.work, self.lengths, self.device, self.scale = work, work.lengths, device, work.head_dim**-0.5
        queries, keys = zip(*work.lengths, strict=True)
        self.offsets, self.key_lengths = self.integers([0, *accumulate(queries)]), self.integers(list(keys))

        shape = work.cache_shape
        counts = [work.shared_pages, *work.own_pages, *work.branch_pages]
        shared, *rest = torch.randperm(shape[0], dtype=torch.int32).split(counts)
        own, branches = rest[: len(keys)], rest[len(keys) :]
        self.pages = [
            torch.cat([shared, branches[request // work.branches.requests], pages]) for request, pages in enumerate(own)
        ]
        self.table = pad_sequence(self.pages, batch_first=True).to(device)

        self.q = self._draw(sum(queries), work.heads, work.head_dim)
        self.out = torch.empty(sum(queries), work.heads, work.value_dim, dtype=work.dtype, device=device)
        self.sinks = self._draw(work.heads, dtype=work.dtype) if work.sinks else None
        if pool is None:
            caches = [self._draw(*shape) for _ in range(layers)]
        else:
            caches = list(pool[: layers * math.prod(shape)].view(layers, *shape))
        values = slice(work.value_dim) if work.mla else slice(work.head_dim, None)
        self.caches = [(cache[..., : work.head_dim], cache[..., values]) for cache in caches]

    @property
    def options(self) -> Keywords:
        """What defines the result, in Weft's terms."""
        window = (self.work.window - 1, 0) if self.work.window else None
        return Keywords(causal=self.work.causal, window=window, softcap=self.work.softcap, sinks=self.sinks)

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _draw(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=self.work.dtype, device=self.device).to(dtype or self.work.input_dtype)
