"""Reads the latent of a step's prefills back from the cache, each request's context and new tokens end to end."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

_WORDS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64, torch.complex128)}


class PrefillKeys(NamedTuple):
    offsets: Tensor  # where each request's keys begin
    pages: Tensor  # of each key
    page_offsets: Tensor

    def gather(self, cache: Tensor) -> Tensor:
        """From `[pages, page_size, width]` to `[keys, width]`."""
        return cache.view(widest_word(cache))[self.pages, self.page_offsets].view(cache.dtype)


def locate_keys(lengths: list[int], page_table: Tensor, page_size: int) -> PrefillKeys:
    """Once a step, for all layers. It does not wait for the GPU."""
    offsets = async_tensor_h2d([0, *accumulate(lengths)], page_table.device, torch.int32)
    row = torch.arange(sum(lengths), device=page_table.device)
    request = torch.searchsorted(offsets[1:], row, right=True)
    position = row - offsets[request]
    return PrefillKeys(offsets, page_table[request, position // page_size].long(), position % page_size)


def widest_word(*tensors: Tensor) -> torch.dtype:
    """The largest type as which all their rows can be viewed. A strided copy moves one element at a time."""
    spans = (math.gcd(x.shape[-1], x.storage_offset(), *x.stride()[:-1]) * x.itemsize for x in tensors)
    return _WORDS[math.gcd(max(_WORDS), *spans)]
