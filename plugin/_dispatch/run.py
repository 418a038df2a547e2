"""Launches a chosen kernel. One that leaves a faster kernel is logged and counted."""

import functools
import importlib
import logging
from collections.abc import Callable

from triton import OutOfResources

from weft_attn._arguments.options import Options, features
from weft_attn._base import settings
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics.chooser import Choice, refine
from weft_attn._heuristics.config import forced_launch
from weft_attn._heuristics.constraints import Constraints
from weft_attn.kernels.problem import Problem, Work
from weft_attn.kernels.runtime.launch import CompileError
from weft_attn.telemetry import _recorder

_log = logging.getLogger("weft_attn")
_failures: dict[tuple[str, Shape], str] = {}  # the Gluon kernels that did not compile for a shape, with the error


def constraints_of(shape: Shape, chip: Chip, options: Options) -> Constraints:
    """With the settings, and all of the options' features."""
    forced = None if options.config is None else forced_launch(options.config, shape, chip, options.batch_invariant)
    splits = options.num_splits or (None if options.batch_invariant else settings.num_splits())
    wanted, portable = features(options._replace(num_splits=splits)), settings.tier() == "portable"
    return Constraints(options.max_query_length, splits, options.batch_invariant, forced, portable, wanted)


@functools.cache
def _load(module: str) -> Callable[..., None]:
    try:
        return importlib.import_module(f"weft_attn.kernels.{module}").launch
    except (ImportError, AttributeError, TypeError) as error:  # Gluon's names and signatures move between releases
        raise CompileError(repr(error)) from error


def run(choice: Choice, shape: Shape, chip: Chip, constraints: Constraints, problem: Problem, work: Work) -> None:
    """Only a failure to import or compile turns a Hopper kernel off. Any other error is the caller's."""
    failure = _failures.get((choice.kernel.module, shape))
    kernel, config, fallback = refine(choice, shape, chip, constraints, problem, failure)
    if fallback and _recorder.count_fallback(fallback.reason) == 1:
        message = "Weft runs a %s on its slower portable kernel, because the Hopper kernel %s"
        _log.warning(message, kernel.phase, fallback.why)
    timer = _recorder.timer(problem.q.base.device, kernel.phase, kernel.tier)
    try:
        _load(kernel.module)(problem, work, config, timer)
    except (CompileError, OutOfResources) as error:
        if kernel.tier == "portable":
            raise
        _failures[kernel.module, shape] = str(error)
        run(choice, shape, chip, constraints, problem, work)
