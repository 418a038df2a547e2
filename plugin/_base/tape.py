"""Numbers that write down, as Python source, what is computed from them and what is asked of them."""

import functools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])


class Unrecordable(BaseException):
    """The recorded code did what a replay could not repeat. No `except Exception` may take this for an error."""


class Tape:
    """The body of a function that returns MISS unless its arguments would lead the recorded code down the same path."""

    def __init__(self) -> None:
        self.constants: dict[str, object] = {}
        self.effects: list[str] = []  # they run last, once nothing can miss
        self._lines: dict[str, bool] = {}  # each with whether it needs an allocation, which waits for the other guards
        self._variables: dict[str, str] = {}
        self._numbers: dict[str, Number] = {}

    def constant(self, value: object) -> str:
        if value is None or type(value) in (bool, int):
            return f"({value})"
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def add(self, line: str, late: bool = False) -> None:
        self._lines.setdefault(line, late)

    def require(self, condition: str, late: bool = False) -> None:
        self.add(f"if not ({condition}): return MISS", late)

    def new_variable(self, expression: str, late: bool = False) -> str:
        self.add(f"{(name := f'v{len(self._lines)}')} = {expression}", late)
        return name

    def variable(self, expression: str, late: bool = False) -> str:
        """An expression with no side effect is evaluated once."""
        if expression not in self._variables:
            self._variables[expression] = self.new_variable(expression, late)
        return self._variables[expression]

    def number(self, expression: str, value: float, late: bool = False) -> Any:
        if expression not in self._numbers:
            name = expression if expression.isidentifier() else self.new_variable(expression, late)
            self._numbers[expression] = Number(self, name, value, late)
        return settled(self._numbers[expression])

    def source(self, value: object) -> str:
        value = settled(value)
        return value.name if type(value) is Number and value.live_tape() else self.constant(value)

    def checks(self) -> list[str]:
        return sorted(self._lines, key=self._lines.__getitem__)

    def close(self) -> None:
        """A tape and its numbers form a cycle, which would keep its constants until the next collection."""
        self._numbers.clear()


class Variable:
    """What a recorded call gets in place of an object that each replay has anew."""

    variable: str


recording: ContextVar[Tape | None] = ContextVar("recording", default=None)


def replayed(function: _Function) -> _Function:
    """Mark a side effect on the host. A recording skips it and gets None; each replay calls it with the same values."""

    @functools.wraps(function)
    def call(*arguments: object) -> object:
        if (tape := recording.get()) is None:
            return function(*arguments)
        sources = (x.variable if isinstance(x, Variable) else tape.source(x) for x in arguments)
        tape.effects.append(f"{tape.constant(function)}({', '.join(sources)})")
        return None

    return cast(_Function, call)


def settled(value: Any) -> Any:
    """A pinned number is the plain one that it has to equal."""
    return value.value if type(value) is Number and value.tape is None else value


def _operator(function: Callable[[Any, Any], Any], symbol: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Number", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        a, b = map(settled, (other, self) if reflected else (self, other))
        value = function(*(x.value if type(x) is Number else x for x in (a, b)))
        if not (symbols := [x for x in (a, b) if type(x) is Number]):
            return value
        tape, late = symbols[0].live_tape(), any(x.late for x in symbols)
        expression = f"{tape.source(a)} {symbol} {tape.source(b)}"
        if not isinstance(value, bool):
            return tape.number(expression, value, late)
        tape.require(expression if value else f"not {expression}", late)
        if len(symbols) == 1 and (symbol, value) in (("==", True), ("!=", False)):
            symbols[0].tape = None
        return value

    return apply


def _pinning(method: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        first, *others = (x.pin() if type(x) is Number else x for x in operands)
        return getattr(first, method)(*others)

    return apply


class Number:
    """A size, a stride, an address, or what was computed from them.

    Arithmetic gives another. A comparison gives a plain bool, and becomes a guard. Any other use pins the number to
    its value, which is a guard too: it is no subclass of int, so that C code has to ask for the value as well.
    """

    def __init__(self, tape: Tape, name: str, value: float, late: bool) -> None:
        self.tape: Tape | None = tape  # None once it is pinned
        self.name, self.value, self.late = name, value, late

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def live_tape(self) -> Tape:
        if self.tape is None or self.tape is not recording.get():
            raise RuntimeError("a size was kept from a recorded call, but replayed code may keep nothing of a call")
        return self.tape

    def pin(self) -> Any:
        if self.tape is not None:
            tape = self.live_tape()
            tape.require(f"{self.name} == {tape.constant(self.value)}", self.late)
            self.tape = None
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pin(), name)

    def __bool__(self) -> bool:
        return operator.ne(self, 0)

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
}
for _name, _symbol in (_COMPARISONS | _ARITHMETIC).items():
    _function = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _operator(_function, _symbol))
    if _name in _ARITHMETIC:
        setattr(Number, f"__r{_name}__", _operator(_function, _symbol, reflected=True))
for _name in "abs", "divmod", "float", "format", "hash", "index", "int", "invert", "rdivmod", "repr", "round":
    setattr(Number, f"__{_name}__", _pinning(f"__{_name}__"))
