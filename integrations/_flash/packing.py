"""Which request each packed token belongs to, found without waiting for the GPU."""

import torch
from torch import Tensor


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
