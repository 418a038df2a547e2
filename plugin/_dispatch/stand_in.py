"""What a recorded call gets in place of each tensor: its description, with every size symbolic."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from weft_attn._base.tape import Tape, Unrecordable, Variable


class StandIn(Variable):
    """It answers what the checks and launchers ask of a tensor. Anything else ends the recording."""

    requires_grad = False  # while gradients are on, a guard sees to that

    def __init__(
        self,
        tape: Tape,
        name: str,
        dtype: torch.dtype,
        device: torch.device,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        address: int,
        is_view: bool = False,
    ) -> None:
        """`name` is the variable that holds the tensor, or for a view, one that starts at the same address."""
        self._tape, self.variable, self.is_view = tape, name, is_view
        self.dtype, self.device, self.shape, self._strides, self._address = dtype, device, shape, strides, address
        self.ndim, self.itemsize, self.is_cpu = len(shape), dtype.itemsize, device.type == "cpu"
        self.is_cuda = device.type == "cuda"

    @staticmethod
    def of(tensor: Tensor, name: str, tape: Tape) -> "StandIn":
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Unrecordable(f"it has a {type(tensor).__name__}")
        tape.require(f"type({name}) is {tape.constant(type(tensor))}")
        if torch.is_grad_enabled():
            if tensor.requires_grad:
                raise Unrecordable("a tensor needs a gradient")
            tape.require(f"not {name}.requires_grad")
        tape.require(f"{name}.dtype is {tape.constant(tensor.dtype)}")
        tape.require(f"{name}.device == {tape.constant(tensor.device)}")
        tape.require(f"len({tape.variable(f'{name}.shape')}) == {tensor.ndim}")
        shape = _unpack(tape, tape.variable(f"{name}.shape"), tensor.shape, f"{name}_size")
        strides = _unpack(tape, f"{name}.stride()", tensor.stride(), f"{name}_stride")
        address = tape.number(f"{name}.data_ptr()", tensor.data_ptr())
        return StandIn(tape, name, tensor.dtype, tensor.device, shape, strides, address)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable(f"it uses Tensor.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        raise Unrecordable(f"it uses {function.__name__}")

    def __bool__(self) -> NoReturn:
        raise Unrecordable("it reads a tensor's contents")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: object) -> "StandIn":
        if index != (..., None):
            raise Unrecordable("it indexes a tensor")
        return self._view(self.dtype, (*self.shape, 1), (*self._strides, 1))

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def is_neg(self) -> bool:
        self._tape.require(f"not {self.variable}.is_neg()")
        return False

    def data_ptr(self) -> int:
        return self._address

    def numel(self) -> int:
        return math.prod(self.shape)

    def get_device(self) -> int:
        return -1 if self.is_cpu else self.device.index

    def contiguous(self) -> "StandIn":
        for size, stride, packed in zip(self.shape, self._strides, _packed_strides(self.shape), strict=True):
            if stride != packed and size != 1:
                raise Unrecordable("it copies a tensor that is not contiguous")
        return self

    def view(self, dtype: object, *others: object) -> "StandIn":
        if not isinstance(dtype, torch.dtype) or dtype.itemsize != self.itemsize:
            raise Unrecordable("it reshapes a tensor")
        return self._view(dtype, self.shape, self._strides)

    def transpose(self, first: int, second: int) -> "StandIn":
        shape, strides = list(self.shape), list(self._strides)
        for values in shape, strides:
            values[first], values[second] = values[second], values[first]
        return self._view(self.dtype, tuple(shape), tuple(strides))

    def new_empty(self, shape: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return self._allocate("new_empty", shape, dtype or self.dtype)

    def new_zeros(self, shape: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return self._allocate("new_zeros", shape, dtype or self.dtype)

    def _view(self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> "StandIn":
        return StandIn(self._tape, self.variable, dtype, self.device, shape, strides, self._address, is_view=True)

    def _allocate(self, method: str, size: Any, dtype: torch.dtype) -> "StandIn":
        tape, shape = self._tape, (size,) if isinstance(size, int) else tuple(size)
        sizes = ", ".join(map(tape.source, shape)) or "()"
        name = tape.new_variable(f"{self.variable}.{method}({sizes}, dtype={tape.constant(dtype)})", late=True)
        address = tape.number(f"{name}.data_ptr()", 0, late=True)
        return StandIn(tape, name, dtype, self.device, shape, _packed_strides(shape), address)


def _unpack(tape: Tape, expression: str, values: tuple[int, ...], prefix: str) -> tuple[int, ...]:
    names = [f"{prefix}{axis}" for axis in range(len(values))]
    tape.add(f"[{', '.join(names)}] = {expression}")
    return tuple(map(tape.number, names, values))


def _packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * (size or 1))
    return tuple(strides[: len(shape)])
