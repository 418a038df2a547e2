"""Which request each packed token belongs to, found without waiting for the GPU."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_compiling


def even_offsets(requests: int, each: int, like: Tensor) -> Tensor:
    """Of requests that all have so many tokens. They are kept, to save each call a launch, so nothing may write them.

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


class Packing:
    """So many tokens, divided by `offsets`. Unless all requests have `each`, some tokens may belong to none."""

    def __init__(self, offsets: Tensor, tokens: int, each: int | None = None) -> None:
        self.offsets, self.tokens, self.each = offsets, tokens, each
        self._requests: Tensor | None = None

    def lengths(self) -> Tensor | int:
        return self.offsets.diff() if self.each is None else self.each

    def requests(self) -> Tensor:
        """Of each token, or the nearest if it has none."""
        if self._requests is None:
            self._requests = self.offsets[:-1] if self.each == 1 else self._search()
        return self._requests

    def spread(self, values: Tensor) -> Tensor:
        """Each token gets its request's value."""
        return values if self.each == 1 else values[self.requests()]

    def count_from(self, starts: Tensor) -> Tensor:
        """Number each request's tokens from its start. Those of no request get 0."""
        if self.each == 1:
            return starts
        return self.fill_unowned(self._rows() + self.spread(starts - self.offsets[:-1]), 0)

    def fill_unowned(self, values: Tensor, filler: int) -> Tensor:
        if self.each is not None:
            return values
        rows = self._rows()
        return values.masked_fill((rows < self.offsets[0]) | (rows >= self.offsets[-1]), filler)

    def _rows(self) -> Tensor:
        return torch.arange(self.tokens, dtype=self.offsets.dtype, device=self.offsets.device)

    def _search(self) -> Tensor:
        return torch.searchsorted(self.offsets[1:-1].contiguous(), self._rows(), right=True)
