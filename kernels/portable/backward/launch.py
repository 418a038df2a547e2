"""Launches the backward kernels."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from weft_attn.kernels.portable.backward.batch import Layout
from weft_attn.kernels.portable.backward.bias import _backward_bias
from weft_attn.kernels.portable.backward.keys import _backward_keys
from weft_attn.kernels.portable.backward.queries import _backward_queries
from weft_attn.kernels.portable.backward.steps import Upstream
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.timer import Timer
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.views import Table, View


@dataclass(frozen=True)
class _Broadcast:
    requests: bool
    heads: bool
    queries: bool
    keys: bool


class Backward(NamedTuple):
    """The backward pass of one call. `queries` has to run first."""

    problem: Problem
    upstream: Upstream
    layout: Layout
    requests: int
    timer: Timer | None

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self.requests, self.problem.q.base.shape[-3], self.problem.cache.k.base.shape[-3]

    def _tiles(self, tensor: View, size: int) -> int:
        """How many tiles `find_tile` numbers."""
        length, packed = tensor.base.shape[-3], self.layout.row_offsets is not None
        return length // size + self.requests if packed else -(-length // size) * self.requests

    def queries(self, d_q: View, config: LaunchConfig) -> None:
        _backward_queries(
            self._tiles(d_q, config.tiling.tokens) * config.tiling.head_blocks,
            self.problem, self.upstream, d_q, self.layout, self.timer, *self._sizes, config,
            num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip

    def keys(self, d_k: View, d_v: View, config: LaunchConfig) -> None:
        _backward_keys(
            self._tiles(d_k, config.tiling.keys) * config.tiling.kv_heads,
            self.problem, self.upstream, d_k, d_v, self.layout, self.timer, *self._sizes, config,
            num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip

    def bias(self, bias: torch.Tensor, config: LaunchConfig) -> torch.Tensor:
        shape, tiling = (1, 1, 1, 1, *bias.shape)[-4:], replace(config.tiling, heads=1)
        row_tiles, key_tiles = -(-shape[2] // tiling.rows), -(-shape[3] // tiling.keys)
        tiles = bias.new_empty((*shape[:2], row_tiles * tiling.rows, key_tiles * tiling.keys), dtype=torch.float32)
        _backward_bias(
            shape[0] * shape[1] * row_tiles * key_tiles,
            self.problem, self.upstream, Table(tiles, tiles.stride()), self.layout, self.timer, *self._sizes,
            row_tiles, key_tiles, _Broadcast(*(size == 1 for size in shape)), replace(config, tiling=tiling),
            num_warps=config.warps, num_stages=1,
        )  # fmt: skip
        queries, keys = (None if size == 1 else size for size in shape[2:])
        return tiles[..., :queries, :keys].sum_to_size(shape).reshape(bias.shape)
