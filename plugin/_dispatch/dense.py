"""A dense batch: one launch, with no plan."""

import copy
from operator import itemgetter
from typing import Any, cast

import torch

from weft_attn._arguments.options import Options
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._dispatch import problems
from weft_attn._dispatch.attention import AttentionCall, Kernel, constraints_of, make_partials
from weft_attn._heuristics.chooser import select_dense
from weft_attn._heuristics.portable import dense_splitter
from weft_attn.kernels.problem import Operands, Problem, Work
from weft_attn.kernels.tiles.items import UNPADDED, dense_item_count


class DenseCall(AttentionCall):
    _token_axis, _axes = 1, cast(Any, tuple)

    def __init__(self, problem: Problem, shape: Shape, chip: Chip, options: Options) -> None:
        super().__init__(problem, shape, options)
        (batch, self._queries, *_), keys = problem.q.base.shape, problem.cache.k.base.shape[1]
        constraints = constraints_of(shape, chip, options)
        choice = select_dense(shape, chip, constraints, self._queries, problem)
        self._config, self._value_columns = choice.config, shape.value_columns
        self._tiles = dense_item_count(batch, self._queries, keys, problem.masking.band, choice.config.tiling)
        self._splits = dense_splitter(choice.config, shape, chip, self._tiles, self._queries, constraints.num_splits)
        # The Hopper kernel adds up an item's segments in a slot of each program's own.
        self._segment = choice.config.tiling.segment if choice.kernel.tier == "hopper" else 0
        self._own_slots = chip.processors
        self._kernels = [Kernel(choice, shape, chip, constraints) for _ in ("whole", "split")]

    def heads_first(self) -> "DenseCall":
        """The same call on q, k and v of [batch, heads, tokens, dim]. Only a launch without TMA can take them so."""
        call = copy.copy(self)
        call._token_axis, call._axes = 2, itemgetter(0, 2, 1, 3)
        return call

    def run(self, bound: tuple[Any, ...], operands: Operands, options: Options, layout: tuple[()]) -> None:
        (q, k, v, out, lse), axis = operands, self._token_axis
        splits, partials = self._splits(keys := k.shape[axis]), None
        if splits > 1:
            arrivals = q.new_zeros(self._tiles * splits, dtype=torch.int32)
            partials = make_partials(arrivals, self._config, self._value_columns)
        elif 0 < self._segment < keys:
            partials = make_partials(q.new_empty(self._own_slots, dtype=torch.int32), self._config, self._value_columns)
        kernel, lengths = self._kernels[partials is not None], problems.lengths(options) if self._tensors else UNPADDED
        work = Work(self._tiles * splits, self._queries, keys, partials, splits, lengths)
        if kernel.launch:
            merge = kernel.launch(bound, operands, work)
        else:
            operands = q.transpose(1, axis), k.transpose(1, axis), v.transpose(1, axis), out, lse
            merge = kernel.first_launch(operands, options, work)
        if merge:
            merge()
