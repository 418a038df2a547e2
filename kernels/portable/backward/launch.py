"""Launches the portable backward kernels. The one for q has to run first."""

from dataclasses import dataclass, replace

import torch

from weft_attn.kernels.backward import Backward
from weft_attn.kernels.portable.backward.bias import _backward_bias
from weft_attn.kernels.portable.backward.keys import _backward_keys
from weft_attn.kernels.portable.backward.queries import _backward_queries
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.views import Table


@dataclass(frozen=True)
class _Broadcast:
    requests: bool
    heads: bool
    queries: bool
    keys: bool


def queries(call: Backward, config: LaunchConfig) -> None:
    _backward_queries(
        call.tiles(call.d_q, config.tiling.tokens) * config.tiling.head_blocks,
        call.problem, call.upstream, call.d_q, call.layout, call.timer, *call.sizes, config,
        num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip


def keys(call: Backward, config: LaunchConfig) -> None:
    _backward_keys(
        call.tiles(call.d_k, config.tiling.keys) * config.tiling.kv_heads,
        call.problem, call.upstream, call.d_k, call.d_v, call.layout, call.timer, *call.sizes, config,
        num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip


def bias(call: Backward, bias: torch.Tensor, config: LaunchConfig) -> torch.Tensor:
    shape, tiling = (1, 1, 1, 1, *bias.shape)[-4:], replace(config.tiling, heads=1)
    row_tiles, key_tiles = -(-shape[2] // tiling.rows), -(-shape[3] // tiling.keys)
    tiles = bias.new_empty((*shape[:2], row_tiles * tiling.rows, key_tiles * tiling.keys), dtype=torch.float32)
    _backward_bias(
        shape[0] * shape[1] * row_tiles * key_tiles,
        call.problem, call.upstream, Table(tiles, tiles.stride()), call.layout, call.timer, *call.sizes,
        row_tiles, key_tiles, _Broadcast(*(size == 1 for size in shape)), replace(config, tiling=tiling),
        num_warps=config.warps, num_stages=1,
    )  # fmt: skip
    queries, keys = (None if size == 1 else size for size in shape[2:])
    return tiles[..., :queries, :keys].sum_to_size(shape).reshape(bias.shape)
