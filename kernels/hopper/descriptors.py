"""Tensors as TMA sees them, and the coordinates of a run: the keys of one copy, which never crosses a page."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from weft_attn.kernels.hopper.gluon import TensorDescriptor, gl, jit, swizzle
from weft_attn.kernels.steps.keys import request_pages
from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.items import Item

_layout = functools.cache(swizzle)
_FAR = gl.constexpr(2**30)
_ENDLESS = 2**31 - 2**16


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """The tier's choice has checked alignment and strides, and checking again costs a launch's time."""


Describer = Callable[[torch.Tensor], Descriptor]  # of tensors with the strides of the one that it was made for


def as_base(buffer: torch.Tensor | int) -> Any:
    """For a describer. After a first launch a plan's buffers come as addresses, which is all that Triton then asks."""
    return SimpleNamespace(data_ptr=buffer.__int__) if isinstance(buffer, int) else buffer


class Runs(NamedTuple):
    """How to find runs of keys in a descriptor from `describe_keys`."""

    per_tile: int  # not a constant, so that the loop of copies stays rolled, which is faster
    outer_step: int
    token_step: int


def describe_rows(tensor: torch.Tensor, width: int, tiling: Tiling) -> Describer:
    """A warpgroup's rows of q or out. Columns past the head size load as zeros, and are not stored."""
    batch, strides = [1] * (4 - tensor.ndim), [tensor.stride(0), *tensor.stride()][-4:]
    box, layout = [1, 64 // tiling.heads, tiling.heads, width], _layout(width, 8 * tensor.itemsize, 4)
    return lambda tensor: Descriptor(tensor, [*batch, *tensor.shape], strides, box, layout)


def describe_keys(
    cache: torch.Tensor, page_size: int | None, keys: int, columns: int = 64, ctas: int = 1
) -> tuple[Describer, Runs]:
    """Describe K or V so that each copy says how many of its rows exist, and the rest arrive as zeros.

    Rows past a request's end may hold NaN, which a weight of 0 does not cancel. TMA fills in zeros only
    past the end of an axis, so a copy of n rows starts n before the end of an axis of `_FAR` tokens. That overshoots
    by `_FAR - n` tokens. The position axis, which steps through pages and tokens alike, adds n, and one more axis
    takes `_FAR` back by wrapping around 2**64. Moving the base address back instead faults, once it is unmapped.
    """
    outer_stride, token_stride, head_stride, _ = (0, *cache.stride())[-4:]
    unit, run = math.gcd(outer_stride, token_stride), math.gcd(page_size or 0, keys)
    shape = [_ENDLESS, cache.shape[-2], _ENDLESS, _FAR.value, cache.shape[-1]]
    strides = [2**64 // _FAR.value - token_stride, head_stride, unit, token_stride, 1]
    box, layout = [1, 1, 1, run, columns], _layout(columns, 8 * cache.itemsize, 5, ctas)
    runs = Runs(keys // run, outer_stride // unit, token_stride // unit)
    return lambda cache: Descriptor(cache, shape, strides, box, layout), runs


@jit
def token_coords(runs: Runs, outer: gl.tensor, token: gl.tensor, count: gl.tensor, head: gl.tensor) -> gl.tuple:
    """All coordinates but the column of a run that holds `count` tokens from `token` on, and then zeros."""
    return _FAR, head, outer * runs.outer_step + (token + count) * runs.token_step, _FAR - count


@jit
def look_up(
    page_table: gl.tensor | None, table_stride: gl.tensor, item: Item, first: gl.tensor, PAGE_SIZE: gl.constexpr
) -> gl.tensor:
    """The pages of the runs that begin at `first`, one a lane. Contiguous keys lie at their request."""
    if page_table is None:
        return first * 0 + item.request
    else:
        entries = request_pages(page_table, table_stride, item.request) + first // PAGE_SIZE
        return gl.load(entries, (first >= 0) & (first < item.end), 0).to(gl.int32)


@jit
def locate_runs(
    runs: Runs, item: Item, pages: gl.tensor, first: gl.tensor, RUN: gl.constexpr, PAGE_SIZE: gl.constexpr,
    STARTS_LATE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each lane's position and token coordinates, which copy its run's keys up to the item's end, and then zeros.

    A run may instead start with zeros, from before the token axis's start.
    """
    token = item.first_key + first if PAGE_SIZE is None else first % PAGE_SIZE
    cut = gl.minimum(gl.maximum(item.end - first, 0), RUN)
    far = _FAR - cut
    if STARTS_LATE:
        skipped = gl.minimum(item.begin - first, RUN)
        cut, far = gl.where(skipped > 0, skipped, cut), gl.where(skipped > 0, -skipped, far)
    return pages * runs.outer_step + (token + cut) * runs.token_step, far


@jit
def run_coords(located: gl.tuple, is_its_lane: gl.tensor, head: gl.tensor, STARTS_LATE: gl.constexpr) -> gl.tuple:
    """All coordinates of a run but the column."""
    position, token = [gl.sum(gl.where(is_its_lane, each, 0), 0) for each in located]
    return gl.where(token < 0, 0, _FAR) if STARTS_LATE else _FAR, head, position, token
