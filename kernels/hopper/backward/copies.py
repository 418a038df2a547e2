"""Copies of one head's tokens to shared memory, in which no NaN from unused memory may stay."""

from typing import NamedTuple

from weft_attn.kernels.hopper.backward.plan import Plan
from weft_attn.kernels.hopper.descriptors import Runs, token_coords
from weft_attn.kernels.hopper.gluon import (
    ONE_WARP,
    Shared,
    as_boxes,
    fence_async_shared,
    gl,
    jit,
    reinterpret,
    tma,
    tma_load,
)
from weft_attn.kernels.hopper.rings import stage_of


class Source(NamedTuple):
    """A tensor as `describe_keys` gives it."""

    descriptor: tma.tensor_descriptor
    runs: Runs


class Sources(NamedTuple):
    q: Source
    k: Source
    v: Source
    d_out: Source


@jit
def copy(
    source: Source, tiles: gl.tuple, n: gl.tensor, barrier: Shared, request: gl.tensor, token: gl.tensor,
    count: gl.tensor, head: gl.tensor,
) -> None:  # fmt: skip
    """`count` tokens from `token` on, and then zeros, into the stage of use n."""
    coords = token_coords(source.runs, request, token, count, head)
    for i in gl.static_range(len(tiles)):
        boxes = as_boxes(stage_of(tiles[i], n), tiles[i].shape[2] // 64, source.descriptor)
        for box in gl.static_range(gl.constexpr(boxes.shape[0])):
            tma_load(source.descriptor, coords + (i * tiles[0].shape[2] + box * 64,), barrier, boxes.index(box))


@jit
def clear(tiles: gl.tuple, n: gl.tensor, unused: gl.tensor) -> None:
    """Zero the unused rows, whose NaN a weight of 0 would not cancel. A swizzle keeps a row's 128 bytes together."""
    ROWS: gl.constexpr = unused.shape[0]
    rows = gl.where(unused, gl.arange(0, ROWS, ONE_WARP), ROWS)
    row = gl.min(rows, 0)
    while row < ROWS:
        for i in gl.static_range(len(tiles)):
            lines = reinterpret(
                stage_of(tiles[i], n), gl.int32, [tiles[i].shape[2] // 64 * ROWS, 32],
                gl.SwizzledSharedLayout(1, 1, 1, [0]),
            )  # fmt: skip
            for box in gl.static_range(gl.constexpr(tiles[i].shape[2]) // 64):
                lines.index(box * ROWS + row).store(gl.zeros([32], gl.int32, ONE_WARP))
        row = gl.min(gl.where(rows > row, rows, ROWS), 0)
    fence_async_shared()


@jit
def clear_hidden_keys(tiles: gl.tuple, n: gl.tensor, plan: Plan, index: gl.tensor) -> None:
    KEYS: gl.constexpr = tiles[0].shape[1]
    clear(tiles, n, gl.load(plan.seen + index.to(gl.int64) * KEYS + gl.arange(0, KEYS, ONE_WARP)) == 0)
