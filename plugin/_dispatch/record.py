"""Runs a call's host code on stand-ins, and turns what it did into one function without branches or calls."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.runtime import driver

from weft_attn._base.tape import Tape, Unrecordable, recording
from weft_attn._dispatch.stand_in import StandIn
from weft_attn._heuristics.config import KernelConfig
from weft_attn.kernels.runtime.launch import diverted

MISS = object()


def record(function: Callable[..., object], arguments: Sequence[object], device: torch.device) -> Callable[..., Any]:
    """A function of the same arguments, which does what `function` would, or else nothing, and returns MISS.

    `function` has run on these arguments, so its kernels are compiled. The recording itself launches nothing.
    """
    tape, names = Tape(), [f"a{place}" for place in range(len(arguments))]
    tokens = recording.set(tape), diverted.set(functools.partial(_launch, tape))
    try:
        stand_ins = [_stand_in(tape, name, value) for name, value in zip(names, arguments, strict=True)]
        with _NoOtherTensors():
            result = _source(tape, function(*stand_ins), _whole_tensor)
    finally:
        recording.reset(tokens[0])
        diverted.reset(tokens[1])
        tape.close()
    effects = [f"stream = {tape.constant(driver.active.get_current_stream)}({device.index})", *tape.effects]
    guard = f"with {tape.constant(torch.cuda.device)}({device.index}):"
    lines = [
        f"def replay({', '.join(names)}):",
        *_indent(tape.checks()),
        f"    if {tape.constant(driver.active.get_current_device)}() == {device.index}:",
        *_indent(_indent([*effects, f"return {result}"])),
        *_indent([guard, *_indent(effects), f"return {result}"]),
    ]
    namespace: dict[str, Any] = {"MISS": MISS, **tape.constants}
    exec(compile("\n".join(lines), "<a replay of a call to Weft>", "exec"), namespace)
    return namespace.pop("replay")  # with no cycle left, the tensors that it names are freed with it


class _NoOtherTensors(TorchFunctionMode):
    """A tensor that is made or written without a stand-in, such as dropout's seed, would be the same at each replay."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in ("__get__", "__len__", "data_ptr", "get_device", "numel", "stride", "device"):
            raise Unrecordable(f"it uses {function.__name__}")
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            raise Unrecordable("it makes a view of a tensor")
        return result


def _indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _stand_in(tape: Tape, name: str, value: Any) -> Any:
    """Tensors get stand-ins. All else has to be the same at each replay, and of the same type: True is not 1."""
    kind = type(value)
    if isinstance(value, Tensor):
        return StandIn.of(value, name, tape)
    if value is None or kind in (bool, torch.dtype):
        tape.require(f"{name} is {tape.constant(value)}")
        return value
    tape.require(f"type({name}) is {tape.constant(kind)}")
    if kind in (int, float, str, KernelConfig):
        tape.require(f"{name} == {tape.constant(value)}")
        return value
    if kind not in (dict, list, tuple):
        raise Unrecordable(f"it has a {kind.__name__}")
    tape.require(f"len({name}) == {len(value)}")
    if kind is dict:
        items = ((key, tape.variable(f"{name}.get({key!r}, MISS)"), item) for key, item in value.items())
        return {key: _stand_in(tape, variable, item) for key, variable, item in items}
    return kind(_stand_in(tape, tape.variable(f"{name}[{place}]"), item) for place, item in enumerate(value))


def _launch(tape: Tape, compiled: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    """Call Triton's launcher as `CompiledKernel` does, but without hooks."""
    if compiled is None:
        raise Unrecordable("it needs a kernel that is not compiled")
    head = tape.source(programs), "1, 1, stream", *map(tape.constant, (compiled.function, compiled.packed_metadata))
    values = (_source(tape, argument, _address) for argument in arguments)
    tape.constant(compiled)  # it owns the loaded code
    tape.effects.append(f"{tape.constant(compiled.run)}({', '.join((*head, 'None, None, None', *values))})")


def _source(tape: Tape, value: Any, of_tensor: Callable[[Tape, Any], str]) -> str:
    """An expression for a value that may hold stand-ins and numbers. Named tuples become plain."""
    if isinstance(value, Tensor):
        return of_tensor(tape, value)
    if isinstance(value, tuple | list):
        items = "".join(f"{_source(tape, item, of_tensor)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    if dataclasses.is_dataclass(value) and any(isinstance(field, Tensor) for field in vars(value).values()):
        fields = (f"{name!r}: {_source(tape, field, _same_address)}" for name, field in vars(value).items())
        return f"{tape.constant(_rebuild)}({tape.constant(type(value))}, {{{', '.join(fields)}}})"
    return tape.source(value)


def _rebuild(kind: type, fields: dict[str, object]) -> object:
    """A TMA descriptor."""
    value: object = object.__new__(kind)
    value.__dict__ = fields
    return value


def _address(tape: Tape, tensor: Tensor) -> str:
    """Given a tensor, Triton would ask the driver about its address."""
    _same_address(tape, tensor)  # a plan's buffer stays alive
    return tape.source(tensor.data_ptr())


def _same_address(tape: Tape, tensor: Any) -> str:
    return tensor.variable if type(tensor) is StandIn else tape.constant(tensor)


def _whole_tensor(tape: Tape, tensor: Any) -> str:
    if type(tensor) is not StandIn or tensor.is_view:
        raise Unrecordable("it returns a view")
    return tensor.variable
