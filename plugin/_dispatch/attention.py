"""What all attention calls share: their outputs, and the launch of a chosen kernel."""

import functools
import importlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.autograd.graph import increment_version
from triton import OutOfResources

from weft_attn._arguments import memory
from weft_attn._arguments.options import Options, features
from weft_attn._base import settings
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._dispatch import problems
from weft_attn._dispatch.prepared import PreparedCall
from weft_attn._heuristics.chooser import Choice, Fallback, refine
from weft_attn._heuristics.config import forced_launch
from weft_attn._heuristics.constraints import Constraints
from weft_attn.kernels.problem import Launch, Merge, Operands, Problem, Work
from weft_attn.kernels.runtime.buffers import addresses
from weft_attn.kernels.runtime.launch import CompileError
from weft_attn.kernels.sparse import ListWork
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.telemetry import _recorder

_log = logging.getLogger("weft_attn")
_failures: dict[tuple[str, Shape], str] = {}  # the Gluon kernels that did not compile for a shape, with the error


def constraints_of(shape: Shape, chip: Chip, options: Options) -> Constraints:
    """With the settings, and all of the options' features."""
    forced = None if options.config is None else forced_launch(options.config, shape, chip, options.batch_invariant)
    splits = options.num_splits or (None if options.batch_invariant else settings.num_splits())
    wanted, portable = features(options._replace(num_splits=splits)), settings.tier() == "portable"
    return Constraints(options.max_query_length, splits, options.batch_invariant, forced, portable, wanted)


def make_partials(arrivals: Tensor, config: LaunchConfig, value_columns: int) -> Partials:
    slots, rows = arrivals.shape[0], config.tiling.rows
    outputs = arrivals.new_empty(slots, rows, value_columns, dtype=config.partial_dtype)
    return Partials(outputs, arrivals.new_empty(slots, rows, 2, dtype=torch.float32), arrivals)


@functools.cache
def _load(module: str) -> Callable[..., Any]:
    try:
        return importlib.import_module(f"weft_attn.kernels.{module}").prepare
    except (ImportError, AttributeError, TypeError) as error:  # Gluon's names and signatures move between releases
        raise CompileError(repr(error)) from error


def report_fallback(phase: str, fallback: Fallback) -> None:
    if _recorder.count_fallback(fallback.reason) == 1:
        launch = {"sparse": "sparse call", "backward": "backward pass"}.get(phase, phase)
        _log.warning("Weft runs a %s on its slower portable kernel, because the Hopper kernel %s", launch, fallback.why)


class Kernel:
    """One launch of a prepared call. It is compiled at its first use, and each fallback is counted."""

    def __init__(self, choice: Choice, shape: Shape, chip: Chip, constraints: Constraints) -> None:
        self._choice, self._shape, self._chip, self._constraints = choice, shape, chip, constraints
        self.launch: Launch | None = None  # of every call after the first
        self.runs = 1  # 0 if the next launch does its work

    def first_launch(
        self, operands: Operands, options: Options, work: Work | ListWork, q_rotary: Tensor | None = None
    ) -> Merge | None:
        """Only a failure to import or compile turns a Hopper kernel off. Any other error is the caller's."""
        shape, chip, name = self._shape, self._chip, (self._choice.kernel.module, self._shape)
        problem = problems.attention(operands, shape, chip, options, q_rotary)
        kernel, config, fallback = refine(self._choice, shape, chip, self._constraints, problem, _failures.get(name))
        timer = addresses(_recorder.timer(problem.q.base.device, kernel.phase, kernel.tier))
        try:
            self.runs = int(not (fallback and self._choice.kernel.optional))
            launch = _load(kernel.module)(problem, config, chip.processors, timer)
            if fallback:
                launch = functools.partial(self._fall_back, fallback, launch)
            merge, self.launch = launch(problem, operands, work), launch
            return merge
        except (CompileError, OutOfResources) as error:
            if kernel.tier == "portable":
                raise
            _failures[name] = str(error)
            return self.first_launch(operands, options, work, q_rotary)

    def _fall_back(self, fallback: Fallback, launch: Launch, *arguments: Any) -> None:
        if self.runs:
            launch(*arguments)
        report_fallback(self._choice.kernel.phase, fallback)


class AttentionCall(PreparedCall):
    run: Callable[..., None]  # it takes the bound problem, the operands, the options and the call's index tensors
    _axes: Callable[[Any], Any] | None = None  # see `problems.binder`

    def __init__(self, problem: Problem, shape: Shape, options: Options) -> None:
        """Of its first call. `out` and the log-sum-exp may be on the meta device."""
        super().__init__(problem.q.base.device)
        tensors = [name for name, value in options._asdict().items() if problems.holds_tensors(value)]
        self._tensors = [name for name in tensors if name != "out"]
        self._options = options._replace(**dict.fromkeys(tensors, cast(Any, None)))
        out = problem.result.out.base
        self._size, self._strides, self._dtype = tuple(out.shape[1:]), out.stride(), out.dtype
        self._empty = getattr(guards, f"_empty_strided_{self.device.type}")  # Inductor's, which skips the dispatcher
        self._bind = problems.binder(problem, shape)

    def launch(self, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Any], *layout: Tensor) -> Any:
        """`given` holds the options as the caller gave them."""
        options, tensors, out, lse = self._options, {}, given.get("out"), None
        if self._tensors:
            options = options._replace(**(tensors := {name: given[name] for name in self._tensors}))
        if out is None:
            out = self._empty((q.shape[0],) + self._size, self._strides, self._dtype)
        else:
            memory.check_attention(q, k, v, out, tensors)
            increment_version(out)  # a backward pass that has saved it must find that it has changed
        if options.return_lse:
            lse = q.new_empty(*out.shape[:-1], dtype=torch.float32)
        operands = q, k, v, out, lse
        self.run(self._bind(operands, options, self._axes), operands, options, layout)
        return out if lse is None else (out, lse)
