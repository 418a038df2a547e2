"""Whole tiles of K and V, loaded by TMA, which saves the threads all work on addresses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from weft_attn.kernels.steps.keys import Place
from weft_attn.kernels.tiles.views import View


class Descriptors(NamedTuple):
    """Triton 3.6 takes no descriptor in a tuple, so a kernel gets these one by one."""

    k: tl.tensor_descriptor
    v: tl.tensor_descriptor


class TileDescriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`suits_tma` has checked alignment and strides, and checking again costs a launch's time."""


def suits_tma(tensor: torch.Tensor) -> bool:
    *strides, last = tensor.stride()
    aligned = math.gcd(*strides) * tensor.itemsize % 16 == 0 and tensor.data_ptr() % 16 == 0
    return last == 1 and aligned and 0 not in tensor.shape and 0 not in strides


def describe_tiles(view: View, keys: int) -> Callable[[torch.Tensor], TileDescriptor]:
    """Heads come before tokens, so that a tile is the last two axes. Columns past the width arrive as zeros."""
    box, order = [1] * (view.base.ndim - 2) + [keys, view.padded.value], [0, -2, -3, -1][-view.base.ndim :]
    return lambda x: TileDescriptor(x, [x.shape[axis] for axis in order], [x.stride(axis) for axis in order], box)


@triton.jit
def tma_load_tile(descriptor: tl.tensor_descriptor, place: Place) -> tl.tuple:
    """The keys at a place that lies within one page, as one column tile."""
    if len(descriptor.block_shape) == 4:
        tile = descriptor.load([place.outer.to(tl.int32), place.head, place.token, 0])
    else:
        tile = descriptor.load([place.head, place.token, 0])
    return (tile.reshape(tile.shape[-2], tile.shape[-1]),)
