"""Under `torch.autocast`, operands are cast as those of `scaled_dot_product_attention` are."""

from typing import Any

import torch
from torch import Tensor

from weft_attn._base.shape import FLOATS


def autocast(*operands: Any, cache: object = None) -> tuple[Any, ...]:
    """A cache is too large to cast, so the operands take its dtype, unless that has 8 bits."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(operands[0], Tensor):
        return operands
    device = "cuda" if operands[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return operands
    dtype = cache.dtype if isinstance(cache, Tensor) and cache.dtype in FLOATS else torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS and x.dtype != dtype else x for x in operands
    )
