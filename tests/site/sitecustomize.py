"""Spares the tests, and each Python that they start, work that checks nothing. It imports no library itself."""

import atexit
import dataclasses
import functools
import gc
import os
import sys
from importlib.machinery import PathFinder

# By default the collector takes a third of the time of importing vLLM.
gc.set_threshold(100_000, 20, 100)
# An engine asks for a dozen full collections, of most of a second each, for the sake of a GPU's memory.
if "PYTEST_CURRENT_TEST" in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # started by a test, on a CPU
    gc.collect = lambda generation=2, collect=gc.collect: collect(min(generation, 1))
    atexit.register(gc.freeze)


def patch_language_once(interpreter):
    """Triton's interpreter patches its language anew at each call of a device function. Once a launch is enough."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:  # the module's imports decide what is patched
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **keywords):
        scopes.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def speed_up(interpreter):
    patch_language_once(interpreter)
    # It tests each integer operation for overflow, and drops the answer unless `debug` is on.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # It builds a table of all types for each look-up.
    look_up, cached = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: look_up(kind) if kind.scalar.is_ptr() else cached(kind.scalar)


class InterpreterFinder:
    NAME = "triton.runtime.interpreter"

    def find_spec(self, name, path, target=None):
        if name != self.NAME:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), speed_up(module))
        return spec


if InterpreterFinder.NAME in sys.modules:
    speed_up(sys.modules[InterpreterFinder.NAME])
else:
    sys.meta_path.insert(0, InterpreterFinder())
