"""The compile-time description of an attention launch."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch


@dataclass(frozen=True)
class Tiling:
    """How attention is cut into tiles of `rows` query rows by `keys` keys.

    A tile's rows are `tokens` consecutive tokens times `heads` query heads of one KV head, so that those heads
    share each load of K and V.
    """

    kv_heads: int
    group: int  # query heads per KV head
    rows: int
    heads: int
    keys: int
    aligned: bool = False  # shift the tiles so that the causal diagonal crosses one key tile of each
    packed_heads: int = 0  # in place of `heads`, for a request whose rows then take fewer tiles
    segment: int = 0  # for batch invariance: keys are summed in segments of this many, and split only between them
    keeps_row_sums: bool = False  # under a bias: partial results hold the row max and row sum, not a log-sum-exp

    @cached_property
    def tokens(self) -> int:
        return self.rows // self.heads

    @cached_property
    def blocks_per_group(self) -> int:
        return -(-self.group // self.heads)

    @cached_property
    def head_blocks(self) -> int:
        return self.kv_heads * self.blocks_per_group

    @cached_property
    def packed(self) -> "Tiling":
        return replace(self, heads=self.packed_heads or self.heads, packed_heads=0, aligned=False)

    def max_tiles(self, requests: int, tokens: int) -> int:
        """An upper bound on the row tiles of `tokens` queries, however the requests divide them."""
        padding = (self.tokens - 1) * (2 if self.aligned else 1)
        return (tokens + min(requests, tokens) * padding) // self.tokens * self.head_blocks


@dataclass(frozen=True)
class LaunchConfig:
    """A tiling, and how the portable kernel runs it."""

    tiling: Tiling
    warps: int
    stages: int
    peels_masked_tiles: bool  # mask only the tiles that need it: saves arithmetic, but each item takes longer to start
    dependent_launch: bool  # let the launch overlap the end of the kernel before it
    partial_dtype: torch.dtype = torch.float32
    shared_rows: int = 0  # of the tiles that read a shared prefix; 0 if each request reads its own
    only_prefixes: bool = False  # the Hopper prefill takes a decode's shared prefixes, and nothing else
    uses_tma: bool = False  # in the forward pass, TMA fetches the tiles that need no mask
    merge_tokens: int = 0  # a batch of up to so many leaves the combine to a launch of its own
    product_rows: int = 0  # multiply tiles of so many rows, whatever the plan's have
    scorers: int = 1  # warpgroups of the Hopper sparse kernel, which take key tiles in turn

    @property
    def rows(self) -> int:
        return self.product_rows or self.tiling.rows

    @property
    def all_masked(self) -> "LaunchConfig":
        return replace(self, peels_masked_tiles=False)

    @property
    def shared(self) -> "LaunchConfig":
        """How the same launch runs its shared items."""
        heads = min(max(self.tiling.group, self.tiling.heads), self.shared_rows)
        tiling = replace(self.tiling, rows=self.shared_rows, heads=heads)
        return replace(self.all_masked, tiling=tiling, shared_rows=0)
