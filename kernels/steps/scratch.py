"""Scratch for a prefill over a 4-bit cache: its requests' keys in float16, packed end to end.

Dequantising in the kernel costs every row tile a third more. So where many read each key, and all keys fit, a launch
dequantises them once. Only the planner knows that, so a call launches both kinds of prefill, and one of them is empty.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl


class Scratch(NamedTuple):
    k: Any  # [tiles * SCRATCH_KEYS, kv_heads, dim]. An item's `first_key` finds its request
    v: Any
    tiles: Any  # a KeyTile for each SCRATCH_KEYS rows
    count: Any  # int32 [1]: the tiles in use, or 0
    header: Any  # of the prefill over them, whose items are its queue's
    direct_header: Any  # of the prefill over the cache


class KeyTile(NamedTuple):
    request: tl.tensor
    start: tl.tensor  # a multiple of SCRATCH_KEYS
    begin: tl.tensor  # the request's keys, from the first that it sees
    end: tl.tensor


SCRATCH_KEYS, KEY_TILE_SIZE = tl.constexpr(64), tl.constexpr(len(KeyTile._fields))
SCRATCH_DTYPE = torch.float16  # whatever q has. Rounding the keys to bfloat16 would double the error
