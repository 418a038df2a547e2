"""Options as the tensors and scalars that a `torch.library` op can take, and back. Dynamo traces `flatten`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from weft_attn._arguments.options import SCALES, Options, Scale
from weft_attn._base.chip import INTERPRETER
from weft_attn._base.shape import ELEMENTS
from weft_attn._heuristics.config import KernelConfig, Workload

_AS_THEY_ARE = {
    "sinks": "Tensor?",
    "bias": "Tensor?",
    "alibi_slopes": "Tensor?",
    "mask": "Tensor?",
    "packed_mask": "Tensor?",
    "query_lengths": "Tensor?",
    "key_lengths": "Tensor?",
    "dropout_seed": "Tensor?",
    "dropout_p": "float",
    "leading_keys": "SymInt",
    "scale": "float?",
    "softcap": "float?",
    "alibi_sqrt": "bool",
    "num_splits": "SymInt?",
    "max_query_length": "SymInt?",
    "batch_invariant": "bool",
    "out_dtype": "ScalarType?",
}
FIELDS = {
    **_AS_THEY_ARE,
    **{"causal": "bool", "alignment": "str?", "window_left": "SymInt?", "window_right": "SymInt?"},
    **{"span_starts": "Tensor?", "span_ends": "Tensor?", "config": "int[]?"},
    **{name + form: kind for name in SCALES for form, kind in (("", "Tensor?"), ("_number", "float?"))},
}
SCHEMA = ", ".join(f"{kind} {name}" for name, kind in FIELDS.items())


def split_scale(scale: Scale) -> tuple[Tensor | None, float | None]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def join_scale(tensor: Tensor | None, number: float | None) -> Scale:
    return number if tensor is None else tensor


def flatten(options: Options) -> list[Any]:
    """The values of FIELDS. The seed has to be a tensor by now."""
    values = [getattr(options, name) for name in _AS_THEY_ARE]
    values += [False, options.causal] if isinstance(options.causal, str) else [options.causal, None]
    values += [*(options.window or (None, None)), *(options.key_spans or (None, None))]
    values += [None if options.config is None else _numbers(options.config)]
    return values + [part for name in SCALES for part in split_scale(getattr(options, name))]


def restore(values: Sequence[Any]) -> dict[str, Any]:
    """The keywords of a public call."""
    flat = dict(zip(FIELDS, values, strict=True))
    keywords = {name: flat[name] for name in _AS_THEY_ARE}
    keywords |= {name: join_scale(flat[name], flat[f"{name}_number"]) for name in SCALES}
    keywords |= {
        "causal": flat["alignment"] or flat["causal"],
        "window": (flat["window_left"], flat["window_right"]),
        "key_spans": None if flat["span_starts"] is None else (flat["span_starts"], flat["span_ends"]),
        "config": flat["config"] and _config(flat["config"]),
    }
    return {name: value for name, value in keywords.items() if value is not None}


def _numbers(config: KernelConfig) -> list[int]:
    """All that a call uses of a config: its settings, and the shape that it is checked against."""
    work = config.workload
    dtypes = config.partial_dtype, work.dtype, work.kv_dtype or work.dtype
    sizes = work.queries, work.heads, work.kv_heads, work.head_dim, work.value_dim or work.head_dim
    tile = config.rows, config.keys, config.warps, config.stages
    return [int(config.tier == "hopper"), *tile, *sizes, *(ELEMENTS.index(dtype) for dtype in dtypes)]


def _config(numbers: list[int]) -> KernelConfig:
    hopper, rows, keys, warps, stages, queries, heads, kv_heads, head_dim, value_dim, *dtypes = numbers
    partial_dtype, dtype, kv_dtype = (ELEMENTS[index] for index in dtypes)
    workload = Workload(
        batch=1, queries=queries, keys=1, heads=heads, kv_heads=kv_heads, head_dim=head_dim, value_dim=value_dim,
        dtype=dtype, kv_dtype=kv_dtype,
    )  # fmt: skip
    return KernelConfig(
        tier="hopper" if hopper else "portable", rows=rows, keys=keys, warps=warps, stages=stages,
        partial_dtype=partial_dtype, workload=workload, chip=INTERPRETER,  # a call takes the chip from its tensors
    )  # fmt: skip
