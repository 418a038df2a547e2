"""Starting a kernel at the least cost, on the host and on the device."""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from typing import Any, cast

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import driver

from weft_attn.kernels.runtime.buffers import Addresses
from weft_attn.kernels.runtime.timer import clock

_EXTRAS = "global_scratch_size", "profile_scratch_size", "gsan_enabled"
# Each is told the kernel's name and the seconds spent, when a launch had to compile it or load it from disk.
compile_listeners: list[Callable[[str, float], None]] = []
# Within `dry_run`: for each launcher and variant that it has yet to compile, the arguments and options of a launch.
_Wanted = dict[tuple["Launcher", Hashable], tuple[Any, ...]]
_wanted: ContextVar[_Wanted | None] = ContextVar("wanted", default=None)


class CompileError(RuntimeError):
    """This release of Triton cannot build a Gluon kernel."""


class Launcher:
    """Launches a kernel, and goes straight to the compiled code when it has met such arguments before.

    Triton's own dispatch takes longer than a small decode, mostly to compare every constant that the kernel names.
    """

    def __init__(self, kernel: triton.JITFunction) -> None:
        self._kernel = kernel
        self._variants: dict[Hashable, Any] = {}
        self._met: set[Any] = {None}  # the interpreter compiles nothing
        parameters = inspect.signature(kernel.fn).parameters.values()
        self._first_constant = [parameter.annotation for parameter in parameters].index(tl.constexpr)
        unspecialised = getattr(kernel, "kwargs", vars(kernel)).get("do_not_specialize") or ()  # interpreted, or not
        self._specialised = [parameter.name not in unspecialised for parameter in parameters]
        if isinstance(kernel, triton.JITFunction):
            kernel._call_hook = functools.partial(_with_configs_as_text, kernel._call_hook)

    def __call__(self, programs: int, *arguments: Any, dependent: bool = False, **options: int) -> Any:
        """A `dependent` launch (sm_90 and later) is set up while the kernel before it runs; see `begin_launch`.

        Returns the compiled kernel, if it would serve all arguments with these traits.
        """
        arguments = tuple(map(_as_triton_takes, arguments))
        values, constants = arguments[: self._first_constant], arguments[self._first_constant :]
        key = tuple(map(_traits, values, self._specialised)), constants, dependent, *options.items()
        options = {"enable_fp_fusion": True, **options, **({"launch_pdl": True} if dependent else {})}
        if (wanted := _wanted.get()) is not None:
            if key not in self._variants and isinstance(self._kernel, triton.JITFunction):
                wanted[self, key] = arguments, options
            return None
        if (compiled := self._variants.get(key)) is not None:
            compiled[programs, 1, 1](*arguments)
            return compiled
        start = time.perf_counter()
        if isinstance(self._kernel, triton.JITFunction) and self._kernel.is_gluon():
            self._compile(arguments, options)
        compiled = _awaited(self._kernel[(programs,)](*arguments, **options))
        if not torch.version.hip:  # there Triton also looks at the size of each tensor's storage
            self._variants[key] = compiled
        self._meet(compiled, time.perf_counter() - start)
        return self._variants.get(key)

    def prepare(self, **options: Any) -> Callable[..., None]:
        """A function of (programs, *arguments). After its first call it goes straight to Triton's launcher.

        So the caller has to see that the device and the arguments' traits stay as they were in that call.
        """
        run = stream = device = fixed = cast(Any, None)

        def launch(programs: int, *arguments: Any) -> None:
            nonlocal run, stream, device, fixed
            if run is not None:
                run(programs, 1, 1, stream(device), *fixed, arguments)
            elif (compiled := self(programs, *arguments, **options)) is not None:
                stream, device = driver.active.get_current_stream, driver.active.get_current_device()
                fixed, run = _launcher_of(compiled)

        return launch

    def _compile(self, arguments: tuple[Any, ...], options: dict[str, int]) -> None:
        """Apart from the launch, since both fail with errors of any type, and only this failure is sure to recur."""
        try:
            _awaited(self._kernel.run(*arguments, grid=None, warmup=True, **options))
        except (OSError, MemoryError):  # of the machine, such as a full disk
            raise
        except Exception as error:
            raise CompileError(_root_cause(error)) from error

    def _meet(self, compiled: Any, seconds: float) -> None:
        if compiled not in self._met:
            self._met.add(compiled)
            for listener in compile_listeners:
                listener(compiled.name.lstrip("_"), seconds)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """No launch in the block runs. At its end their kernels compile in parallel, and share the time taken.

    The threads only compile: they make no CUDA call, and end with the block. A kernel that fails here fails again at
    its first launch, whose caller knows whether to fall back.
    """
    wanted: _Wanted = {}
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)
    start, started = time.perf_counter(), []
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for (launcher, _), (arguments, options) in wanted.items():
            with contextlib.suppress(Exception):
                started.append((launcher, launcher._kernel.run(*arguments, grid=None, warmup=True, **options)))
    seconds = time.perf_counter() - start
    for launcher, kernel in started:
        with contextlib.suppress(Exception):
            launcher._meet(_awaited(kernel), seconds / len(started))


def in_dry_run() -> bool:
    return _wanted.get() is not None


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error in another for each function that it was compiling, which holds only the source."""
    return _root_cause(error.__cause__) if error.__cause__ else getattr(error, "error_message", None) or repr(error)


def _awaited(kernel: Any) -> Any:
    """Triton 3.8 leaves a failed compilation in its cache as a future, which raises only when it is asked."""
    return kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel


def _launcher_of(compiled: Any) -> tuple[tuple[Any, ...], Callable[..., None]]:
    """From Triton 3.7 on, a kernel without scratch memory or instruments can skip the launcher's Python part too."""
    run, function, metadata = compiled.run, compiled.function, (compiled.packed_metadata, None, None, None)  # no hooks
    if not hasattr(run, "arg_annotations") or any(getattr(run, name, 0) for name in _EXTRAS):
        return (function, *metadata), lambda *arguments: run(*arguments[:-1], *arguments[-1])
    flags, signature = (run.launch_cooperative_grid, run.launch_pdl), (run.arg_annotations, run.kernel_signature)
    return (function, *flags, *metadata, None, None, *signature), run.launch


def _as_triton_takes(value: Any) -> Any:
    """For a kernel's signature: tensors in place of addresses, and FP8 as bytes, which all chips can load."""
    if isinstance(value, Addresses):
        return value.tensors
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_as_triton_takes, value))
    if isinstance(value, torch.Tensor):
        return value.view(torch.uint8) if value.itemsize == 1 and value.is_floating_point() else value
    return replace(value, base=_as_triton_takes(value.base)) if hasattr(value, "block_shape") else value


def _with_configs_as_text(call_hook: Callable[..., Any], *arguments: Any) -> Any:
    """If a compile hook is set, as vLLM's is once it serves, Triton writes the constants as JSON, or else raises."""

    def as_text(constants: dict[Any, Any]) -> dict[Any, Any]:
        return {path: repr(value) if is_dataclass(value) else value for path, value in constants.items()}

    return call_hook(*(as_text(argument) if isinstance(argument, dict) else argument for argument in arguments))


def _traits(value: Any, specialised: bool = True) -> Hashable:
    """All that Triton compiles into a kernel of an argument."""
    if isinstance(value, bool):
        return bool
    if isinstance(value, int):
        if specialised and value == 1:
            return "one"
        return -(2**31) <= value < 2**31, specialised and value % 16 == 0
    if value is None:
        return None
    if isinstance(value, tuple):
        return tuple(map(_traits, value))
    if type(value) is tl.constexpr:
        return "constant", value.value
    if isinstance(value, float):
        return float
    if isinstance(value, torch.Tensor):
        return value.dtype, value.get_device(), specialised and value.data_ptr() % 16 == 0
    return value.base.dtype, *value.block_shape  # a tensor descriptor


@triton.jit
def begin_launch(DEPENDENT: tl.constexpr) -> tl.tensor:
    """Wait until earlier kernels' writes are visible, and return the time. It precedes every global access."""
    if DEPENDENT:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
    return clock()
