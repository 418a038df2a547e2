"""Decode context parallelism: the ranks of a group take turns to keep a request's keys."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import ParallelConfig
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce


class Shard(NamedTuple):
    """This rank's share of the keys."""

    rank: int = 0
    ranks: int = 1
    interleave: int = 1  # so many keys in a row go to one rank

    def keys_before(self, positions: Tensor) -> Tensor:
        """How many of the keys before each position this rank holds."""
        if self.ranks == 1:
            return positions
        cycle = self.interleave * self.ranks
        in_last_cycle = (positions % cycle - self.rank * self.interleave).clamp(0, self.interleave)
        return positions // cycle * self.interleave + in_last_cycle

    def positions_of(self, keys: Tensor) -> Tensor:
        """Where in their request these of this rank's keys lie."""
        return (keys // self.interleave * self.ranks + self.rank) * self.interleave + keys % self.interleave


def gather_heads(query: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Every rank's query heads, and their sinks."""
    return get_dcp_group().all_gather(query.contiguous(), dim=1), None if sinks is None else pad_sinks(sinks)


def pad_sinks(sinks: Tensor) -> Tensor:
    """For every rank's heads. A head's sink stays with the rank that owns the head, and so is counted once."""
    group, heads = get_dcp_group(), len(sinks)
    before, after = group.rank_in_group, group.world_size - 1 - group.rank_in_group
    return torch.nn.functional.pad(sinks, (before * heads, after * heads), value=-math.inf)


def merge_heads(partial: Tensor, lse: Tensor, config: ParallelConfig) -> Tensor:
    """This rank's heads, merged from every rank's results by the collective that the user chose."""
    merge = dcp_a2a_lse_reduce if config.dcp_comm_backend == "a2a" else cp_lse_ag_out_rs
    return merge(partial, lse, get_dcp_group())
