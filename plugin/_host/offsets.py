"""The row offsets of a batch whose requests are all equally long."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_compiling


def even_offsets(requests: int, each: int, like: Tensor) -> Tensor:
    """They are kept, to save each call a launch, so nothing may write them.

    A stream has its own, which are thus ready before it reads them. A CUDA graph makes its own, which cannot be freed.
    """
    if is_compiling() or not like.is_cuda or torch.cuda.is_current_stream_capturing():
        return _make_offsets(requests, each, like.device)
    return _kept_offsets(requests, each, index := like.get_device(), torch._C._cuda_getCurrentRawStream(index))


def _make_offsets(requests: int, each: int, device: torch.device | int) -> Tensor:
    if not each:
        return torch.zeros(requests + 1, dtype=torch.int32, device=device)
    return torch.arange(0, (requests + 1) * each, each, dtype=torch.int32, device=device)


@functools.lru_cache(maxsize=1024)
def _kept_offsets(requests: int, each: int, device: int, stream: int) -> Tensor:
    with torch.inference_mode(False):  # a later call may save them for its backward pass
        return _make_offsets(requests, each, device)
