"""Compiling ahead of a warm-up, with Triton's real dispatch and thread pool around a mock compiler."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from batches import DEVICE
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon

import weft_attn
from weft_attn import Chip
from weft_attn._api import eager
from weft_attn._base import chip
from weft_attn._host.compiling import compile_ahead
from weft_attn._reference import verify
from weft_attn.kernels.runtime import launch

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="ROCm compiles one kernel at a time")


def _kernel(number, VARIANT: tl.constexpr):
    pass


@pytest.fixture
def compiler(monkeypatch):
    active = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=active))
    monkeypatch.setattr(triton.runtime.cache, "triton_key", lambda: "")  # it would hash Triton's library
    monkeypatch.setattr(triton.compiler, "compile", compiler := mock.Mock())
    return compiler


def test_variants_compile_at_one_time_and_once_and_launch_only_later(compiler, monkeypatch):
    monkeypatch.setattr(launch, "compile_listeners", [listener := mock.Mock()])
    launcher, both, built = launch.Launcher(gluon.jit(_kernel)), threading.Barrier(2, timeout=20), []

    def build(*arguments, **options):
        both.wait()
        built.append(kernel := mock.Mock())
        del kernel.result  # or Triton 3.6 takes it for a future
        return kernel

    def calls():
        for variant in "aba":
            launcher(1, 7, variant)

    compiler.side_effect = build
    compile_ahead(calls)
    assert [kernel.run.call_count for kernel in built] == [0, 0]
    for variant in "ab":
        launcher(1, 7, variant)
    assert [kernel.run.call_count for kernel in built] == [1, 1]
    assert compiler.call_count == listener.call_count == 2


@pytest.mark.parametrize(("error", "raised"), [(ValueError, launch.CompileError), (OSError, OSError)])
def test_a_failure_comes_again_at_the_launch(compiler, error, raised):
    launcher, compiler.side_effect = launch.Launcher(gluon.jit(_kernel)), error("no good")
    compile_ahead(lambda: launcher(1, 7, "a"))
    with pytest.raises(raised, match="no good"):
        launcher(1, 7, "a")


def test_a_dry_run_writes_nothing_and_keeps_no_prepared_call(monkeypatch):
    monkeypatch.setenv("WEFT_CHECK", "0")
    monkeypatch.setattr(chip, "_describe", lambda device: Chip("cuda", 80, 108, 166912))
    monkeypatch.setattr(triton.JITFunction, "run", lambda *arguments, **options: None)
    rows, cache = torch.ones(1, 1, 16, device=DEVICE), torch.zeros(2, 1, 16, 1, 16, device=DEVICE)
    slots = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    compile_ahead(lambda: weft_attn.write_cache(rows, rows, *cache, slots))
    assert not cache.any() and not eager.cache_writes


def test_a_dry_run_is_not_verified(monkeypatch):
    monkeypatch.setattr(verify, "enabled", lambda: True)
    monkeypatch.setattr(verify, "check", check := mock.Mock())
    monkeypatch.setattr(triton.JITFunction, "run", lambda *arguments, **options: None)
    q = torch.ones(1, 1, 1, 16, device=DEVICE)
    compile_ahead(lambda: weft_attn.attention(q, q, q))
    check.assert_not_called()
