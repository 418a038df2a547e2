"""Checks of one tensor's shape, dtype and device, and those that options declare."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weft_attn._base.shape import ELEMENTS, FLOATS, INDICES
from weft_attn._base.values import check_dtype


class Extents(NamedTuple):
    """Of a call. A size is None where only the contents of an index tensor could tell."""

    device: torch.device
    batch: int
    heads: int
    kv_heads: int
    queries: int | None
    keys: int | None
    out: tuple[int, ...]
    slots: tuple[int, ...] | None  # K's shape without its last axis, unless it holds its tokens' scales itself


Check = Callable[[str, Any, Extents], None]


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    device: torch.device | None,
    axes: tuple[str, ...] | None = None,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    check_dtype(name, tensor.dtype, dtypes)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device} with the other tensors")
    if axes is not None and tensor.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {list(tensor.shape)}")


def check_size(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}; got {list(tensor.shape)}")


def check_writable(name: str, tensor: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride <= reach and size > 1 and tensor.numel():
            raise ValueError(f"{name} is an expanded view, or its elements share memory, so it cannot be written")
        reach += stride * (size - 1)


def check_exact(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], device: torch.device, shape: tuple[int, ...]
) -> None:
    check_tensor(name, tensor, dtypes, device)
    check_size(name, tensor, shape)


def check_scale(
    name: str, scale: object, device: torch.device, heads: int, slots: tuple[int, ...] | None = None
) -> None:
    if isinstance(scale, Tensor):
        check_tensor(name, scale, FLOATS, device)
        if scale.shape not in ((), (1,), (heads,), slots):
            shapes = f"[] or [{heads}]" + (f" or {list(slots)}" if slots else "")
            raise ValueError(f"{name} must be a number, or a tensor of shape {shapes}; got {list(scale.shape)}")


def _check_broadcast(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], device: torch.device, axes: dict[str, int | None]
) -> None:
    check_tensor(name, tensor, dtypes, device)
    pairs = zip(reversed(tensor.shape), reversed(axes.values()), strict=False)
    if tensor.ndim > len(axes) or any(want is not None and size not in (1, want) for size, want in pairs):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} must broadcast to [{wanted}]; got {list(tensor.shape)}")


def broadcasts(dtypes: Collection[torch.dtype], *axes: str) -> Check:
    return lambda name, tensor, call: _check_broadcast(
        name, tensor, dtypes, call.device, {axis: getattr(call, axis) for axis in axes}
    )


def vector(dtypes: Collection[torch.dtype], axis: str) -> Check:
    return lambda name, tensor, call: check_exact(name, tensor, dtypes, call.device, (getattr(call, axis),))


def packed_mask(name: str, tensor: Tensor, call: Extents) -> None:
    axes = {"batch": call.batch, "heads": call.heads, "queries": call.queries, "words": None}
    _check_broadcast(name, tensor, (torch.int32,), call.device, axes)
    words = tensor.shape[-1] if tensor.ndim else None
    if words is None or (call.keys is not None and words != -(-call.keys // 32)):
        raise ValueError(f"{name} must end in an axis of one word for each 32 keys; got {words} for {call.keys}")


def spans(name: str, pair: tuple[Tensor, Tensor], call: Extents) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of tensors (starts, ends)")
    rows: dict[str, int | None] = dict(zip(("batch", "tokens")[2 - len(call.out[:-2]) :], call.out, strict=False))
    for bounds in pair:
        _check_broadcast(name, bounds, INDICES, call.device, rows)


def seed(name: str, value: int | Tensor, call: Extents) -> None:
    if isinstance(value, Tensor):
        check_tensor(name, value, (torch.int64,), call.device, ())


def query_scale(name: str, scale: float | Tensor, call: Extents) -> None:
    check_scale(name, scale, call.device, call.heads)


def cache_scale(name: str, scale: float | Tensor, call: Extents) -> None:
    check_scale(name, scale, call.device, call.kv_heads, call.slots)


def output(name: str, out: Tensor, call: Extents) -> None:
    check_exact(name, out, ELEMENTS, call.device, call.out)
    check_writable(name, out)
