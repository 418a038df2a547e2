"""Checks of the memory behind tensors. Kernels take addresses, and their programs read and write in any order."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from weft_attn._arguments.options import Options, Scale

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # a shape, its strides and the bytes of an element


def check_attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """A row of q is read before that row of `out` is written, so the two may be one."""
    read = _tensors(q=q, k=k, v=v, **options._asdict())
    written = {"out": read.pop("out")} if "out" in read else {}
    if written and _same_rows(written["out"], q) and not q.is_neg():
        del read["q"]
    _check(written, read)


def check_cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale: Scale, v_scale: Scale
) -> list[Tensor]:
    """Returns the tensors that the call writes. V may be K's first columns throughout, as in MLA."""
    read = _tensors(k=k, v=v, k_scale=k_scale, v_scale=v_scale)
    filled = [name for name in ("k_scale", "v_scale") if name in read and read[name].ndim > 1]
    written = {"k_cache": k_cache} | {name: read.pop(name) for name in filled}
    if not (_same_rows(k_cache, v_cache) and _same_rows(k, v) and _same_scale(k_scale, v_scale)):
        written["v_cache"] = v_cache
    _check(written, read)
    return list(written.values())


def check_combine(outputs: Tensor, lses: Tensor, sinks: Tensor | None, out: Tensor) -> None:
    _check({"out": out}, _tensors(outputs=outputs, lses=lses, sinks=sinks))


def _tensors(**values: object) -> dict[str, Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _check(written: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
    """Each tensor's memory must hold its values, and no element that is written may be another's too."""
    others = dict(read)
    for name, tensor in (*read.items(), *written.items()):
        if tensor.is_neg():
            raise ValueError(f"{name} is a negated view, whose memory holds the opposite values: call resolve_neg()")
        if type(tensor) is not Tensor and tensor.__class__.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory Weft cannot read: pass a plain tensor")
    for name, tensor in written.items():
        for other_name, other in others.items():
            if _overlap(tensor, other):
                raise ValueError(f"{name} overlaps {other_name} in memory, so writing it would change {other_name}")
        others[name] = tensor


def _same_rows(a: Tensor, b: Tensor) -> bool:
    """Whether each row of one starts where that row of the other does."""
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride() and a.itemsize == b.itemsize


def _same_scale(a: Scale, b: Scale) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and _same_rows(a, b)
    return not _tensors(a=a, b=b) and a == b


def _overlap(a: Tensor, b: Tensor) -> bool:
    """One product tests both orders of the two ranges, so that a replay does not depend on which comes first."""
    if (_end(a) - b.data_ptr()) * (_end(b) - a.data_ptr()) <= 0:
        return False
    return _share_bytes(b.data_ptr() - a.data_ptr(), *((tuple(x.shape), x.stride(), x.itemsize) for x in (a, b)))


def _end(tensor: Tensor) -> int:
    reach = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.data_ptr() + (reach + 1) * tensor.itemsize


def _share_bytes(distance: int, a: _Layout, b: _Layout) -> bool:
    """Views may interleave without meeting, as the K and V of one cache do."""

    def array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> np.ndarray:
        sizes, steps = tuple(map(int, shape)), tuple(int(stride) * itemsize for stride in strides)
        fields = {"data": (address, True), "shape": sizes, "strides": steps, "typestr": f"|V{itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=fields))  # nothing reads it

    return np.shares_memory(array(2**48, *a), array(2**48 + int(distance), *b))
