"""Sizes launches, gives them their buffers, and starts them on the tensors' device."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from weft_attn import _problem, _recorder, _settings, _tiers
from weft_attn._chip import Chip
from weft_attn._config import DECODE_QUERIES, choose_launch, dense_splits
from weft_attn._demands import Demands
from weft_attn._kernel_config import forced_launch
from weft_attn._options import Options
from weft_attn._shape import Shape
from weft_attn._tape import replayed
from weft_attn.kernels import _combine, _write
from weft_attn.kernels._attend import Work
from weft_attn.kernels._config import LaunchConfig
from weft_attn.kernels._split import Partials
from weft_attn.kernels._walk import Problem
from weft_attn.kernels._work import dense_item_count


@contextlib.contextmanager
def launching(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, which need not be the tensors'."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        yield
        _drain(device)


@replayed
def _drain(device: torch.device) -> None:
    _recorder.drain(device)


def demands_of(shape: Shape, chip: Chip, options: Options) -> Demands:
    forced = None if options.config is None else forced_launch(options.config, shape, chip, options.batch_invariant)
    padded = options.query_lengths is not None or options.key_lengths is not None
    splits = options.num_splits or (None if options.batch_invariant else _settings.num_splits())
    return Demands(options.max_query_length, splits, options.batch_invariant, forced, padded)


def make_partials(arrivals: Tensor, config: LaunchConfig, shape: Shape) -> Partials:
    rows = (arrivals.shape[0], config.tiling.rows)
    outputs = arrivals.new_empty((*rows, shape.value_columns), dtype=config.partial_dtype)
    return Partials(outputs, arrivals.new_empty((*rows, 2), dtype=torch.float32), arrivals)


def dense(problem: Problem, shape: Shape, chip: Chip, options: Options) -> None:
    q, keys = problem.q.base, problem.cache.k.base.shape[1]
    batch, queries = q.shape[:2]
    demands, decode = demands_of(shape, chip, options), queries <= DECODE_QUERIES
    tier = _tiers.tier_for_shape(shape, chip, demands)
    if not decode:
        tier = _tiers.tier_for_call(tier, problem)
    size = min(queries, DECODE_QUERIES + 1)
    config = demands.forced or choose_launch(shape, chip, size, demands.batch_invariant, tier.hopper)
    tiles = dense_item_count(batch, queries, keys, problem.masking.band, config.tiling)
    splits = demands.num_splits or dense_splits(config, shape, chip, tiles, queries, keys)
    partials = make_partials(q.new_zeros(tiles * splits, dtype=torch.int32), config, shape) if splits > 1 else None
    work = Work(tiles * splits, partials, splits=splits, lengths=_problem.lengths(options))
    with launching(q.device):
        (_tiers.run_decode if decode else _tiers.run_prefill)(problem, work, config, tier)


def write_cache(k: _write.Copy, v: _write.Copy, slots: Tensor, chip: Chip) -> None:
    with launching(slots.device):
        timer = _recorder.timer(slots.device, "write_cache")
        _write.write_cache(k, v, slots.contiguous(), timer, dependent=chip.capability >= 90)


def combine(
    outputs: Tensor, lses: Tensor, sinks: Tensor | None, offsets: Tensor | None, out: Tensor, lse: Tensor
) -> None:
    while outputs.ndim < 5:
        outputs, lses, out, lse = outputs[:, None], lses[:, None], out[None], lse[None]
    result = _problem.result(out, lse, Options(sinks=sinks))
    with launching(out.device):
        _combine.combine(outputs, lses, result, _problem.contiguous(offsets), _recorder.timer(out.device, "combine"))
