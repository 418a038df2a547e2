"""`weft-attn compare` in transformers. Most tests run both trials in this process, which saves two starts of Python."""

import json
import math
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from weft_attn._base.shape import make_shape
from weft_attn._heuristics.schedules import min_saved_keys
from weft_attn.integrations.cli._compare import command, worker
from weft_attn.integrations.cli._compare.comparison import compare
from weft_attn.integrations.cli._compare.trial import Kernel, Outcome, Reply, Scores, Trial
from weft_attn.integrations.cli._doctor.model_kernels import H100
from weft_attn.integrations.cli._main import main

from .helpers import break_kernels, save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def prompts(tmp_path):
    def write(*lines):
        path = tmp_path / "prompts.jsonl"
        path.write_text("\n".join(map(json.dumps, lines)))
        return f"--prompts={path}"

    return write


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(command, "_run", worker.measure)


def test_as_a_user_runs_it(model, prompts, monkeypatch, capfd):
    monkeypatch.setenv("WEFT_VERIFY", "1")
    monkeypatch.setenv("WEFT_METRICS", "0")
    assert main(["compare", model, "--against", " SDPA", prompts("[/w3] [/w20] [/w9]", [7]), "--max-tokens=2"]) == 0
    output = capfd.readouterr()
    assert re.search(r"1: decode +\S+ +\S+ / \S+ +\S+ / \S+ +\d+% +none", output.out)
    assert re.search(r"decode +portable +[1-9]", output.out)
    assert re.search(r"Time between tokens +[\d.]+ [µm]?s +[\d.]+ [µm]?s +[\d.]+", output.out)
    assert "Weft agrees with sdpa" in output.out
    assert "WEFT_VERIFY: checking" in output.err and "differs" not in output.err


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_broken_kernel_fails_in_its_own_phase(phase, model, in_process, monkeypatch, capsys):
    break_kernels(monkeypatch, lambda problem: (problem.q.base.shape[1] == 1) == (phase == "decode"))
    monkeypatch.setattr(worker, "_BUILT_IN_LENGTHS", {"cpu": (20,), "cuda": (20,)})
    monkeypatch.setattr(worker, "logbook", lambda entries: " ".join(f"[/w{word}]" for word in range(3, 40)))
    assert main(["compare", model, "--against=eager", "--max-tokens=3", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    (prompt,) = report["prompts"]
    assert not report["passed"] and prompt["prompt_tokens"] == 20
    assert prompt[f"{phase}_error"]["mean"] > 10 * prompt[f"{phase}_error"]["tolerance"]
    assert phase == "prefill" or prompt["prefill_error"]["max"] < prompt["prefill_error"]["tolerance"]


def test_the_built_in_prompts_fit_the_model(model):
    trial = Trial("transformers", "eager", model, "float32", "cuda", [], None, new_tokens=8)
    engine = worker._open(replace(trial, device="cpu"))
    assert list(map(len, worker._tokenize(trial, engine))) == [50, 120]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([[3], [5, 64]], [], "prompt 2 has the token 64, but the model's go from 0 to 63"),
        ([[3], ""], [], "prompt 2 has no tokens"),
        ([[3] * 127], ["--max-tokens=2"], "the 127 tokens of prompt 1 and an answer of 2 do not fit"),
        ([[3]], ["--max-tokens=128"], "--max-tokens leaves no room"),
        ([[3]], ["--", "--enforce-eager"], "the flags after -- are for vLLM"),
        ([[3]], ["--against=Weft"], "the backend to compare Weft with"),
    ],
)
def test_mistakes(lines, options, message, model, prompts, in_process, capsys):
    assert main(["compare", model, "--against=eager", prompts(*lines), *options]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_with_no_model(tmp_path, in_process, capsys):
    assert main(["--json", "compare", str(tmp_path), "--against=eager"]) == 2
    assert f"cannot run {tmp_path} with eager" in json.loads(capsys.readouterr().out)["message"]


def test_a_model_that_bypasses_weft_is_no_success(tmp_path, prompts, in_process, capsys):
    assert main(["compare", save_model(tmp_path, "bloom"), "--against=eager", prompts([3, 4]), "--max-tokens=2"]) == 2
    assert "Weft would not run" in capsys.readouterr().err


def test_a_model_that_ignores_its_attention_is_no_success(tmp_path, prompts, in_process, capsys):
    model, file = save_model(tmp_path), tmp_path / "model.safetensors"
    weights = {name: value * (1e-8 if "o_proj" in name else 1) for name, value in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    assert main(["compare", model, "--against=eager", prompts([3, 4, 5]), "--max-tokens=2"]) == 2
    assert "cannot show wrong attention" in capsys.readouterr().err


def test_nudges_leave_the_weights_as_they_were(model):
    saved = load_file(f"{model}/model.safetensors")
    before = {name: value.clone() for name, value in saved.items()}
    engine = worker._open(Trial("transformers", "eager", model, "float32", "cpu", [], None, 2))
    first, nudged = worker._score(engine, [[3, 4, 5, 6]], 2), worker._score_nudged(engine, [[3, 4, 5, 6]], 2, 1)
    assert worker._score(engine, [[3, 4, 5, 6]], 2) == first != nudged
    engine.apply(worker.nudge, 1)
    torch.testing.assert_close(load_file(f"{model}/model.safetensors"), before, rtol=0, atol=0)


def test_without_vllm(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["compare", "some/model", "--against=FLASH_ATTN"]) == 2
    assert "--against FLASH_ATTN needs vllm" in capsys.readouterr().err


DECODES = [Kernel("decode", "portable", 2, 0)]


def outcome(replies, prefills, decodes, kernels=DECODES, cache_tokens=None):
    return Outcome("bfloat16", cache_tokens, replies, kernels, [Scores(prefills, decodes, [])])


def test_the_figures_of_a_known_difference():
    same, certain = Reply([1], [5, 6, 7], [3.0, 4.0, 5.0]), [-1.0, -math.inf, -1.0]
    theirs, ours = Reply([1, 2, 3], [5, 6, 7], [1.0, 1.5, 2.0]), Reply([1, 2, 3], [5, 8, 9], [2.0, 4.0, 6.0])
    outcomes = (
        outcome([same, theirs], [[], [-1.0, -2.0]], [certain, [-1.0, -1.0, -1.0]], cache_tokens=100),
        outcome([same, ours], [[], [-1.5, -1.0]], [certain, [-1.0, -1.0, -1.75]], cache_tokens=90),
    )
    result = compare(("A", "WEFT"), *outcomes, 0.2)
    first, second = result.prompts
    assert (first.decode_error.max, first.first_differing_token, second.first_differing_token) == (0, None, 2)
    assert [(error.mean, error.max) for error in (second.prefill_error, second.decode_error)] == [
        (0.75, 1),
        (0.25, 0.75),
    ]
    assert tuple(vars(result.against).values()) == ("A", 2.0, 0.75, 100)
    assert tuple(vars(result.weft).values()) == ("WEFT", 2.5, 1.5, 90)
    assert (result.error, result.tolerance, result.passed) == (0.75, 0.2, False)
    assert compare(("A", "WEFT"), *outcomes, 0.75).passed


def scripted(monkeypatch, logprob=-1.0, eager=(), weft=DECODES):
    reply = Reply([1], [5, 6], [1.0, 2.0])
    outcomes = {
        "eager": outcome([reply], [[]], [[-1.0, -1.0]], eager),
        "weft": outcome([reply], [[]], [[-1.0, logprob]], weft),
    }
    monkeypatch.setattr(command, "_run", lambda trial: outcomes[trial.backend])
    return main(["compare", "some/model", "--against=eager", "--tolerance=1e9", "--json"])


def test_nan_fails_and_the_json_stays_valid(monkeypatch, capsys):
    assert scripted(monkeypatch, math.nan) == 1
    assert json.loads(capsys.readouterr().out)["error"] is None


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ({"weft": []}, "Weft did not run"),
        ({"weft": [Kernel("write_cache", "portable", 2, 0)]}, "Weft did not run"),
        ({"eager": DECODES}, "compared with itself"),
    ],
)
def test_weft_must_run_on_its_side_alone(kernels, message, monkeypatch, capsys):
    assert scripted(monkeypatch, **kernels) == 2
    assert message in json.loads(capsys.readouterr().out)["message"]


def test_a_batch_quotes_every_page_of_a_prefix_that_is_worth_sharing():
    batches, prompt = [], list(range(4000))
    engine = SimpleNamespace(shares_prefixes=True, score_prompt=list)
    engine.score_answers = lambda *batch: batches.append(batch) or batch[1]
    assert set(worker._score(engine, [prompt[:50], prompt], 64).shared) == set(prompt)
    prefixes, _ = batches[-1]
    narrowest = make_shape(8, 1, 64, 64, torch.bfloat16, torch.float8_e4m3fn, 64)
    assert sum(len(prefix) - 128 for prefix in prefixes[1:]) > min_saved_keys(narrowest, H100)
