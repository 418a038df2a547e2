"""Finds the shape of a mask by calling its function on symbols for the query's and the key's position.

Reading the closures that transformers composes would do too, but torch 2.11 cannot compile that. An operation that the
symbols lack makes the mask unknown, which costs speed and never correctness.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Chunks(NamedTuple):
    """Equal runs of tokens, which see no other run."""

    size: int
    origins: Tensor  # [batch], where the first one starts
    positions: Tensor | None  # [batch, tokens], if they restart with each document


class Pattern:
    """Limits on the keys that a query sees, padding aside. All of them hold at once."""

    device = None  # this and `to` let a pattern pass for a boolean tensor in `and_masks`

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        chunks: tuple[Chunks, ...] = (),
        documents: tuple[Tensor, ...] = (),
    ) -> None:
        self.left = left  # keys before the query's own position; None is unbounded
        self.right = right  # keys after it, so 0 is causal
        self.chunks = chunks
        self.documents = documents  # each token's document, in rising order: [batch, tokens]

    def __and__(self, other: "Pattern") -> "Pattern":
        left, right = _tighter(self.left, other.left), _tighter(self.right, other.right)
        return Pattern(left, right, self.chunks + other.chunks, self.documents + other.documents)

    def in_each(self, documents: Tensor) -> "Pattern":
        """The pattern that each document would have alone: its chunks count from its own first token."""
        chunks = []
        for size, origins, _ in self.chunks:
            shift = (torch.searchsorted(documents, documents) - origins[:, None]).clamp(min=0)
            chunks.append(Chunks(size, origins, torch.arange(documents.shape[1], device=documents.device) - shift))
        return Pattern(self.left, self.right, tuple(chunks), (*self.documents, documents))

    def __bool__(self) -> NoReturn:
        raise TypeError("a pattern holds for some keys and not for others")

    def to(self, device: None) -> "Pattern":
        return self


def recognise(function: MaskFunction, foreign: bool) -> Pattern | None:
    """The pattern of a mask function, or None if any part of it is unknown.

    A `foreign` function has parts that the model wrote. Their tables may hold anything, so they can index none.
    """
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if foreign and torch.compiler.is_compiling():  # a failure inside it could break the graph
        return None
    with contextlib.nullcontext() if foreign else _Lookups():
        try:
            pattern = function(_Symbol(), _Symbol(), _Position(of_key=False), _Position(of_key=True))
        except Exception:
            pattern = None
    return pattern if isinstance(pattern, Pattern) else None


def _tighter(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _require(known: bool) -> None:
    if not known:
        raise TypeError("not an expression of a known mask")


class _Symbol:
    """Refuses the operations that Python would answer by the object's identity."""

    def __bool__(self) -> NoReturn:
        raise TypeError("a symbol has no value")

    def __eq__(self, other: object) -> Any:
        raise TypeError("a symbol has no value")


class _Position(_Symbol):
    """The position of a key or a query, or its entry in a `[batch, tokens]` table, plus a shift.

    transformers has two tables. It compares document numbers for equality. With `position_ids` it measures distances
    within one document, where they equal those of the positions themselves.
    """

    def __init__(self, of_key: bool, shift: int = 0, table: Tensor | None = None) -> None:
        self.of_key, self.shift, self.table = of_key, shift, table

    def new_ones(self, size: tuple[()], dtype: torch.dtype) -> Pattern:
        return Pattern()

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, _Position):
            _require(self.faces(other) and self.shift == other.shift)
            return _Distance(absolute=False)
        if isinstance(other, _Origins):
            _require(self.shift == 0)
            return _Chunk(self, other.values, 1)
        _require(isinstance(other, int))
        return _Position(self.of_key, self.shift - other, self.table)

    def __le__(self, other: "_Position") -> Pattern:
        _require(self.faces(other))
        reach = other.shift - self.shift
        return Pattern(right=reach) if self.of_key else Pattern(left=reach)

    def __gt__(self, other: "_Position") -> Pattern:
        return other <= self - 1

    def __ge__(self, other: Any) -> Pattern:
        if isinstance(other, _Position):
            return other <= self
        _require(isinstance(other, int) and other <= self.shift)
        return Pattern()

    def __eq__(self, other: Any) -> Any:
        _require(self.faces(other) and self.shift == other.shift)
        return Pattern(0, 0) if self.table is None else Pattern(documents=(self.table,))

    def faces(self, other: "_Position") -> bool:
        return self.of_key != other.of_key and self.table is other.table


class _Distance(_Symbol):
    """The difference between a key's and a query's position."""

    def __init__(self, absolute: bool) -> None:
        self.absolute = absolute

    def __abs__(self) -> "_Distance":
        return _Distance(absolute=True)

    def __le__(self, radius: int) -> Pattern:
        _require(self.absolute and isinstance(radius, int))
        return Pattern(radius, radius)


class _Chunk(_Symbol):
    """`(position - origins) // size`."""

    def __init__(self, position: _Position, origins: Tensor, size: int) -> None:
        self.position, self.origins, self.size = position, origins, size

    def __floordiv__(self, size: int) -> "_Chunk":
        _require(size > 0)
        return _Chunk(self.position, self.origins, self.size * size)

    def __eq__(self, other: Any) -> Any:
        _require(self.size == other.size and self.origins is other.origins and self.position.faces(other.position))
        return Pattern(chunks=(Chunks(self.size, self.origins, self.position.table),))


class _Origins(_Symbol):
    """A row's entry in a `[batch]` table."""

    def __init__(self, values: Tensor) -> None:
        self.values = values


class _Lookups(TorchFunctionMode):
    """Makes a symbol of a tensor that symbols index. Only transformers' own tables have a known meaning."""

    def __torch_function__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> _Symbol:
        _require(op.__name__ in ("__getitem__", "getitem"))
        _require(torch.compiler.is_compiling() or sys._getframe(1).f_globals is vars(masking_utils))
        table, index = args
        if isinstance(index, _Symbol):
            _require(not isinstance(index, _Position))
            return _Origins(table)
        _, position = index
        _require(position.shift == 0 and position.table is None)
        return _Position(position.of_key, 0, table)
