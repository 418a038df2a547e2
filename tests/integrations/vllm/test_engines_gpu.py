"""Whole engines on a GPU, under CUDA graphs and with seeded weights. Select with `-m engines`; `-s` shows figures.

A built-in backend is made to decode the tokens that Weft generated, so a near-tie cannot send the two down different
paths. Rounding sets the tolerance: twice the built-in's own distance from the same model in float32. Prefill and decode
round differently, as where only a decode's queries are FP8, so each is held to the built-in's same phase.
"""

import json
import math
import subprocess
import sys

import pytest
import torch

from .conftest import random_prompts
from .vision_model import SeededVisionModel

pytestmark = [pytest.mark.engines, pytest.mark.hopper, pytest.mark.vllm]

LONG = 128 * 1024
SIZE = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 1024, "max_position_embeddings": LONG + 64}
GROUPED = {**SIZE, "num_attention_heads": 8, "num_key_value_heads": 2}
WINDOWED = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {**SIZE, "first_k_dense_replace": 2, "q_lora_rank": 256}  # the other sizes default to DeepSeek-V3's
EXPERTS = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 256}  # of an MTP layer
SPARSE = {**LATENT, **EXPERTS, "hidden_size": 2048, "q_lora_rank": 1536, "num_nextn_predict_layers": 1}
MODELS = {
    "llama": ("llama", GROUPED),
    # Llama's shape in vLLM's own code. transformers' rotary angles come from a product that invariant mode rounds.
    "mistral": ("mistral", {**GROUPED, "sliding_window": None}),
    # Every expert is active, so that rounding cannot change the routing.
    "gpt-oss": ("gpt_oss", {**GROUPED, **WINDOWED, "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4}),
    "gemma": ("gemma2", {**GROUPED, **WINDOWED, "head_dim": 256, "attn_logit_softcapping": 5.0}),
    "deepseek": ("deepseek_v3", {**LATENT, "num_attention_heads": 16, "num_key_value_heads": 16}),
    "deepseek, 128 heads": ("deepseek_v3", {**LATENT, "num_attention_heads": 128, "num_key_value_heads": 128}),
    "sparse": ("deepseek_v32", {**SPARSE, "num_attention_heads": 16, "num_key_value_heads": 16}),
}
GRAPHS = {"prefill_cudagraph_capture_token_sizes": [64, 256], "decode_cudagraph_capture_request_sizes": [1, 4, 16]}
DEFAULTS = {"attention_backend": "WEFT", "dtype": "bfloat16", "skip_tokenizer_init": True}
SMALL = {
    "max_model_len": 4096,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 512,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 1 << 28,
    "compilation_config": GRAPHS,
}
PROMPTS = random_prompts(2, 15, 64, 65, 200, 511, 777, 2049, 3100)
NEW_TOKENS = 48
FP8 = {"kv_cache_dtype": "fp8"}
DS_MLA = {"kv_cache_dtype": "fp8_ds_mla"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@pytest.fixture(scope="module")
def models(make_model):
    class Models(dict):
        def __missing__(self, name):
            model_type, shape = MODELS[name]
            return self.setdefault(name, make_model(model_type, torch.bfloat16, **shape))

    return Models()


@pytest.fixture(scope="module")
def engines(start_engines):
    return start_engines(WEFT_CHECK="0")


def small(model, **changes):
    return DEFAULTS | SMALL | {"model": model.folder} | changes


@pytest.mark.parametrize(
    ("name", "built_in", "shared", "ours"),
    [
        pytest.param("llama", "FLASH_ATTN", {}, {}, id="llama"),
        pytest.param("llama", "FLASH_ATTN", {}, {"compilation_config": GRAPHS | {"cudagraph_mode": "FULL"}}, id="full"),
        pytest.param("llama", "FLASH_ATTN", {}, {"speculative_config": NGRAM}, id="n-gram"),
        pytest.param("llama", "FLASH_ATTN", FP8, {}, id="fp8"),
        pytest.param("llama", "TRITON_ATTN", {"kv_cache_dtype": "int8_per_token_head"}, {}, id="int8"),
        pytest.param("gpt-oss", "FLASH_ATTN", {}, {}, id="gpt-oss"),
        pytest.param("gemma", "FLASH_ATTN", {}, {}, id="gemma"),
        pytest.param("deepseek", "FLASH_ATTN_MLA", {}, {}, id="deepseek"),
        pytest.param("deepseek, 128 heads", "FLASH_ATTN_MLA", {}, {}, id="deepseek, 128 heads"),
        pytest.param("deepseek", "FLASH_ATTN_MLA", {}, {"speculative_config": NGRAM}, id="deepseek n-gram"),
        pytest.param("deepseek", "FLASHMLA", FP8, {}, id="deepseek fp8"),
        pytest.param("deepseek, 128 heads", "FLASHMLA", FP8, {}, id="deepseek fp8, 128 heads"),
        pytest.param("sparse", "FLASH_ATTN_MLA_SPARSE", {}, {}, id="sparse"),
        pytest.param("sparse", "FLASH_ATTN_MLA_SPARSE", {}, {"speculative_config": NGRAM}, id="sparse n-gram"),
        pytest.param("sparse", "FLASHMLA_SPARSE", FP8, {}, id="sparse fp8"),
        pytest.param("sparse", "FLASHMLA_SPARSE", DS_MLA, {}, id="sparse fp8_ds_mla"),
    ],
)
def test_logprobs_match_a_built_in_backend(engines, models, name, built_in, shared, ours):
    model = models[name]
    result = engines.run(small(model, **shared, **ours), "generate", PROMPTS, NEW_TOKENS)
    assert "Graph capturing finished" in result.log
    if "speculative_config" in ours:
        assert result.counters["vllm:spec_decode_num_draft_tokens"] > 0
    assert_as_close_as(built_in, engines, model, result.output, shared)


@pytest.mark.parametrize("ours", [{}, {"speculative_config": NGRAM}], ids=["plain", "n-gram"])
def test_a_sparse_model_where_deep_gemm_finds_no_nvcc(engines, models, tmp_path, ours):
    engine = small(models["sparse"], **ours)
    result = engines.run(engine, "generate", PROMPTS, NEW_TOKENS, CUDA_HOME=str(tmp_path / "absent"))
    assert "Weft's indexer takes the place" in result.log and "Graph capturing finished" in result.log
    assert_as_close_as("FLASH_ATTN_MLA_SPARSE", engines, models["sparse"], result.output, {})


def test_compare_judges_a_sparse_model(models, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(map(json.dumps, random_prompts(300, 3100))))
    command = [sys.executable, "-m", "weft_attn.integrations.cli", "compare", models["sparse"].folder, "--json"]
    flags = "--skip-tokenizer-init --enforce-eager --max-model-len=4096 --gpu-memory-utilization=0.05"
    command += ["--against=auto", "--max-tokens=16", f"--prompts={prompts}", "--", *flags.split()]
    run = subprocess.run([*command, f"--kv-cache-memory-bytes={1 << 28}"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert ("sparse", "hopper") in {(each["kernel"], each["tier"]) for each in json.loads(run.stdout)["kernels"]}


def test_mla_contexts_that_outgrow_one_chunk(engines, models):
    """Four prefills advance together. Halfway through, their contexts pass the 8k tokens that one pass takes here."""
    model, together = models["deepseek"], {"max_num_batched_tokens": 1024, "long_prefill_token_threshold": 256}
    result = engines.run(small(model, **together), "generate", random_prompts(3500, 3650, 3800, 4000), NEW_TOKENS)
    assert_as_close_as("FLASH_ATTN_MLA", engines, model, result.output, {})


def assert_as_close_as(built_in, engines, model, requests, arguments):
    texts = [request["tokens"] for request in requests]
    prompts, answers = [text[:-NEW_TOKENS] for text in texts], [text[-NEW_TOKENS:] for text in texts]
    engine = small(model, attention_backend=built_in, enable_trace_replay=True, **arguments)
    other = torch.cat([torch.tensor(scores) for scores in engines.run(engine, "replay", prompts, answers).output])
    weft = torch.cat([torch.tensor(request["logprobs"]) for request in requests])
    model.model.cuda()
    exact = torch.cat([model.score(text) for text in texts])
    model.model.cpu()
    torch.cuda.empty_cache()
    decoded = torch.cat([torch.arange(1, len(text)) > len(text) - NEW_TOKENS for text in texts])

    weft_error, other_error, gap = (weft - exact).abs(), (other - exact).abs(), (weft - other).abs()
    phases = {"prefill": ~decoded, "decode": decoded}
    for name, phase in phases.items():
        errors = f"WEFT {weft_error[phase].mean():.4f}, {built_in} {other_error[phase].mean():.4f}"
        print(f"\n{name}: mean error against float32: {errors}; between them {gap[phase].mean():.4f}", end="")
    assert other_error.mean() < 0.25 * exact.std(), "the yardstick itself is off"
    assert weft_error.max() <= 2 * other_error.max()
    for phase in phases.values():
        assert weft_error[phase].mean() <= 2 * other_error[phase].mean()
        assert gap[phase].mean() <= 2 * other_error[phase].mean()


def test_a_vision_encoder_runs_on_weft_and_matches_vllms_own_choice(engines, tmp_path):
    model = SeededVisionModel(tmp_path, torch.bfloat16)
    prompts = model.make_prompts([(64, 64)], [(320, 480), (96, 128)], [(800, 640)], [(224, 224)])
    arguments = small(model, skip_tokenizer_init=False, limit_mm_per_prompt={"image": 2, "video": 0})
    ours, theirs = (
        engines.run(arguments | {"attention_backend": backend}, "score_with_images", prompts).output
        for backend in ("WEFT", None)
    )
    model.model.cuda()
    tokens, exact, encoder_flops = zip(*map(model.score, prompts), strict=True)
    model.model.cpu()
    weft, other = (torch.cat([*map(torch.tensor, each["logprobs"])]) for each in (ours, theirs))
    assert ours["tokens"] == theirs["tokens"] == list(tokens)
    exact, flops = torch.cat(exact), ours["prefill_flops"] / sum(encoder_flops)
    weft_error, other_error, gap = (weft - exact).abs(), (other - exact).abs(), (weft - other).abs()
    errors = f"WEFT {weft_error.mean():.4f}, vLLM's choice {other_error.mean():.4f}; between them {gap.mean():.4f}"
    print(f"\nmean error against float32: {errors}. Weft's prefill FLOPs are {flops:.3f} times the encoder's")

    assert ours["layers"] == [4, 4] and theirs["prefill_flops"] == 0
    assert 0.5 < flops < 1.1  # the language model's alone are under 0.1, and a sample may be dropped
    assert ours["ready"] and not ours["late"] and not ours["fallbacks"]
    assert other_error.mean() < 0.25 * exact.std(), "the yardstick itself is off"
    assert weft_error.max() <= 2 * other_error.max()
    assert max(weft_error.mean(), gap.mean()) <= 2 * other_error.mean()


@pytest.mark.parametrize(("name", "built_in"), [("mistral", "FLASH_ATTN"), ("deepseek", "FLASH_ATTN_MLA")])
def test_batch_invariant_mode_gives_equal_bits(engines, models, name, built_in):
    scenario = "alone_and_under_load", PROMPTS, NEW_TOKENS
    alone, loaded = engines.run(small(models[name]), *scenario, VLLM_BATCH_INVARIANT="1").output
    assert alone == loaded
    assert_as_close_as(built_in, engines, models[name], [loaded], {})


def test_a_draft_model_is_accepted_as_often_as_under_flash_attn(engines, models):
    """The model drafts for itself, so only rounding, or a plan that lags behind the drafter, rejects a token."""
    llama, rates = models["llama"], {}
    speculation = {"method": "draft_model", "model": llama.folder, "num_speculative_tokens": 4}
    for backend in "WEFT", "FLASH_ATTN":
        engine = small(llama, attention_backend=backend, speculative_config=speculation)
        counters = engines.run(engine, "generate", random_prompts(*range(5, 325, 5)), 256, False).counters
        rates[backend] = (
            counters["vllm:spec_decode_num_accepted_tokens"] / counters["vllm:spec_decode_num_draft_tokens"]
        )
    print(f"\nacceptance: {rates}")
    assert rates["FLASH_ATTN"] > 0.5
    assert rates["WEFT"] == pytest.approx(rates["FLASH_ATTN"], abs=0.02)


def test_sleep_and_a_reload_change_nothing(engines, models):
    engine = small(models["llama"], enable_sleep_mode=True)
    before, after = engines.run(engine, "before_and_after_sleep", PROMPTS[-1:], NEW_TOKENS).output
    assert before == after


@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_two_thousand_requests_in_a_cache_too_small_for_them(engines, models, name):
    assert_soaked(engines.run(small(models[name], block_size=16, num_gpu_blocks_override=320), "soak", 2, 1000), 1000)


@pytest.mark.parametrize("forced", ["0", "1"], ids=["vLLM's indexer", "Weft's indexer"])
def test_a_sparse_model_with_mtp_in_a_cache_too_small_for_its_requests(engines, models, forced):
    """transformers has no MTP layer, so the weights are vLLM's dummies."""
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "load_format": "dummy"}
    engine = small(models["sparse"], num_gpu_blocks_override=80, **DS_MLA, **drafting)
    result = engines.run(engine, "soak", 2, 200, WEFT_INDEXER=forced)
    assert result.counters["vllm:spec_decode_num_draft_tokens"] > 0
    assert_soaked(result, 200)


def assert_soaked(result, requests):
    first, second = result.output
    assert result.counters["vllm:num_preemptions"] > 0 and result.counters["vllm:prefix_cache_hits"] > 0
    for report in first, second:
        assert len(report["logprobs"]) == requests and all(map(math.isfinite, report["logprobs"]))
        assert report["ready"] and not report["late"]
    assert second["memory"] <= first["memory"] + (1 << 20)  # vLLM keeps its last step's tensors


@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_a_second_start_finds_every_kernel_in_tritons_cache(engines, models, name, tmp_path):
    def start():
        engines.run(small(models[name]), "generate", PROMPTS[:1], 1, TRITON_CACHE_DIR=str(tmp_path))
        kernels = (path for path in tmp_path.rglob("*.cubin") if not path.name.startswith("triton_"))  # not Inductor's
        return {path: path.stat().st_mtime_ns for path in kernels}

    compiled = start()
    assert {"_plan", "_prefill", "_write_cache"} <= {path.stem for path in compiled}
    assert start() == compiled


@pytest.mark.parametrize("extensible", [None, False], ids=["default", "sized by profiling"])
@pytest.mark.parametrize("name", ["llama", "deepseek, 128 heads"])
def test_a_128k_prompt_when_the_cache_has_all_the_memory(engines, models, name, extensible):
    engine = DEFAULTS | {"model": models[name].folder, "enable_extensible_kv_cache": extensible}
    engine |= {"max_model_len": LONG + 64, "compilation_config": GRAPHS}
    (request,) = engines.run(engine, "generate", random_prompts(LONG), 8, False).output
    assert len(request["tokens"]) == LONG + 8 and all(map(math.isfinite, request["logprobs"]))
