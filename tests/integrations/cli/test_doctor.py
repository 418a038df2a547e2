"""`weft-attn doctor`."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import weft_attn
from weft_attn.integrations.cli._doctor import installation, model_kernels, self_check
from weft_attn.integrations.cli._doctor.model_in_transformers import model_in_transformers
from weft_attn.integrations.cli._main import main

from .helpers import break_kernels, save_config


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs it in this process, without the slow import of vLLM, and gives the problems that it found."""
    monkeypatch.setattr(installation, "vllm_integration", list)
    monkeypatch.setattr(installation, "versions", list)

    def run(*arguments):
        status = main(["doctor", "--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert report.pop("passed") == (status == 0)
        problems = [finding for section in report.values() for finding in section if finding["status"] == "problem"]
        assert status == bool(problems) and all(finding["remedy"] for finding in problems)
        return {finding["subject"]: f"{finding['detail']} {finding['remedy']}" for finding in problems}

    return run


@pytest.mark.vllm
def test_as_a_user_runs_it(tmp_path):
    folder = save_config(tmp_path / "[red]", "llama", num_hidden_layers=2, architectures=["LlamaForCausalLM"])
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {"COLUMNS": "120"}
    command = [sys.executable, "-P", "-m", "weft_attn.integrations.cli", "doctor", folder, "--", "-tp", "2"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for line in (
        r"ok +torch +[\w.+]+, supported",
        r"ok +decode +matches the reference",
        r"ok +transformers +takes",
        r"ok +vLLM +takes --attention-backend WEFT",
        r"ok +transformers +2 layers: 32 heads of 128 on 32 KV",
        r"ok +vLLM +2 layers: 16 heads of 128 on 16 KV for each GPU",
        r"Found no problem",
    ):
        assert re.search(line, result.stdout)
    assert result.stdout.startswith("Versions") and "INFO" not in result.stdout


@pytest.mark.parametrize(
    ("kernel", "q_shape"), [("decode", (1, 4, 128)), ("MLA decode", (1, 4, 576)), ("sparse attention", (2, 4, 576))]
)
def test_a_broken_kernel(doctor, monkeypatch, kernel, q_shape):
    break_kernels(monkeypatch, lambda problem: problem.q.base.shape == q_shape)
    problems = doctor()
    assert list(problems) == [kernel] and "differs from the reference" in problems[kernel]


def test_a_kernel_that_raises(doctor, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(weft_attn, "write_cache", fail)
    assert "RuntimeError: Failed to find C compiler" in doctor()["Self-check"]


def test_every_bad_setting_is_named(doctor, monkeypatch):
    for name, value in {"WEFT_TIER": "fast", "WEFT_VERIFY": "often", "WEFT_SPLITS": "1"}.items():
        monkeypatch.setenv(name, value)
    problems = doctor()
    assert list(problems) == ["WEFT_TIER", "WEFT_VERIFY", "'WEFT_SPLITS'"]
    assert "did you mean WEFT_NUM_SPLITS?" in problems["'WEFT_SPLITS'"]


@pytest.mark.parametrize(
    ("name", "version", "allowed", "status"),
    [
        ("torch", "2.11.0+cu128", "0", "ok"),
        ("torch", "2.10.1", "0", "problem"),
        ("triton", None, "0", "problem"),
        ("transformers", None, "0", "note"),
        ("torch", "2.16.0", "0", "ok"),
        ("triton", "3.9.0", "0", "ok"),
        ("vllm", "0.35.0", "0", "ok"),
        ("vllm", "0.36.0", "0", "ok"),
        ("vllm", "0.99.0", "0", "problem"),
        ("vllm", "0.99.0", "1", "note"),
    ],
)
@pytest.mark.vllm
def test_versions(name, version, allowed, status, monkeypatch):
    real = installation.installed_version
    monkeypatch.setattr(installation, "installed_version", lambda asked: version if asked == name else real(asked))
    monkeypatch.setenv("WEFT_ALLOW_UNTESTED", allowed)
    (finding,) = (finding for finding in installation.versions() if finding.subject == name)
    assert finding.status == status
    assert status != "problem" or finding.remedy.startswith(f"pip install '{name}")


@pytest.mark.vllm
def test_a_plugin_list_without_weft(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    (finding,) = installation.vllm_integration()
    assert finding.status == "problem" and finding.remedy.startswith("Add weft")


def test_a_driver_that_torch_cannot_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(installation.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [finding.status for finding in installation.gpus()] == ["note"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [finding.status for finding in installation.gpus()] == ["problem"]


def test_each_gpu_is_judged(monkeypatch):
    def chip(device):
        if device.index:
            raise ValueError("Weft needs sm_80 or later")
        return model_kernels.H100

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="X", total_memory=2**33))
    monkeypatch.setattr(weft_attn.Chip, "of", chip)
    good, old = installation.gpus()
    assert (good.status, good.detail, old.status) == ("ok", "X, sm_90, 8 GiB", "problem")


def kernels(folder):
    with mock.patch.object(model_kernels, "has_gpu", lambda: False):
        return [found.detail for found in model_in_transformers(folder)][1:]


def test_each_kind_of_layer_gets_a_line(tmp_path, monkeypatch):
    folder = save_config(tmp_path, "gpt_oss", num_hidden_layers=3)
    assert kernels(folder) == [
        "2 layers: 64 heads of 64 on 8 KV, window of 128, sinks\nprefill: hopper; decode: portable",
        "1 layer: 64 heads of 64 on 8 KV, sinks\nprefill: hopper; decode: portable",
    ]
    monkeypatch.setenv("WEFT_TIER", "portable")
    assert "prefill: portable;" in kernels(folder)[0]


@pytest.mark.parametrize(
    ("family", "sizes", "expected"),
    [
        ("llama", {"num_hidden_layers": 1, "dtype": "float32"}, "prefill: portable (fallback reason: dtype)"),
        ("t5", {"num_layers": 1}, "position bias\nprefill: portable (fallback reason: options)"),
        ("glm_moe_dsa", {"num_hidden_layers": 1}, "top-k keys\nprefill: portable (fallback reason: options)"),
        ("llama", {"num_hidden_layers": 1, "head_dim": 256}, "prefill: hopper; decode: portable"),
        ("llama", {"num_hidden_layers": 1, "head_dim": 320}, "prefill: portable (fallback reason: head_size)"),
    ],
)
def test_layers_off_the_common_path(family, sizes, expected, tmp_path):
    assert expected in kernels(save_config(tmp_path, family, **sizes))[0]


@pytest.mark.parametrize(
    ("family", "sizes", "expected"),
    [
        ("llama", {"num_hidden_layers": 1, "head_dim": 1024}, "above the limit"),
        ("bloom", {}, "no layer attends through"),
        (None, {}, "cannot load"),
    ],
)
def test_a_model_that_weft_cannot_serve(family, sizes, expected, doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "self_check", lambda device: [])
    (problem,) = doctor(
        save_config(tmp_path, family, **sizes) if family else str(tmp_path), "--host=transformers"
    ).values()
    assert expected in problem


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--", "-tp", "2"], "need a MODEL"), (["m", "--host=transformers", "--", "-tp", "2"], "are for vLLM")],
)
def test_flags_that_nothing_would_read(words, message, capsys):
    assert main(["doctor", *words]) == 2
    assert message in capsys.readouterr().err
