"""The key of a call: all that its checks, its choice of kernels and Triton's specialisation depend on.

Calls with one key share a `PreparedCall`. So a key holds every tensor's whole description, but for its address and the
sizes that change from step to step. Of those it holds what the checks compare. It is None for a call that cannot share,
and for arguments that are not what they should be: the checks will name the fault.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from triton import knobs

from weft_attn._arguments.options import SCALES
from weft_attn._base.limits import MAX_LENGTH, MAX_LIST, MAX_PAGES
from weft_attn._heuristics.config import KernelConfig
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn.kernels.planner.schedule import Capacity

Key = tuple[Any, ...] | None

ANY_BATCH = Capacity(MAX_LENGTH, MAX_LENGTH, MAX_LENGTH)
_MALFORMED = AttributeError, IndexError, RuntimeError, TypeError, ValueError
_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, KernelConfig})
_KEYS_A_COLUMN = {"mask": 1, "bias": 1, "packed_mask": 32}
_ODD_STRIDE = ~(2**31 - 16)  # the bits that a 32-bit multiple of 16 lacks

# os.environ takes a microsecond to say that a name is not set.
_setting = os.environ._data.get  # type: ignore[attr-defined]
_CHECK, _TIER, _NUM_SPLITS = map(os.environ.encodekey, ("WEFT_CHECK", "WEFT_TIER", "WEFT_NUM_SPLITS"))
_SHARED_PREFIX = os.environ.encodekey("WEFT_SHARED_PREFIX")


def is_transformed() -> bool:
    """Under torch.func or forward-mode AD, a tensor carries more than its memory holds."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _mode() -> Key:
    hook = knobs.runtime.launch_enter_hook
    if getattr(hook, "calls", hook) or is_transformed():  # a profiler wants to hear of each launch
        raise RuntimeError
    return torch.is_grad_enabled(), _setting(_CHECK), _setting(_TIER), _setting(_NUM_SPLITS)


def _kind(x: Tensor) -> Key:
    return type(x), x.dtype, x.get_device(), x.data_ptr() & 15, x.requires_grad, x.is_neg()


def _exact(x: Tensor) -> Key:
    return _kind(x), x.shape, x.stride()


def _packed(x: Tensor, tokens: int) -> Key:
    rows, heads, dim = x.shape
    return _kind(x), rows - tokens, heads, dim, x.stride()


def _vector(x: Tensor, size: int) -> Key:
    return _kind(x), x.shape == (size,) or x.shape, x.stride()


def _index(x: Tensor, size: int) -> Key:
    """Offsets, key lengths and slots are made contiguous at each call, and Triton does not specialise on them."""
    (rows,) = x.shape
    return x.dtype, x.get_device(), rows - size


def size_class(size: int) -> int:
    """The next power of two, as the limits are such powers. 0 and 1 stay."""
    return size and 1 << (size - 1).bit_length()


def _stride_class(stride: int) -> Key:
    return stride == 1, stride & 1, stride & 15 == 0, stride >> 31


def _value(value: Any) -> Key:
    """With its type: True is not 1."""
    if (kind := type(value)) in _PLAIN or isinstance(value, int | float):
        return kind, value
    return (kind, *map(_value, value)) if kind in (tuple, list) else _exact(value)


def _options(options: Mapping[str, Any], tokens: int | None, requests: int, keys: int | None) -> Key:
    """Tensors may grow with a packed batch's `tokens`, `requests` and `keys`, or with a dense decode's `keys`."""
    key: tuple[Any, ...] = ()
    for name, value in options.items():
        if (kind := type(value)) in _PLAIN:
            key += name, kind, value
        elif tokens is not None and name == "out":  # unless tokens are its outer axis, more of them may overlap
            key += name, _packed(value, tokens), value.is_contiguous() or max(s := value.stride()) == s[0] or -tokens
        elif tokens is not None and name == "key_spans":
            key += name, kind, *[_vector(bounds, tokens) for bounds in value]
        elif tokens is not None and name in ("query_lengths", "key_lengths"):
            key += name, _vector(value, requests)
        elif tokens is None and keys is not None and name in _KEYS_A_COLUMN and value.ndim:
            *sizes, columns = value.shape
            fits = columns == 1, columns == -(-keys // _KEYS_A_COLUMN[name])
            key += name, _kind(value), *sizes, fits, *map(_stride_class, value.stride())
        elif isinstance(value, Tensor) and value.ndim > 1:  # with the size that its check compares it to
            key += name, _exact(value), keys if name in SCALES else requests
        else:
            key += name, _value(value)
    return key


def leaves_keys_open(queries: int, options: Mapping[str, Any]) -> bool:
    """A dense decode's keys grow at each step. It uses no TMA, whose descriptors would depend on their strides."""
    return queries <= DECODE_QUERIES and "config" not in options


def dense(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any], token_axis: int = 1) -> Key:
    try:
        mode, shape, k_strides, v_strides = _mode(), q.shape, k.stride(), v.stride()
        latent = k.data_ptr() == v.data_ptr() and k_strides == v_strides
        if not leaves_keys_open(shape[token_axis], options):
            return mode, _exact(q), _exact(k), _exact(v), latent, _options(options, None, 0, None)
        (batch, a, b, dim), (v_batch, v_a, v_b, value_dim) = k.shape, v.shape
        (k0, k1, k2, k3), (v0, v1, v2, v3), (keys, heads) = k_strides, v_strides, (a, b) if token_axis == 1 else (b, a)
        is_odd = (k0 | k1 | k2 | v0 | v1 | v2) & _ODD_STRIDE
        return (
            mode, token_axis, _kind(q), shape, q.stride(), _kind(k), _kind(v), batch, heads, dim, value_dim, latent,
            batch == v_batch and a == v_a and b == v_b, 1 < keys <= MAX_LENGTH or -keys, k3, v3,
            is_odd and tuple(map(_stride_class, k_strides + v_strides)), _options(options, None, 0, keys),
        )  # fmt: skip
    except _MALFORMED:
        return None


def ragged(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor | None, options: Mapping[str, Any]
) -> Key:
    try:
        mode, tokens, keys, ends = _mode(), q.shape[0], k.shape[0], offsets.shape[0]
        return (
            mode, _packed(q, tokens), _packed(k, keys), _packed(v, keys), k.data_ptr() == v.data_ptr(),
            _index(offsets, ends), tokens == keys if key_offsets is None else _index(key_offsets, ends),
            size_class(tokens), size_class(keys), ends and 1 + size_class(ends - 1),
            _options(options, tokens, ends - 1, keys),
        )  # fmt: skip
    except _MALFORMED:
        return None


def backward(tensors: tuple[Tensor, ...], options: Mapping[str, Any]) -> Key:
    """It holds every size, since only the layers of one step have to share it."""
    try:
        return _mode(), *map(_exact, tensors), _options(options, None, 0, None)
    except _MALFORMED:
        return None


def _paging(offsets: Tensor, key_lengths: Tensor, page_table: Tensor, capacity: Capacity) -> Key:
    (requests,), (rows, pages) = key_lengths.shape, page_table.shape
    return (
        _mode(), _index(offsets, requests), key_lengths.dtype, key_lengths.get_device(), page_table.dtype,
        page_table.get_device(), rows < requests, pages, requests > capacity.requests,
    )  # fmt: skip


def plan_update(offsets: Tensor, key_lengths: Tensor, page_table: Tensor, capacity: Capacity) -> Key:
    try:
        return _paging(offsets, key_lengths, page_table, capacity)
    except _MALFORMED:
        return None


def paged(tensors: tuple[Tensor, ...], capacity: Capacity, options: Mapping[str, Any]) -> Key:
    try:
        (q, k, v, offsets, key_lengths, page_table), tokens = tensors, tensors[0].shape[0]
        return (
            _paging(offsets, key_lengths, page_table, capacity), _packed(q, tokens), _exact(k), _exact(v),
            k.data_ptr() == v.data_ptr(), size_class(tokens), tokens > capacity.tokens,
            _options(options, tokens, key_lengths.shape[0], None),
        )  # fmt: skip
    except _MALFORMED:
        return None


def unplanned(tensors: tuple[Tensor, ...], options: Mapping[str, Any]) -> Key:
    """Of a paged call that makes its own plan."""
    key = paged(tensors, ANY_BATCH, options)
    return key and (key, size_class(tensors[4].shape[0]), _setting(_SHARED_PREFIX))


def by_request(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor, page_table: Tensor, options: Mapping[str, Any]
) -> Key:
    """Of such a call with a dense q. It leaves no size or stride open."""
    try:
        return (
            _mode(), _setting(_SHARED_PREFIX), _exact(q), _exact(k), _exact(v), k.data_ptr() == v.data_ptr(),
            key_lengths.dtype, key_lengths.get_device(), key_lengths.shape, key_lengths.stride(), page_table.dtype,
            page_table.get_device(), page_table.shape, page_table.stride(), _options(options, None, 0, None),
        )  # fmt: skip
    except _MALFORMED:
        return None


def _listed(cache: Tensor, rows: int) -> Key:
    """Where heads lie outside rows, as in transformers, their stride grows with each row."""
    (size, heads, dim), (by_row, by_head, by_column) = cache.shape, cache.stride()
    return _kind(cache), size - rows, heads, dim, by_row, _stride_class(by_head), by_column


def sparse(
    q: Tensor, k: Tensor, v: Tensor | None, indices: Tensor, counts: Tensor | None, q_rotary: Tensor | None,
    options: Mapping[str, Any],
) -> Key:  # fmt: skip
    try:
        mode, tokens, rows, (lists, width) = _mode(), q.shape[0], k.shape[0], indices.shape
        return (
            mode, _packed(q, tokens), q_rotary is None or _packed(q_rotary, tokens), _listed(k, rows),
            v is None or (_listed(v, rows), k.data_ptr() == v.data_ptr() and k.stride() == v.stride()),
            indices.dtype, indices.get_device(), lists - tokens, width > MAX_LIST, indices.stride(0) >> 31,
            counts is None or _index(counts, tokens), size_class(tokens), rows > MAX_PAGES,
            _options(options, tokens, tokens, rows),
        )  # fmt: skip
    except _MALFORMED:
        return None


def cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Any, v_scale: Any, kv_dtype: Any
) -> Key:
    try:
        mode, tokens = _mode(), k.shape[0]
        return (
            mode, _packed(k, tokens), _packed(v, tokens), _exact(k_cache), _exact(v_cache), _index(slots, tokens),
            tokens == 0, k_scale is None or _value(k_scale), v_scale is None or _value(v_scale),
            kv_dtype is None or _value(kv_dtype),
        )  # fmt: skip
    except _MALFORMED:
        return None
