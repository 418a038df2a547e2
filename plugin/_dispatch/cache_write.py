"""A write to a paged cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from weft_attn._arguments import memory
from weft_attn._arguments.options import Scale
from weft_attn._base.chip import Chip
from weft_attn._dispatch.prepared import PreparedCall
from weft_attn._dispatch.problems import on_device
from weft_attn.kernels.portable.write_cache import Copy, prepare
from weft_attn.kernels.runtime.buffers import addresses
from weft_attn.kernels.tiles.formats import CacheFormat
from weft_attn.kernels.tiles.views import view
from weft_attn.telemetry import _recorder


def _copy(rows: Tensor, cache: Tensor, scale: Scale, stored: CacheFormat) -> Copy:
    return Copy(view(rows), view(cache, stored=stored), scale if isinstance(scale, float) else None, on_device(scale))


def _binder(copy: Copy) -> Callable[[Tensor, Tensor, Any], Any]:
    """As `problems.binder`."""
    source, target, number, strides = copy.rows[1:], copy.cache[1:], copy.scale, copy.scales and copy.scales.strides
    return lambda rows, cache, scale: (
        (rows.data_ptr(),) + source, (cache.data_ptr(),) + target, number, strides and (scale.data_ptr(), strides), None
    )  # fmt: skip


class CacheWrite(PreparedCall):
    _write: Callable[..., None] | None = None

    def __init__(self, device: torch.device, k_format: CacheFormat, v_format: CacheFormat) -> None:
        super().__init__(device)
        self._k_format, self._v_format = k_format, v_format

    def launch(
        self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale, v_scale: Scale
    ) -> list[Tensor]:
        """Returns the tensors that it writes."""
        written, slots = memory.check_cache_write(k, v, k_cache, v_cache, k_scale, v_scale), slots.contiguous()
        if self._write is None:
            keys, values = _copy(k, k_cache, k_scale, self._k_format), _copy(v, v_cache, v_scale, self._v_format)
            timer, dependent = addresses(_recorder.timer(k.device, "write_cache")), Chip.of(k.device).capability >= 90
            self._write, self._k, self._v = prepare(keys, values, timer, dependent), _binder(keys), _binder(values)
            self._write(keys, values, slots, slots.numel())
        else:
            self._write(self._k(k, k_cache, k_scale), self._v(v, v_cache, v_scale), slots.data_ptr(), slots.numel())
        increment_version(written)
        return written
