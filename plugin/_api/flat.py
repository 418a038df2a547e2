"""Options as the tensors and scalars that a `torch.library` op can take, and back. Dynamo traces `flatten`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from weft_attn._arguments.options import Causal, Options, Scale, Window
from weft_attn._base.chip import INTERPRETER
from weft_attn._base.shape import ELEMENTS
from weft_attn._heuristics.config import KernelConfig, Workload
from weft_attn.kernels.tiles.formats import NAMED_FORMATS

_DTYPES: tuple[Any, ...] = *ELEMENTS, *NAMED_FORMATS


def split_scale(scale: Scale) -> tuple[Tensor | None, float | None]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def join_scale(tensor: Tensor | None, number: float | None) -> Scale:
    return number if tensor is None else tensor


def _split_pair(pair: Any) -> Sequence[Any]:
    if pair is None:
        return None, None
    first, second = pair
    return first, second


def _numbers(config: KernelConfig) -> list[int]:
    """All that a call uses of a config: its settings, and the workload that they are checked against."""
    work = config.workload
    dtypes = config.partial_dtype, work.dtype, work.kv_dtype or work.dtype
    sizes = work.queries, work.heads, work.kv_heads, work.head_dim, work.value_dim or work.head_dim
    flags = int(config.tier == "hopper"), int(work.batch_invariant)
    tile = config.rows, config.keys, config.warps, config.stages
    room = work.batch, work.keys, config.chip.processors
    return [*flags, *tile, *room, *sizes, work.page_size or 0, *(_DTYPES.index(dtype) for dtype in dtypes)]


def _config(numbers: list[int]) -> KernelConfig:
    hopper, invariant, rows, keys, warps, stages, batch, length, processors, *of_workload = numbers
    queries, heads, kv_heads, head_dim, value_dim, page_size, *dtypes = of_workload
    partial_dtype, dtype, kv_dtype = (_DTYPES[index] for index in dtypes)
    workload = Workload(
        batch=batch, queries=queries, keys=length, heads=heads, kv_heads=kv_heads, head_dim=head_dim,
        value_dim=value_dim, dtype=dtype, kv_dtype=kv_dtype, page_size=page_size or None,
        batch_invariant=bool(invariant),
    )  # fmt: skip
    chip = INTERPRETER._replace(processors=processors)  # a call takes the chip from its tensors
    return KernelConfig(
        tier="hopper" if hopper else "portable", rows=rows, keys=keys, warps=warps, stages=stages,
        partial_dtype=partial_dtype, workload=workload, chip=chip,
    )  # fmt: skip


class _Schema(NamedTuple):
    """How a value of one type becomes arguments of an op."""

    kinds: tuple[str, ...]
    split: Callable[[Any], Sequence[Any]] = lambda value: (value,)
    join: Callable[..., Any] = lambda value: value


_SCHEMAS: dict[object, _Schema] = {
    bool: _Schema(("bool",)),
    int: _Schema(("SymInt",)),
    int | None: _Schema(("SymInt?",)),
    float: _Schema(("float",)),
    float | None: _Schema(("float?",)),
    str | None: _Schema(("str?",)),
    torch.dtype | None: _Schema(("ScalarType?",)),
    Tensor | None: _Schema(("Tensor?",)),
    int | Tensor | None: _Schema(("Tensor?",)),  # a seed, which has to be a tensor by now
    Scale: _Schema(("Tensor?", "float?"), split_scale, join_scale),
    Causal: _Schema(("bool", "str?"), lambda x: (False, x) if isinstance(x, str) else (x, None), lambda a, b: b or a),
    Window | None: _Schema(("SymInt?", "SymInt?"), _split_pair, lambda *sides: sides),
    tuple[Tensor, Tensor] | None: _Schema(
        ("Tensor?", "Tensor?"), _split_pair, lambda *pair: None if pair[0] is None else pair
    ),
    KernelConfig | None: _Schema(
        ("int[]?",), lambda x: (None if x is None else _numbers(x),), lambda x: x and _config(x)
    ),
}
_OPTIONS = {name: _SCHEMAS[kind] for name, kind in get_type_hints(Options).items() if name not in ("out", "return_lse")}
FIELDS = {name + "_" * part: kind for name, each in _OPTIONS.items() for part, kind in enumerate(each.kinds)}
SCHEMA = ", ".join(f"{kind} {name}" for name, kind in FIELDS.items())


def flatten(options: Options) -> list[Any]:
    """The values of FIELDS."""
    return [part for name, each in _OPTIONS.items() for part in each.split(getattr(options, name))]


def restore(values: Sequence[Any]) -> dict[str, Any]:
    """The keywords of a public call."""
    parts = iter(values)
    keywords = {name: each.join(*(next(parts) for _ in each.kinds)) for name, each in _OPTIONS.items()}
    return {name: value for name, value in keywords.items() if value is not None}
