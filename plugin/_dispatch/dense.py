"""Sizes launches, gives them their buffers, and starts them on the tensors' device."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from weft_attn._arguments.options import Options
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._base.tape import replayed
from weft_attn._dispatch import problems
from weft_attn._dispatch.run import constraints_of, run
from weft_attn._heuristics.chooser import select_dense
from weft_attn._heuristics.portable import dense_splits
from weft_attn.kernels.portable import combine as _combine
from weft_attn.kernels.portable import write_cache as _write
from weft_attn.kernels.problem import Problem, Work
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.items import dense_item_count
from weft_attn.telemetry import _recorder


@contextlib.contextmanager
def launching(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, which need not be the tensors'."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        yield
        _drain(device)


@replayed
def _drain(device: torch.device) -> None:
    _recorder.drain(device)


def make_partials(arrivals: Tensor, config: LaunchConfig, shape: Shape) -> Partials:
    rows = (arrivals.shape[0], config.tiling.rows)
    outputs = arrivals.new_empty((*rows, shape.value_columns), dtype=config.partial_dtype)
    return Partials(outputs, arrivals.new_empty((*rows, 2), dtype=torch.float32), arrivals)


def dense(problem: Problem, shape: Shape, chip: Chip, options: Options) -> None:
    q, keys = problem.q.base, problem.cache.k.base.shape[1]
    batch, queries = q.shape[:2]
    constraints = constraints_of(shape, chip, options)
    choice = select_dense(shape, chip, constraints, queries, problem)
    config = choice.config
    tiles = dense_item_count(batch, queries, keys, problem.masking.band, config.tiling)
    splits = constraints.num_splits or dense_splits(config, shape, chip, tiles, queries, keys)
    partials = make_partials(q.new_zeros(tiles * splits, dtype=torch.int32), config, shape) if splits > 1 else None
    work = Work(tiles * splits, partials, splits=splits, lengths=problems.lengths(options), sms=chip.processors)
    with launching(q.device):
        run(choice, shape, chip, constraints, problem, work)


def write_cache(k: _write.Copy, v: _write.Copy, slots: Tensor, chip: Chip) -> None:
    with launching(slots.device):
        timer = _recorder.timer(slots.device, "write_cache")
        _write.write_cache(k, v, slots.contiguous(), timer, dependent=chip.capability >= 90)


def combine(
    outputs: Tensor, lses: Tensor, sinks: Tensor | None, offsets: Tensor | None, out: Tensor, lse: Tensor
) -> None:
    while outputs.ndim < 5:
        outputs, lses, out, lse = outputs[:, None], lses[:, None], out[None], lse[None]
    result = problems.result(out, lse, Options(sinks=sinks))
    with launching(out.device):
        _combine.combine(outputs, lses, result, problems.contiguous(offsets), _recorder.timer(out.device, "combine"))
