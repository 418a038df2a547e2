"""Checks of the memory behind tensors. Kernels take addresses, and their programs read and write in any order."""

import functools
from collections.abc import Mapping
from operator import mul
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from weft_attn._arguments.options import Scale

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # a shape, its strides and the bytes of an element


def check_plain(**values: object) -> None:
    """Each tensor's memory must hold its values."""
    for name, tensor in values.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.is_neg():
            raise ValueError(f"{name} is a negated view, whose memory holds the opposite values: call resolve_neg()")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory Weft cannot read: pass a plain tensor")


def check_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: Mapping[str, Any]) -> None:
    """A row of q is read before that row of `out` is written, so the two may be one."""
    check_apart("out", out, {"q": None if _same_rows(out, q) else q, "k": k, "v": v, **options})


def check_cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale: Scale, v_scale: Scale
) -> list[Tensor]:
    """Returns the tensors that the call writes. V may be K's first columns throughout, as in MLA."""
    others, written = {"k": k, "v": v}, {"k_cache": k_cache}
    for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
        if scale is not None and isinstance(scale, Tensor):
            (written if scale.ndim > 1 else others)[name] = scale
    if not (_same_rows(k_cache, v_cache) and _same_rows(k, v) and _same_scale(k_scale, v_scale)):
        written["v_cache"] = v_cache
    for name, x in written.items():
        check_apart(name, x, others)
        others[name] = x
    return list(written.values())


def check_apart(name: str, written: Tensor, others: Mapping[str, Any]) -> None:
    """No element that is written may be another tensor's too."""
    end = (start := written.data_ptr()) + _extent(written)
    for other, x in others.items():
        if isinstance(x, Tensor) and (first := x.data_ptr()) < end and start < first + _extent(x):
            if _share_bytes(first - start, _layout(written), _layout(x)):
                raise ValueError(f"{name} overlaps {other} in memory, so writing it would change {other}")


def _same_rows(a: Tensor, b: Tensor) -> bool:
    """Whether each row of one starts where that row of the other does."""
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride() and a.itemsize == b.itemsize


def _same_scale(a: Scale, b: Scale) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and _same_rows(a, b)
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b


def _extent(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    strides = x.stride()
    return (sum(map(mul, x.shape, strides)) - sum(strides) + 1) * x.itemsize


def _layout(x: Tensor) -> _Layout:
    return x.shape, x.stride(), x.itemsize


@functools.lru_cache(maxsize=1024)
def _share_bytes(distance: int, a: _Layout, b: _Layout) -> bool:
    """Views may interleave without meeting, as the K and V of one cache do."""

    def array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> np.ndarray:
        steps = tuple(stride * itemsize for stride in strides)
        fields = {"data": (address, True), "shape": tuple(shape), "strides": steps, "typestr": f"|V{itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=fields | {"version": 3}))  # nothing reads it

    return np.shares_memory(array(2**48, *a), array(2**48 + distance, *b))
