"""What the two kernels of sparse attention share: their arguments, and the launch that merges split lists."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.merge import merge_blocks, merge_splits, spread
from weft_attn.kernels.problem import Launch, Operands, Problem
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, stop_timer
from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.lists import Lists, Shares, list_item

# Integers and addresses that change with the batch. Each is an argument of its own, or Triton would specialise on it.
VARYING = Lists._fields + Shares._fields


class ListWork(NamedTuple):
    lists: tuple[Any, ...]  # the fields of `Lists`
    shares: Shares
    partials: Partials | tuple[Any, ...]  # with two slots for each program, if any list is split


@Launcher
@triton.jit(do_not_specialize=(*Shares._fields, "blocks"))
def _merge_lists(
    result: Result, partials: Partials, timer: Timer | None, tokens: tl.tensor, workers: tl.tensor, rounds: tl.tensor,
    parts: tl.tensor, share: tl.tensor, blocks: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile of heads of a token that is left over from the rounds has `blocks` programs."""
    TILING: tl.constexpr = CONFIG.tiling
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    ordinal, head_block = tile // TILING.head_blocks, tile % TILING.head_blocks
    worker = ordinal * parts // share  # who took the list's first part
    program, index = worker * TILING.head_blocks + head_block, rounds + ordinal - worker * share // parts
    item = list_item(None, Shares(tokens, workers, rounds, parts, share), program, index, TILING)
    begin_launch(CONFIG.dependent_launch)
    if item.splits > 1:
        merge_splits(result, partials, item, block, TILING)
        stop_timer(timer)


def with_merge(attend: Callable[..., None], problem: Problem, config: LaunchConfig, timer: Timer | None) -> Launch:
    """`attend` launches a kernel of (problem, partials, timer, *VARYING, CONFIG)."""
    merge = _merge_lists.prepare(num_warps=4, dependent=config.dependent_launch)
    fewest, head_blocks = merge_blocks(problem, config.tiling), config.tiling.head_blocks

    def launch(problem: tuple[Any, ...], operands: Operands, work: ListWork) -> None:
        lists, shares, partials = work
        tokens, workers, rounds, parts, share = shares
        attend(workers * head_blocks, problem, partials, timer, *lists, *shares, config)
        if parts > 1:
            blocks = fewest * spread(parts if share == 1 else -(-parts // share) + 1)
            tiles = (tokens - rounds * workers) * head_blocks
            merge(tiles * blocks, problem[2], partials, timer, *shares, blocks, config)

    return launch
