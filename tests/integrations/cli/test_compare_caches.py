"""`weft-attn compare --kv-cache-dtype`. Starting an engine is slow, so most tests script its outcome."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._compare import running
from weft_attn.integrations.cli._compare import worker as backend_worker
from weft_attn.integrations.cli._compare.caches import command, worker
from weft_attn.integrations.cli._compare.caches.outcome import Load, Outcome, Speed, Work
from weft_attn.integrations.cli._compare.trial import Kernel, Trial
from weft_attn.integrations.cli._main import main

from ..vllm import conftest  # noqa: F401  # gives vLLM a platform in this process
from .helpers import save_config, save_model

WORK = Work({"prompts": [[3, 4, 5]]}, Load(8, 7168))
DECODES = [Kernel("decode", "portable", 2, 0)]
BASELINE = Outcome(
    "bfloat16", WORK, 1000, [], [{"prompts": [-1.0, -3.0]}, {"prompts": [-1.0, -3.02]}], Speed(900, 200), DECODES
)
FP8 = replace(BASELINE, cache_tokens=2000, runs=[{"prompts": [-1.5, -2.7]}], speed=Speed(810, 300))


@pytest.mark.vllm
def test_as_a_user_runs_it(tmp_path, monkeypatch, capsys):
    """transformers, which scores by a prefill, checks the baseline's perplexity."""
    monkeypatch.setattr(running, "choose_device", lambda: "cpu")
    for name in "TRITON_INTERPRET", "HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS":
        monkeypatch.setenv(name, "1")
    model, tokens = save_model(tmp_path / "model", head_dim=32), list(range(3, 12))
    (prompts := tmp_path / "prompts.jsonl").write_text(str(tokens))
    words = "compare", model, "--kv-cache-dtype=INT8_per_token_head", f"--prompts={prompts}", "--max-tokens=2", "--json"
    assert main([*words, "--", "--max-num-seqs=4", "--max-model-len=24", "--kv-cache-memory-bytes=1000000"]) == 0
    report = json.loads(capsys.readouterr().out)
    baseline, (cache,) = report["baseline"], report["caches"]

    engine = backend_worker._open(Trial("transformers", "eager", model, "float32", "cpu", [], None, 2))
    expected = math.exp(-sum(engine.score_prompt(tokens)) / 8)
    assert baseline["loss"]["prompts"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert 0 < 100 * report["noise"]["prompts"]["mean_error"] < cache["loss"]["prompts"]["mean_error"] < 0.1
    assert cache["cache_tokens"] / baseline["cache_tokens"] == pytest.approx(4 * 32 / (32 + 4), rel=0.02)
    assert report["load"] == {"requests": 2, "prompt_tokens": 21}
    assert cache["prefill_tokens_per_second"] > 0 and cache["decode_tokens_per_second"] > 0


@pytest.fixture
def compare(monkeypatch, capsys):
    """Runs the command on scripted outcomes, by the name of the cache."""

    def run(*words, status=0, **outcomes):
        def run_trial(measure, trial, title):
            assert trial.backend == "WEFT"
            assert measure.keywords["work"] == (None if trial.kv_cache_dtype == "auto" else WORK)
            if isinstance(outcome := scripted.pop(trial.kv_cache_dtype), CommandError):
                raise outcome
            return outcome

        scripted = {"auto": BASELINE} | outcomes
        monkeypatch.setattr(command, "run_trial", run_trial)
        monkeypatch.setattr(command, "require", lambda *_: None)
        assert main(["compare", "some/model", *words]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in words else re.sub(r"\s+", " ", output.out + output.err)

    return run


def test_the_figures_of_a_known_difference(compare):
    report = compare("--kv-cache-dtype=fp8", "--json", fp8=FP8)
    (cache,) = report["caches"]
    assert report["passed"] and report["baseline"]["kv_cache_dtype"] == "bfloat16"
    assert report["noise"]["prompts"]["mean_error"] == pytest.approx(0.01)
    assert cache["loss"]["prompts"] == pytest.approx(
        {"tokens": 2, "perplexity": math.exp(2.1), "perplexity_change": math.exp(0.1) - 1}
        | {"standard_error": 0.4 * math.exp(0.1), "mean_error": 0.4, "max_error": 0.5}
    )


def test_the_table(compare):
    skipping = replace(FP8, unquantized_layers=["0", "1", "10", "9"], speed=Speed(810, None))
    shown = compare("--kv-cache-dtype=FP8, fp8-e5m2", "--kv-cache-dtype=fp8", fp8=FP8, fp8_e5m2=skipping)
    assert "prompts, 2 tokens bfloat16 7.389 rounding alone 7.463 +1.01%" in shown
    assert "fp8 8.166 +10.52% ± 44.21% 0.4 0.5" in shown
    assert "bfloat16 1,000 900 200 fp8 2,000 2.00 810 0.90 300 1.50 fp8_e5m2 2,000 2.00 810 0.90 The" in shown
    assert "8 requests at once, each of 7,168 tokens. A speed is missing" in shown
    assert "Under fp8_e5m2, vLLM leaves these layers unquantised: 0, 1, 9, 10." in shown


@pytest.mark.parametrize(("tolerance", "status", "verdict"), [(0.41, 0, "fp8 is within"), (0.39, 1, "fp8 is past")])
def test_a_tolerance_gives_a_verdict(tolerance, status, verdict, compare):
    assert verdict in compare("--kv-cache-dtype=fp8", f"--tolerance={tolerance}", status=status, fp8=FP8)


@pytest.mark.parametrize("logprob", [math.nan, -math.inf])
def test_what_is_not_finite_fails(logprob, compare):
    broken = replace(FP8, runs=[{"prompts": [-1.0, logprob]}] * 2)
    report = compare("--kv-cache-dtype=fp8", "--json", status=1, fp8=broken)
    assert not report["passed"] and report["caches"][0]["loss"]["prompts"]["perplexity"] is None
    assert "fp8 gives log-probabilities that are not finite" in compare("--kv-cache-dtype=fp8", status=1, fp8=broken)
    assert "even with a bfloat16 cache" in compare("--kv-cache-dtype=fp8", status=2, auto=broken)


@pytest.mark.parametrize(
    ("outcome", "message"), [(CommandError("no room"), "no room"), (replace(FP8, kernels=[]), "Weft did not run")]
)
def test_a_cache_that_cannot_run_costs_only_its_own_row(outcome, message, compare):
    report = compare("--kv-cache-dtype=fp8_e5m2,fp8", "--json", status=2, fp8_e5m2=outcome, fp8=FP8)
    assert [cache["kv_cache_dtype"] for cache in report["caches"]] == ["fp8"] and not report["passed"]
    assert report["message"].startswith(f"fp8_e5m2 did not run: {message}")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("fp8,INT8", "no KV cache dtype int8. Did you mean int8_per_token_head?"),
        ("fp8_e5m3", "Did you mean fp8_e"),
        ("q4_0", "no KV cache dtype q4_0. It takes fp8, "),
        ("BF16,fp8", "always runs, as the baseline: leave out bf16"),
    ],
)
def test_a_wrong_name_shows_before_anything_runs(names, message, compare):
    assert message in compare("--kv-cache-dtype", names, status=2, auto=CommandError("it ran"))


@pytest.mark.vllm
def test_the_names_are_those_that_the_backend_takes():
    from weft_attn.integrations.vllm._cache import FORMATS
    from weft_attn.integrations.vllm._refusals import SPARSE_CACHE_DTYPES

    assert set(command._QUANTIZED) == {*FORMATS, *SPARSE_CACHE_DTYPES} - {"auto", "bfloat16", "float16"}


def test_the_command_itself_loads_no_framework():
    loaded = "{'vllm', 'transformers', 'triton'} & set(sys.modules)"
    code = f"import sys, weft_attn.integrations.cli._compare.command; print({loaded})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_each_token_is_decoded_once_after_all_that_precede_it(monkeypatch):
    def score_answers(contexts, passages):
        assert len(contexts) <= 2 and max(map(len, passages)) <= 3
        assert all([*a, *b] == list(range(a[0], b[-1] + 1)) for a, b in zip(contexts, passages, strict=True))
        assert {context[0] for context in contexts} <= {10, 30}
        return passages

    monkeypatch.setattr(worker, "_PASSAGES_AT_ONCE", 2)
    texts = {"a": [list(range(10, 18)), [20], [30, 31]]}
    assert worker._score(SimpleNamespace(score_answers=score_answers), texts, 3) == {"a": [*range(11, 18), 31]}


def test_the_built_in_texts_fit_the_model():
    trial = Trial("vLLM", "WEFT", "some/model", "auto", "cuda", [], None, 64)
    engine = SimpleNamespace(max_length=4096, vocabulary=99, encode=lambda text: list(map(len, text.split())))
    lengths = {name: len(tokens) for name, (tokens,) in worker._tokenize(trial, engine).items()}
    assert lengths["logbook"] == 4032 and 2000 < lengths["prose"] < 4032
    with pytest.raises(CommandError, match="no token to score"):
        worker._tokenize(replace(trial, prompts=[[3], [4]]), engine)


@pytest.mark.parametrize(
    ("max_length", "capacity", "max_requests", "load"),
    [
        (131072, 10**7, 1024, Load(64, 8192)),
        (131072, 450_000, 1024, Load(43, 8192)),
        (8192, 10**7, 16, Load(16, 7168)),
        (8192, 8192, 1024, Load(1, 7168)),
    ],
)
def test_the_timed_batch_runs_at_once(max_length, capacity, max_requests, load):
    engine = SimpleNamespace(max_length=max_length, cache_tokens=lambda: capacity, max_requests=max_requests)
    assert worker._choose_load(engine, worker._LARGEST_LOAD["cuda"]) == load


@pytest.mark.parametrize(
    ("steps", "speed"),
    [
        ([(1, [1, 0]), (4, [2, 1]), (4.5, [3, 2]), (5, [4, 3])], Speed(7, 4)),
        ([(1, [1, 0]), (4, [2, 1])], Speed(7, None)),
        ([(1, [1, 0]), (4, [2, 0])], Speed(None, None)),
    ],
)
def test_only_the_steps_without_a_prefill_count_as_decode(steps, speed):
    engine = SimpleNamespace(answer_together=lambda *_: steps)
    assert worker._time(engine, replace(WORK, load=Load(2, 14)), 3) == speed


@pytest.mark.vllm
def test_the_baseline_is_unquantised_whatever_the_checkpoint_asks(tmp_path, monkeypatch):
    from weft_attn.integrations.vllm._cli.engine import Engine

    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setattr(
        "vllm.engine.arg_utils.resolve_kv_cache_dtype_string", lambda name, _: name.replace("auto", "fp8")
    )
    model, flags = save_config(tmp_path, "llama", architectures=["LlamaForCausalLM"]), ["--skip-tokenizer-init"]
    configs = (Engine(model, "WEFT", "float16", flags, False, cache)._config for cache in (None, "auto"))
    assert [config.cache_config.cache_dtype for config in configs] == ["fp8", "float16"]
    with pytest.raises(ValueError, match="name every cache before the --"):
        Engine(model, "WEFT", "float16", [*flags, "--kv-cache-dtype=fp8"], False, "auto")
