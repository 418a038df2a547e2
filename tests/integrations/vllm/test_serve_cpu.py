"""A real `vllm serve --attention-backend WEFT` on the CPU, with the kernels under Triton's interpreter."""

import stat

import pytest
import torch

pytestmark = pytest.mark.vllm

TOLERANCE = 1e-4  # float32 on both sides
STEP_TOKENS = 32
SHARED_LENGTH = 48
NEW_TOKENS = 4


@pytest.fixture(scope="module")
def llama(make_llama):
    return make_llama(
        torch.float32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        hidden_size=128,
        intermediate_size=128,
        max_position_embeddings=128,
    )


@pytest.fixture(scope="module")
def server(start_server, llama, cpu_environment):
    server = start_server(
        llama,
        "--attention-backend=WEFT",
        "--dtype=float32",
        "--enforce-eager",
        "--block-size=16",
        "--max-num-seqs=4",
        f"--max-num-batched-tokens={STEP_TOKENS}",
        "--kv-cache-memory-bytes=1000000",
        **cpu_environment,
    )
    server.wait_until_ready()
    return server


@pytest.fixture(scope="module")
def completions(server):
    return server.run_load([2 * STEP_TOKENS + 6, 5, STEP_TOKENS + 9], SHARED_LENGTH, [7], NEW_TOKENS)


def largest_error(completion, expected):
    prompt = completion.prompt_logprobs - expected[: len(completion.prompt_logprobs)]
    generated = completion.generated_logprobs - expected[-NEW_TOKENS:]
    return torch.cat([prompt, generated]).abs().max()


def test_logprobs_match_eager(llama, completions):
    errors = torch.stack([largest_error(completion, llama.score(completion.tokens)) for completion in completions])
    print(f"largest error of each request: {errors}")
    assert errors.max() < TOLERANCE


def test_the_comparison_notices_one_lost_key(llama, completions):
    for completion in completions:
        assert largest_error(completion, llama.score(completion.tokens, hidden_key=3)) > 10 * TOLERANCE


def test_the_shared_prefix_came_from_the_cache(server, completions):
    assert server.total("vllm:prefix_cache_hits_total") == SHARED_LENGTH


@pytest.mark.parametrize("kernel", ["prefill", "decode", "write_cache"])
def test_metrics_page_has_the_histogram(server, llama, completions, kernel):
    assert server.launches(kernel, expected=3 * llama.layers) >= 3 * llama.layers
    (vllm_sample,) = server.samples("vllm:prefix_cache_hits_total")
    labels = {**vllm_sample.labels, "rank": "0", "kernel": kernel, "tier": "portable"}
    sums = server.samples("weft_kernel_duration_seconds_sum", kernel=kernel)  # one scrape, since they grow
    assert sum(sample.value for sample in sums) > 0
    assert all(labels.items() <= sample.labels.items() for sample in sums)


def test_metrics_files_are_private_and_go_with_the_server(server, completions):
    """Stops the server, so it comes last."""
    (folder,) = server.temporary.glob("weft-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    server.stop()
    assert not folder.exists()
