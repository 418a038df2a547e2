"""The options of an attention call: keywords outside, one frozen value inside."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar

import torch
from torch import Tensor

from weft_attn._base.limits import MAX_FACTOR, MAX_LENGTH, MAX_SEED, MAX_SPLITS
from weft_attn._base.values import parse_bool, parse_finite, parse_int, parse_positive, parse_probability, parse_scale
from weft_attn._heuristics.config import KernelConfig
from weft_attn._heuristics.portable import check_invariance

Causal = bool | Literal["top_left"]
Window = tuple[int | None, int | None]
Scale = float | Tensor | None
SCALES = ("q_scale", "k_scale", "v_scale", "out_scale")
_IDLE_SOFTCAP = 1e18  # it changes no float32 score below 1e14
_FACTORS = "scale", "softcap", *SCALES
_Function = TypeVar("_Function", bound=Callable[..., object])


class Keywords(TypedDict, total=False):
    """The fields of `Options`, as type checkers and editors want them."""

    causal: Causal
    window: Window | None
    leading_keys: int
    key_spans: tuple[Tensor, Tensor] | None
    mask: Tensor | None
    packed_mask: Tensor | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    alibi_sqrt: bool
    bias: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    dropout_seed: int | Tensor | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    out_scale: Scale
    num_splits: int | None
    max_query_length: int | None
    batch_invariant: bool
    config: KernelConfig | None
    return_lse: bool
    out: Tensor | None
    out_dtype: torch.dtype | None


class Options(NamedTuple):
    causal: Causal = False
    window: Window | None = None
    leading_keys: int = 0
    key_spans: tuple[Tensor, Tensor] | None = None
    mask: Tensor | None = None
    packed_mask: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    alibi_sqrt: bool = False
    bias: Tensor | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    dropout_seed: int | Tensor | None = None
    q_scale: Scale = None
    k_scale: Scale = None
    v_scale: Scale = None
    out_scale: Scale = None
    num_splits: int | None = None
    max_query_length: int | None = None
    batch_invariant: bool = False
    config: KernelConfig | None = None
    return_lse: bool = False
    out: Tensor | None = None
    out_dtype: torch.dtype | None = None
    query_lengths: Tensor | None = None  # these two are arguments of the dense and ragged calls alone
    key_lengths: Tensor | None = None

    @property
    def reach(self) -> Window:
        """The keys visible left and right of the diagonal, under the window and causality together."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    @property
    def partial_dtype(self) -> torch.dtype:
        return torch.float32 if self.config is None else self.config.partial_dtype

    def scale_for(self, head_dim: int) -> float:
        return 1 / math.sqrt(head_dim) if self.scale is None else self.scale


_DEFAULTS = Options()


def lists_options(function: _Function) -> _Function:
    """Show a function's `**options` as the keyword-only parameters that they are, to `help` and `inspect`."""
    signature, fields = inspect.signature(function), inspect.signature(Options).parameters
    *own, _ = signature.parameters.values()
    options = [fields[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in Keywords.__annotations__]
    function.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
    return function


def parse_options(keywords: Keywords, base: Options = _DEFAULTS) -> Options:
    """Check the options that are plain values, and give each its one canonical form. The rest are `base`'s."""
    parsed: dict[str, Any] = dict(keywords)
    for name, value in keywords.items():
        if name not in Keywords.__annotations__:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(Keywords.__annotations__)}")
        if name in _PARSERS and value is not Options._field_defaults[name]:
            parsed[name] = _PARSERS[name](name, value)
    options = base._replace(**parsed)
    check_invariance(options.batch_invariant, options.num_splits)
    if options.batch_invariant and options.dropout_p:
        raise ValueError("dropout depends on a request's place in its batch, so batch_invariant needs dropout_p=0")
    _check_factors(parsed)
    if options.alibi_sqrt and options.alibi_slopes is None:
        raise ValueError("alibi_sqrt needs alibi_slopes")
    return options


def _check_factors(given: dict[str, Any]) -> None:
    """The kernels take these products in float32."""
    scale, softcap, q, k, v, out = (x if isinstance(x, float) else 1.0 for x in map(given.get, _FACTORS))
    for what, factor in (
        ("scale * q_scale * k_scale", scale * q * k),
        ("softcap", softcap),
        ("scale * q_scale * k_scale / softcap", scale * q * k / softcap),
        ("v_scale / out_scale", v / out),
    ):
        if factor and not 1 / MAX_FACTOR <= abs(factor) <= MAX_FACTOR:
            raise ValueError(
                f"{what} is {factor:g}, but its size must lie between {1 / MAX_FACTOR:g} and {MAX_FACTOR:g}"
            )


def _softcap(name: str, value: object) -> float | None:
    return None if (cap := parse_positive(name, value)) >= _IDLE_SOFTCAP else cap


def _causal(name: str, value: object) -> Causal:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str) or value != "top_left":
        raise ValueError(f'{name} must be False, True or "top_left"; got {value!r}')
    return "top_left"


def _window(name: str, value: object) -> Window | None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (left, right), with None for an unbounded side; got {value!r}")
    sides = (None if side is None else parse_int(f"each side of {name}", side, 0) for side in value)
    left, right = (None if side is None or side >= MAX_LENGTH else side for side in sides)
    return None if left is None and right is None else (left, right)


def _config(name: str, value: object) -> KernelConfig:
    if not isinstance(value, KernelConfig):
        raise TypeError(f"{name} must be a KernelConfig, as choose_config returns; got {type(value).__name__}")
    return value


_PARSERS: dict[str, Callable[[str, object], object]] = {
    "causal": _causal,
    "window": _window,
    "leading_keys": lambda name, value: parse_int(name, value, 0, MAX_LENGTH),
    "scale": parse_finite,
    "softcap": _softcap,
    "alibi_sqrt": parse_bool,
    "dropout_p": parse_probability,
    "dropout_seed": lambda name, value: value if isinstance(value, Tensor) else parse_int(name, value, 0, MAX_SEED),
    "num_splits": lambda name, value: parse_int(name, value, 1, MAX_SPLITS),
    "max_query_length": lambda name, value: parse_int(name, value, 1),
    "batch_invariant": parse_bool,
    "config": _config,
    "return_lse": parse_bool,
    **dict.fromkeys(SCALES, parse_scale),
}
