"""Kernels run on the GPU when there is one, and under Triton's interpreter otherwise."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

SITE = Path(__file__).with_name("site")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
runpy.run_path(SITE / "sitecustomize.py")

os.environ["WEFT_CHECK"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # without this, vLLM replaces Triton by a stub


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail without a GPU, instead of skipping what needs one")


def pytest_configure(config):
    if config.getoption("gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu is given, but torch finds no CUDA device")


def pytest_collection_modifyitems(items):
    """A file stays on one worker, so the longest has to start first."""
    items.sort(key=lambda item: item.path.name != "test_compile.py" or item.path.parent.name != "kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("needs vLLM")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _readiness_ends_with_its_test():
    """vLLM's warm-up marks the process as ready, after which each compilation logs a warning."""
    from weft_attn.telemetry import _recorder

    ready = _recorder._ready
    yield
    _recorder._ready = ready


@pytest.fixture(autouse=True)
def _no_prepared_calls_yet():
    """Tests patch what a prepared call has already read."""
    if eager := sys.modules.get("weft_attn._api.eager"):
        for calls in vars(eager).values():
            if isinstance(calls, eager.PreparedCalls):
                calls.clear()
    if backward := sys.modules.get("weft_attn._dispatch.backward"):
        backward._hopper_launches.clear()


@pytest.fixture(params=["portable", pytest.param("auto", marks=pytest.mark.hopper, id="hopper")])
def tier(request, monkeypatch):
    """Runs a test once for each tier of this machine. Gluon failing to compile must not pass as a fallback."""
    from weft_attn._dispatch import attention

    monkeypatch.setenv("WEFT_TIER", request.param)
    yield
    assert not attention._failures


@pytest.fixture
def plan_for_hopper(monkeypatch):
    """Calling it makes the interpreter plan for a Hopper chip, whose kernels then fall back to the portable one."""
    from triton.language.extra import cuda

    from weft_attn._base import chip
    from weft_attn._dispatch import attention
    from weft_attn.kernels.runtime.launch import CompileError

    load = attention._load

    def portable_only(module):
        if module.startswith("hopper"):
            raise CompileError("the interpreter has no Gluon")
        return load(module)

    def patch(sms):
        if torch.cuda.is_available():
            pytest.skip("a GPU has plans of its own")
        monkeypatch.setattr(chip, "_describe", lambda device: chip.Chip("cuda", 90, sms, 232448))
        monkeypatch.setattr(attention, "_load", portable_only)
        monkeypatch.setattr(attention, "_failures", {})
        for name in "gdc_wait", "gdc_launch_dependents":
            monkeypatch.setattr(cuda, name, lambda: None)
        monkeypatch.setattr("triton.language.inline_asm_elementwise", lambda *_, **__: None)

    return patch
