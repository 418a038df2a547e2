"""Has transformers' continuous batching take Weft as it takes FlashAttention.

There is no public hook, so three internals are wrapped. Models with another attention implementation are not affected.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import transformers
from packaging.version import Version
from transformers.generation import continuous_batching

from weft_attn import telemetry
from weft_attn.integrations.transformers._batching.layers import has_page_table

_OLDEST = Version("5.25")
_SWITCH, _STEP, _RESOLVE = "switch_to_cb_friendly_attn", "_generation_step", "resolve_continuous_batching_config"
_RESOLVE_TAKES = {"config", "cb_config", "workload_hints", "device"}
_USUAL_CONTEXT = 8192

# The model of the manager that is being made. Its config is resolved next, by a function that is not told of it.
_model: ContextVar[Callable[[], Any]] = ContextVar("model")


def admit_to_continuous_batching() -> None:
    """If Weft cannot run there it refuses, or transformers would switch the model to FlashAttention."""
    if problem := release_problem():
        _refuse(problem)
    else:
        _keep_the_name(continuous_batching.ContinuousBatchingManager)
        _drain_at_each_step(continuous_batching.ContinuousBatchingManager)
        _configure(continuous_batching.continuous_api)


def release_problem() -> str | None:
    """Why continuous batching cannot run on Weft under the installed transformers."""
    release = transformers.__version__
    if Version(release) < _OLDEST:
        return f"continuous batching on Weft needs transformers {_OLDEST} or later, and this is {release}"
    resolve = getattr(getattr(continuous_batching, "continuous_api", None), _RESOLVE, None)
    manager = getattr(continuous_batching, "ContinuousBatchingManager", None)
    if missing := [name for name in (_SWITCH, _STEP) if not hasattr(manager, name)]:
        moved = missing[0]
    elif resolve is None or not _RESOLVE_TAKES <= inspect.signature(resolve).parameters.keys():
        moved = _RESOLVE
    else:
        return None
    return f"continuous batching on Weft needs `{moved}`, which transformers {release} has moved or changed"


def _refuse(problem: str) -> None:
    mixin: Any = transformers.ContinuousMixin
    start = mixin.init_continuous_batching

    @functools.wraps(start)
    def unless_weft(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation == "weft":
            raise NotImplementedError(problem)
        return start(model, *args, **kwargs)

    mixin.init_continuous_batching = unless_weft


def _keep_the_name(manager: type) -> None:
    """The manager would refuse the name, or replace it with FlashAttention's."""
    switch = getattr(manager, _SWITCH)

    @functools.wraps(switch)
    def unless_weft(self: object, model: Any, *args: Any, **kwargs: Any) -> None:
        _model.set(weakref.ref(model))
        if model.config._attn_implementation != "weft":
            switch(self, model, *args, **kwargs)

    setattr(manager, _SWITCH, unless_weft)


def _drain_at_each_step(manager: type) -> None:
    """A step that replays a graph makes no call of Weft, so nothing else would copy out the kernels' timings."""
    step = getattr(manager, _STEP)

    @functools.wraps(step)
    def draining(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.model.config._attn_implementation == "weft":
            telemetry.drain(self.model.device)
        return step(self, *args, **kwargs)

    setattr(manager, _STEP, draining)


def _configure(api: object) -> None:
    """transformers goes by the name, and keeps page tables, CUDA graphs and asynchronous batches for FlashAttention."""
    resolve = getattr(api, _RESOLVE)

    @functools.wraps(resolve)
    def as_for_flash(config: Any, cb_config: Any, workload_hints: Any, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation != "weft":
            return resolve(config, cb_config, workload_hints, *args, **kwargs)
        if kwargs["device"].type == "cuda":
            config = copy.deepcopy(config)
            config._attn_implementation = "flash"  # with no version, for which transformers would load the library
        without_table = copy.copy(cb_config)
        without_table.max_blocks_per_request = 0
        resolved = resolve(config, without_table, workload_hints, *args, **kwargs)
        if (width := _table_width(config, cb_config, workload_hints)) and has_page_table(_model.get()()):
            resolved.max_blocks_per_request = width
        return resolved

    setattr(api, _RESOLVE, as_for_flash)


def _table_width(config: Any, cb_config: Any, hints: Any) -> int:
    """The pages of the longest request, and one more: warm-up decodes the token after a full page."""
    if cb_config.max_blocks_per_request is not None:
        return cb_config.max_blocks_per_request
    longest = hints and hints.max_prompt_length + hints.max_generated_length
    longest = longest or getattr(config, "max_position_embeddings", _USUAL_CONTEXT)
    return -(-longest // cb_config.page_size) + 1
