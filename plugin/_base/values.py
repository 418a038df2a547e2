"""Parsers of plain arguments. Each returns the value's one canonical form, or raises with the argument's name."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch


def parse_int(name: str, value: object, lowest: int, highest: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    number = int(value)
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}; got {number}")
    check_limit(name, number, highest)
    return number


def parse_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return value


def parse_finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, float | Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}")
    return float(value)


def parse_positive(name: str, value: object) -> float:
    if (number := parse_finite(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, or None; got {number}")
    return number


def parse_probability(name: str, value: object) -> float:
    if not 0 <= (number := parse_finite(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1; got {number}")
    return number


def parse_scale(name: str, value: object) -> float | torch.Tensor | None:
    return value if value is None or isinstance(value, torch.Tensor) else parse_positive(name, value)


def check_limit(what: str, size: int, limit: float) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size}, above the limit of {limit}")


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}; got {dtype}")
