"""Whole `vllm.LLM` engines on the CPU, with the kernels under Triton's interpreter, against transformers' eager."""

import pytest
import torch

from .conftest import random_prompts, score

pytestmark = pytest.mark.vllm

TOLERANCE = 1e-4  # float32 on both sides
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 256}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}  # two ranks can share one KV head
ENGINE = {
    "attention_backend": "WEFT",
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 1 << 23,
}


@pytest.fixture(scope="module")
def run(start_engines, cpu_environment):
    engines = start_engines(**cpu_environment)
    return lambda model, *scenario, **changes: engines.run(ENGINE | changes | {"model": model}, *scenario)


@pytest.fixture(scope="module")
def llama(make_llama):
    return make_llama(torch.float32, **HEADS, **SMALL)


def assert_matches_eager(result, model):
    for request in result.output:
        logprobs = torch.tensor(request["logprobs"])
        error = (logprobs - score(model, request["tokens"])).abs().max()
        print(f"largest error: {error:.1e}")
        assert error < TOLERANCE
        assert (logprobs - score(model, request["tokens"], hidden_key=1)).abs().max() > 10 * TOLERANCE


def download(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.mark.hub
def test_smollm2(run):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    result = run(folder, "generate", [tokenizer.encode("The capital of France is")], 2)
    assert "Paris" in tokenizer.decode(result.output[0]["tokens"])
    eager = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    assert_matches_eager(result, eager)


@pytest.mark.hub
def test_an_encoder(run):
    from transformers import AutoModel, AutoTokenizer

    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    prompts = AutoTokenizer.from_pretrained(folder)(["Hello.", "The weft crosses the warp at right angles."]).input_ids
    result = run(folder, "embed", prompts, runner="pooling", max_model_len=32)
    eager = AutoModel.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    for prompt, embedding in zip(prompts, result.output, strict=True):
        expected = torch.nn.functional.normalize(eager(torch.tensor([prompt])).last_hidden_state.mean(1))[0]
        torch.testing.assert_close(torch.tensor(embedding), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("parallelism", "layers"),
    [
        ({"tensor_parallel_size": 2}, 1),
        ({"pipeline_parallel_size": 2}, 2),
        ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, 1),
    ],
    ids=["tensor", "pipeline", "decode context"],
)
def test_two_ranks(run, make_llama, parallelism, layers):
    llama = make_llama(torch.float32, **HEADS, **SMALL | {"num_hidden_layers": layers})
    result = run(llama.folder, "generate", random_prompts(5, 36), 2, **parallelism)
    assert result.workers == 2
    assert_matches_eager(result, llama.model)


def test_deepseek_with_a_prefill_in_two_chunks(run, make_model):
    sizes = {"kv_lora_rank": 256, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32}
    shape = SMALL | {"num_hidden_layers": 1, "max_position_embeddings": 512, "first_k_dense_replace": 1}
    deepseek = make_model("deepseek_v3", torch.float32, num_attention_heads=2, num_key_value_heads=2, **sizes, **shape)
    result = run(deepseek.folder, "generate", random_prompts(3, 270), 3, max_model_len=288, max_num_batched_tokens=140)
    assert_matches_eager(result, deepseek.model)


def test_a_hybrid_model_traced_whole_by_torch_compile(run, make_model):
    """vLLM traces with `fullgraph=True`, so a graph break would stop the engine."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "query_pre_attn_scalar": 32}
    gemma = make_model("gemma2", torch.float32, sliding_window=8, attn_logit_softcapping=3.0, **heads, **SMALL)
    tracing = {
        "enforce_eager": False,
        "compilation_config": {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"},
        "kernel_config": {"enable_jit_warmup": False},  # it cannot compile for the interpreter
    }
    result = run(gemma.folder, "generate", random_prompts(5, 36), 2, **tracing)
    assert_matches_eager(result, gemma.model)


def test_turboquant_between_its_boundary_layers(run, make_llama):
    """Pages of two sizes share vLLM's pool."""
    from .built_in_formats import quantised_llama

    llama = make_llama(torch.float32, **HEADS, **SMALL | {"num_hidden_layers": 5})
    result = run(llama.folder, "generate", random_prompts(36), 2, kv_cache_dtype="turboquant_4bit_nc")
    assert "4 in auto; 1 in turboquant_4bit_nc" in result.log
    (request,) = result.output
    with quantised_llama("turboquant_4bit_nc", [2]):
        expected = llama.score(request["tokens"])
    loss = (expected - llama.score(request["tokens"])).abs().max()
    assert (torch.tensor(request["logprobs"]) - expected).abs().max() < 0.02 * loss  # float16 scales round differently


def test_a_model_that_drafts_for_itself_is_always_accepted(run, llama):
    speculation = {"method": "draft_model", "model": str(llama.folder), "num_speculative_tokens": 3}
    result = run(llama.folder, "generate", random_prompts(14), 9, speculative_config=speculation)
    assert_matches_eager(result, llama.model)
    counters = result.counters
    assert counters["vllm:spec_decode_num_accepted_tokens"] == counters["vllm:spec_decode_num_draft_tokens"] > 0


def test_ngram_speculation_in_a_cache_that_forces_preemption(run, llama):
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    prompts = [prompt + prompt for prompt in random_prompts(7, 7)]
    small = {"max_model_len": 32, "num_gpu_blocks_override": 4}
    result = run(llama.folder, "generate", prompts, 5, speculative_config=speculation, **small)
    assert_matches_eager(result, llama.model)
    assert result.counters["vllm:num_preemptions"] > 0
    assert result.counters["vllm:spec_decode_num_draft_tokens"] > 0
