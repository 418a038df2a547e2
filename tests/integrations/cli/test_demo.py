"""`weft-attn demo`, on a tiny model in a folder and once on the real one."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from weft_attn import telemetry
from weft_attn.integrations.cli import _device
from weft_attn.integrations.cli._main import main
from weft_attn.integrations.transformers import _attention
from weft_attn.telemetry import Snapshot

from .helpers import save_model

LATENCY_ROW = r"\w+ +[\d,]+ +[\d.]+ [µm]?s +[\d.]+ [µm]?s"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def run_demo(*arguments, status=0, **settings):
    """As a user runs it: in a new process, with none of the tests' settings."""
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "WEFT_CHECK")}
    command = [sys.executable, "-P", "-m", "weft_attn.integrations.cli", "demo", *arguments]
    result = subprocess.run(command, env=environment | settings, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    assert ("tokens equal eager attention's" in result.stdout) == (status == 0)
    return result


@pytest.mark.hub
def test_the_default_model_answers(no_interpreter, capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "Answer: The capital of France is Paris" in output and "tokens equal eager attention's" in output


def test_a_folder_with_no_chat_template(model):
    result = run_demo("--model", model, "--prompt", "[/w3] :smile: \x1b[2J [/w9]" + " [/w5]" * 20)
    assert r"Prompt: [/w3] :smile: \x1b[2J [/w9]" in result.stdout
    assert re.search(r"Answer: \[/w\d+\]", result.stdout)
    assert re.search(f"prefill +{LATENCY_ROW}", result.stdout)
    assert re.search(f"decode +{LATENCY_ROW}", result.stdout)
    assert "reference" not in result.stdout
    assert ("Triton's interpreter" in result.stdout) != torch.cuda.is_available()
    assert "token 1 of at most" in result.stderr


def test_with_metrics_off_there_is_no_table(model):
    assert "not recorded" in run_demo("--model", model, WEFT_METRICS="0").stdout


def test_wrong_attention_fails_the_demo(model, monkeypatch, capsys):
    attention = _attention.attention_by_head
    monkeypatch.setattr(_attention, "attention_by_head", lambda q, k, v, options: attention(q, -k, v, options))
    assert main(["demo", "--model", model, "--prompt", "[/w3] [/w20] [/w9] [/w41]", "--json"]) == 1
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert f"Token {report['first_differing_token']} differs" in output.err
    assert not report["passed"] and report["answer"] != report["eager_answer"]
    assert "decode" in [row["kernel"] for row in report["kernels"]]


def test_a_model_that_bypasses_weft_is_no_success(tmp_path, monkeypatch, capsys):
    telemetry.flush()
    snapshot, before = telemetry.snapshot, telemetry.snapshot().activity  # of earlier tests
    monkeypatch.setattr(telemetry, "snapshot", lambda: Snapshot() if snapshot().activity == before else snapshot())
    assert main(["demo", "--model", save_model(tmp_path, "bloom")]) == 2
    assert "no Weft kernel ran" in capsys.readouterr().err


def test_a_bad_setting():
    assert "weft-attn: error: WEFT_METRICS must be" in run_demo(status=2, WEFT_METRICS="maybe").stderr


def test_a_missing_folder(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path / "absent")]) == 2
    assert "there is no folder" in capsys.readouterr().err


def test_a_folder_with_no_model(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert f"weft-attn: error: cannot load {tmp_path}" in capsys.readouterr().err


def test_a_model_that_does_not_continue_text(tmp_path, capsys):
    assert main(["demo", "--model", save_model(tmp_path, "t5")]) == 2
    assert "AutoModelForCausalLM" in capsys.readouterr().err


def test_a_prompt_too_long_once_in_its_chat_template(tmp_path, capsys):
    folder = save_model(tmp_path, chat_template="{{ '[/w5] ' * 200 }}{{ messages[0].content }}")
    assert main(["demo", "--model", folder, "--prompt", "[/w3]"]) == 2
    assert "the prompt's 201 tokens" in capsys.readouterr().err


def test_without_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["demo"]) == 2
    assert ".[transformers]" in capsys.readouterr().err


def test_an_interpreter_that_numpy_breaks(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(_device, "version", {"triton": "3.6.0"}.get)
    monkeypatch.setattr("numpy.__version__", "2.4.1")
    assert main(["demo"]) == 2
    assert "numpy<2.4" in capsys.readouterr().err
