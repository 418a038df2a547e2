"""What the two kernels of sparse attention share: their arguments, and the launch that merges split lists."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.merge import merge_blocks, merge_splits
from weft_attn.kernels.problem import Launch, Operands, Problem
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, stop_timer
from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.lists import Lists, Shares, item_count, list_item

# Integers and addresses that change with the batch. Each is an argument of its own, or Triton would specialise on it.
VARYING = Lists._fields + Shares._fields


class ListWork(NamedTuple):
    lists: tuple[Any, ...]  # the fields of `Lists`
    shares: Shares
    partials: Partials | tuple[Any, ...]  # with two slots for each program, if any list is split


@Launcher
@triton.jit(do_not_specialize=Shares._fields)
def _merge_lists(
    result: Result, partials: Partials, timer: Timer | None, tokens: tl.tensor, workers: tl.tensor, rounds: tl.tensor,
    parts: tl.tensor, share: tl.tensor, BLOCKS: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Each split of a list but the first begins a share, and has BLOCKS programs here."""
    TILING: tl.constexpr = CONFIG.tiling
    shares = Shares(tokens, workers, rounds, parts, share)
    program, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    item = list_item(None, shares, program, rounds, TILING)
    begin_launch(CONFIG.dependent_launch)
    if item.slot > item.first_slot and item_count(shares, program, TILING) > rounds:
        merge_splits(result, partials, item, (item.slot - item.first_slot - 1) * BLOCKS + block, TILING)
        stop_timer(timer)


def with_merge(attend: Callable[..., None], problem: Problem, config: LaunchConfig, timer: Timer | None) -> Launch:
    """`attend` launches a kernel of (problem, partials, timer, *VARYING, CONFIG)."""
    merge = _merge_lists.prepare(num_warps=4, dependent=config.dependent_launch)
    blocks, head_blocks = merge_blocks(problem, config.tiling), config.tiling.head_blocks

    def launch(problem: tuple[Any, ...], operands: Operands, work: ListWork) -> None:
        lists, shares, partials = work
        attend(shares.workers * head_blocks, problem, partials, timer, *lists, *shares, config)
        if shares.parts > 1:
            merge(shares.workers * head_blocks * blocks, problem[2], partials, timer, *shares, blocks, config)

    return launch
