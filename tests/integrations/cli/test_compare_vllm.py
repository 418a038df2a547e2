"""`compare`'s side of vLLM. Starting an engine is slow, so the command runs once, and transformers checks it."""

import json
from dataclasses import replace

import pytest
import torch

from weft_attn.integrations.cli._compare import command, running
from weft_attn.integrations.cli._compare.comparison import compare
from weft_attn.integrations.cli._compare.worker import measure
from weft_attn.integrations.cli._main import main

from ..vllm import conftest  # noqa: F401  # gives vLLM a platform in this process
from .helpers import save_config, save_model

pytestmark = pytest.mark.vllm

FLAGS = ["--enforce-eager", "--max-num-seqs=2", "--kv-cache-memory-bytes=1000000", "--port=1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), head_dim=32)  # the least that TRITON_ATTN takes


def test_against_auto_without_a_gpu(model, tmp_path, monkeypatch, capsys):
    trials, run = {}, command._run
    monkeypatch.setattr(running, "choose_device", lambda: "cpu")
    monkeypatch.setattr(command, "_run", lambda trial: trials.setdefault(trial.backend, (trial, run(trial)))[1])
    for name in "TRITON_INTERPRET", "HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS":
        monkeypatch.setenv(name, "1")
    (prompts := tmp_path / "prompts.jsonl").write_text(f'"[/w3] [/w20] [/w9]"\n{list(range(3, 23))}')
    assert (
        main(["compare", model, "--against=auto", f"--prompts={prompts}", "--max-tokens=2", "--json", "--", *FLAGS])
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert {"prefill", "decode", "write_cache"} <= {kernel["kernel"] for kernel in report["kernels"]}
    assert report["weft"]["cache_tokens"] > 0 and report["weft"]["time_between_tokens_seconds"] > 0
    assert all(prompt["prefill_error"]["noise"] > 0 for prompt in report["prompts"])

    trial, outcome = trials["WEFT"]
    expected = measure(replace(trial, framework="transformers", backend="eager"))
    result = compare(("eager", "WEFT"), expected, outcome, tolerance=1e-4)
    assert result.passed and [prompt.first_differing_token for prompt in result.prompts] == [None, None]


@pytest.mark.parametrize(
    ("backend", "flags", "message"),
    [
        ("FLASH", [], "FLASH_ATTN"),
        ("WEFT", ["--enforce-eagre"], "in vLLM's flags, unrecognized arguments: --enforce-eagre"),
        ("WEFT", ["--attention-backend", "WEFT"], "give it to --against"),
        ("WEFT", ["-dp", "2"], "leave out --data-parallel-size"),
        ("WEFT", ["stray"], "'stray' is not one of vLLM's flags"),
        ("WEFT", ["--load-format=ipc_cache"], "changes weights, which --load-format ipc_cache shares"),
    ],
)
def test_mistakes_show_before_an_engine_starts(backend, flags, message, model):
    from weft_attn.integrations.vllm._cli.engine import Engine

    with pytest.raises(ValueError, match=message):
        Engine(model, backend, "float32", flags, nudged=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine without a GPU")
def test_a_sparse_model_has_no_peer_without_a_gpu(tmp_path, monkeypatch):
    from weft_attn.integrations.vllm._cli.engine import Engine

    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    sparse = save_config(tmp_path, "deepseek_v32", architectures=["DeepseekV32ForCausalLM"])
    with pytest.raises(ValueError, match="backends for sparse attention all need a GPU"):
        Engine(sparse, "WEFT", "float32", ["--skip-tokenizer-init", "--max-model-len=64"], nudged=False)
