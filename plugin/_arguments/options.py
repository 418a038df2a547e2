"""The options of an attention call: keywords outside, one frozen value inside."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, get_type_hints

import torch
from torch import Tensor

from weft_attn._arguments import tensors
from weft_attn._base.limits import MAX_FACTOR, MAX_LENGTH, MAX_SEED, MAX_SPLITS
from weft_attn._base.shape import ELEMENTS, FLOATS, INDICES, QUANTISED, parse_format
from weft_attn._base.values import (
    check_dtype,
    parse_bool,
    parse_finite,
    parse_int,
    parse_positive,
    parse_probability,
    parse_scale,
)
from weft_attn._heuristics.config import KernelConfig
from weft_attn._heuristics.constraints import check_invariance

Causal = bool | Literal["top_left"]
Window = tuple[int | None, int | None]
Scale = float | Tensor | None
SCALES = ("q_scale", "k_scale", "v_scale", "out_scale")
_IDLE_SOFTCAP = 1e18  # it changes no float32 score below 1e14
_FACTORS = "scale", "softcap", *SCALES
_Function = TypeVar("_Function", bound=Callable[..., object])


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


def _seed(name: str, value: object) -> int | Tensor:
    return value if isinstance(value, Tensor) else parse_int(name, value, 0, MAX_SEED)


def _dtype(name: str, value: object) -> object:
    check_dtype(name, value, ELEMENTS)
    return value


def _integer(lowest: int, highest: float = math.inf) -> Callable[[str, object], int]:
    return partial(parse_int, lowest=lowest, highest=highest)


class Option(NamedTuple):
    """With its type and default, all that is declared of an option. Kernels claim it in the registry."""

    parse: Callable[[str, object], object] | None = None  # gives a plain value its one canonical form
    check: tensors.Check | None = None  # of a tensor, against the call
    fixed_by_plan: bool = False


_PAIRS = "batch", "heads", "queries", "keys"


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
    kv_dtype: str | None
    num_splits: int | None
    max_query_length: int | None
    batch_invariant: bool
    config: KernelConfig | None
    return_lse: bool
    out: Tensor | None
    out_dtype: torch.dtype | None


class Options(NamedTuple):
    causal: Annotated[Causal, Option(_causal, fixed_by_plan=True)] = False
    window: Annotated[Window | None, Option(_window, fixed_by_plan=True)] = None
    leading_keys: Annotated[int, Option(_integer(0, MAX_LENGTH), fixed_by_plan=True)] = 0
    key_spans: Annotated[tuple[Tensor, Tensor] | None, Option(check=tensors.spans)] = None
    mask: Annotated[Tensor | None, Option(check=tensors.broadcasts((torch.bool,), *_PAIRS))] = None
    packed_mask: Annotated[Tensor | None, Option(check=tensors.packed_mask)] = None
    scale: Annotated[float | None, Option(parse_finite)] = None
    softcap: Annotated[float | None, Option(_softcap)] = None
    alibi_slopes: Annotated[Tensor | None, Option(check=tensors.broadcasts(FLOATS, "batch", "heads"))] = None
    alibi_sqrt: Annotated[bool, Option(parse_bool)] = False
    bias: Annotated[Tensor | None, Option(check=tensors.broadcasts(FLOATS, *_PAIRS))] = None
    sinks: Annotated[Tensor | None, Option(check=tensors.vector(FLOATS, "heads"))] = None
    dropout_p: Annotated[float, Option(parse_probability)] = 0.0
    dropout_seed: Annotated[int | Tensor | None, Option(_seed, tensors.seed)] = None
    q_scale: Annotated[Scale, Option(parse_scale, tensors.query_scale)] = None
    k_scale: Annotated[Scale, Option(parse_scale, tensors.cache_scale)] = None
    v_scale: Annotated[Scale, Option(parse_scale, tensors.cache_scale)] = None
    out_scale: Annotated[Scale, Option(parse_scale, tensors.query_scale)] = None
    kv_dtype: Annotated[str | None, Option(parse_format, fixed_by_plan=True)] = None
    num_splits: Annotated[int | None, Option(_integer(1, MAX_SPLITS), fixed_by_plan=True)] = None
    max_query_length: Annotated[int | None, Option(_integer(1), fixed_by_plan=True)] = None
    batch_invariant: Annotated[bool, Option(parse_bool, fixed_by_plan=True)] = False
    config: Annotated[KernelConfig | None, Option(_config, fixed_by_plan=True)] = None
    return_lse: Annotated[bool, Option(parse_bool)] = False
    out: Annotated[Tensor | None, Option(check=tensors.output)] = None
    out_dtype: Annotated[torch.dtype | None, Option(_dtype)] = None
    # These two are arguments of the dense and ragged calls alone.
    query_lengths: Annotated[Tensor | None, Option(check=tensors.vector(INDICES, "batch"))] = None
    key_lengths: Annotated[Tensor | None, Option(check=tensors.vector(INDICES, "batch"))] = None

    @property
    def reach(self) -> Window:
        """The keys visible left and right of the diagonal, under the window and causality together."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    @property
    def partial_dtype(self) -> torch.dtype:
        return torch.float32 if self.config is None else self.config.partial_dtype

    def output_dtype(self, q: Tensor) -> torch.dtype:
        if self.out is None and self.out_dtype is None and q.dtype in QUANTISED:
            raise TypeError(f"q has dtype {q.dtype}, so out or out_dtype must say which dtype the output has")
        return (self.out_dtype or q.dtype) if self.out is None else self.out.dtype

    def scale_for(self, head_dim: int) -> float:
        return 1 / math.sqrt(head_dim) if self.scale is None else self.scale


_DEFAULTS = Options()
_DECLARED = {name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()}
_PARSERS = {name: option.parse for name, option in _DECLARED.items() if option.parse}
CHECKS = {name: option.check for name, option in _DECLARED.items() if option.check}
FIXED_OPTIONS = tuple(name for name, option in _DECLARED.items() if option.fixed_by_plan)


def features(options: Options) -> frozenset[str]:
    """The options in effect, by the names that kernels claim. Forms that not all kernels take have their own."""
    found = set()
    for name, value, default in zip(Options._fields, options, _DEFAULTS, strict=True):
        if name in SCALES and isinstance(value, Tensor):
            found.add(f"{name} by {'token' if value.ndim > 1 else 'head'}")
        elif name == "scale" and value is not None and options.scale_for(1) <= 0:
            found.add("scale <= 0")
        elif isinstance(value, Tensor) or value != default:
            found.add(name)
    idle = {"leading_keys": options.reach[0] is None, "dropout_seed": not options.dropout_p}
    return frozenset(name for name in found if not idle.get(name))


def lists_options(function: _Function) -> _Function:
    """Show a function's `**options` as the keyword-only parameters that they are, to `help` and `inspect`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(_DEFAULTS, name), annotation=kind)
        for name, kind in Keywords.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
    return function


def parse_options(keywords: Mapping[str, Any], base: Options = _DEFAULTS, with_lengths: bool = False) -> Options:
    """Check the options that are plain values, and give each its one canonical form. The rest are `base`'s."""
    parsed: dict[str, Any] = dict(keywords)
    for name, value in keywords.items():
        if name not in (_DECLARED if with_lengths else Keywords.__annotations__):
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(Keywords.__annotations__)}")
        if name == "kv_dtype" and with_lengths and value is not None:
            raise TypeError("kv_dtype names the format of a paged cache, so only paged_attention takes it")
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
