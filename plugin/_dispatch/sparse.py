"""Sparse attention: one launch with no plan, and one more where lists are split."""

from typing import Any, cast

import torch

from weft_attn._arguments import memory
from weft_attn._arguments.options import Options
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._dispatch.attention import AttentionCall, Kernel, constraints_of
from weft_attn._heuristics import portable
from weft_attn._heuristics.chooser import select_sparse
from weft_attn._heuristics.sparse import share_out
from weft_attn.kernels.problem import Operands, Problem
from weft_attn.kernels.sparse import ListWork
from weft_attn.kernels.steps.split_k import Partials


class SparseCall(AttentionCall):
    _axes = staticmethod((0,).__add__)  # a cache of rows has no outer axis

    def __init__(self, problem: Problem, shape: Shape, chip: Chip, options: Options) -> None:
        super().__init__(problem, shape, options)
        constraints = constraints_of(shape, chip, options)
        choice = select_sparse(shape, chip, constraints, problem)
        self._tiling, self._shape, self._splits = choice.config.tiling, shape, constraints.num_splits
        self._workers = max(portable.decode_wave(choice.config, chip) // self._tiling.head_blocks, 1)
        self._q_rotary, self._columns = tuple(problem.q_rotary or ())[1:], shape.value_columns
        self._kernels = [Kernel(choice, shape, chip, constraints) for _ in ("whole", "split")]

    def launch(self, q: Any, k: Any, v: Any, given: Any, *layout: Any) -> Any:
        if (out := given.get("out")) is not None:
            memory.check_apart("out", out, dict(zip(("indices", "counts", "q's rotary part"), layout, strict=True)))
        return super().launch(q, k, v, given, *layout)

    def run(self, bound: tuple[Any, ...], operands: Operands, options: Options, layout: tuple[Any, ...]) -> None:
        (indices, counts, q_rotary), tiling, columns = layout, self._tiling, self._columns
        indices = indices if indices.stride(1) == 1 else indices.contiguous()
        counts, (tokens, width) = None if counts is None else counts.contiguous(), indices.shape
        shares = share_out(tokens, -(-width // tiling.keys), self._workers, self._splits)
        rows = 2 * shares.workers * tiling.head_blocks * tiling.rows if shares.parts > 1 else 0
        scratch = indices.new_empty(rows * (columns + 1), dtype=torch.float32)
        kernel, sizes = self._kernels[shares.parts > 1], (indices.stride(0), width, operands[1].shape[0])
        if kernel.launch:
            lists = indices.data_ptr(), None if counts is None else counts.data_ptr(), *sizes
            partials = (start := scratch.data_ptr()), start + 4 * rows * columns, None
            if q_rotary is not None:
                bound = bound[:-2] + ((q_rotary.data_ptr(),) + self._q_rotary, None)
            kernel.launch(bound, operands, ListWork(lists, shares, partials))
        else:
            work = ListWork((indices, counts, *sizes), shares, Partials(scratch, scratch[rows * columns :], None))
            stored = cast(torch.dtype, self._shape.kv_dtype)
            k = operands[1].view(stored)  # later calls are given as they come, as only addresses count
            v = operands[2].view(k.dtype)[..., : self._shape.value_dim]
            kernel.first_launch((operands[0], k, v, *operands[3:]), options, work, q_rotary)
