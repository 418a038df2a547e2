"""`vllm serve` under its default CUDA graphs, with WEFT and with FLASH_ATTN side by side. Run with `-s` for figures.

Both backends score the tokens that Weft generated, so a near-tie cannot send them down different paths. bfloat16
rounding sets the tolerance: twice FLASH_ATTN's own distance from the same model in float32.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

SHARED_LENGTH = 1024
SUFFIX_LENGTHS = [1, 17, 130, 600]
NEW_TOKENS = 48
GRAPH_SIZES = {"prefill_cudagraph_capture_token_sizes": [64, 256], "decode_cudagraph_capture_request_sizes": [1, 4, 16]}


@pytest.fixture(scope="module")
def llama(make_llama):
    return make_llama(
        torch.bfloat16,
        num_hidden_layers=3,
        num_attention_heads=8,
        num_key_value_heads=2,
        hidden_size=1024,
        intermediate_size=1024,
        max_position_embeddings=4096,
    )


@pytest.fixture(scope="module")
def servers(start_server, llama):
    flags = [
        "--dtype=bfloat16",
        "--max-num-seqs=16",
        "--max-num-batched-tokens=512",  # steps of over 256 tokens run eagerly, smaller ones in piecewise graphs
        "--gpu-memory-utilization=0.05",
        "--kv-cache-memory-bytes=268435456",
        f"--compilation-config={json.dumps(GRAPH_SIZES)}",
    ]
    servers = {
        backend: start_server(llama, f"--attention-backend={backend}", *flags, WEFT_CHECK="0")
        for backend in ("WEFT", "FLASH_ATTN")
    }
    for server in servers.values():
        server.wait_until_ready()
    return servers


@pytest.fixture(scope="module")
def completions(servers):
    lengths = [3100, 2, 15, 64, 65, 200, 511, 777, 2049]
    return servers["WEFT"].run_load(lengths, SHARED_LENGTH, SUFFIX_LENGTHS, NEW_TOKENS)


@pytest.fixture(scope="module")
def logprobs(servers, llama, completions):
    """For the prompts and for the generated tokens: Weft's, FLASH_ATTN's and the float32 model's."""
    llama.model.cuda()
    parts = {"prompt": [], "generated": []}
    for completion in completions:
        others = torch.stack([servers["FLASH_ATTN"].score(completion.tokens), llama.score(completion.tokens)])
        parts["prompt"].append(torch.vstack([completion.prompt_logprobs, others[:, : len(completion.prompt_logprobs)]]))
        parts["generated"].append(torch.vstack([completion.generated_logprobs, others[:, -NEW_TOKENS:]]))
    return {phase: torch.hstack(requests) for phase, requests in parts.items()}


@pytest.mark.parametrize("phase", ["prompt", "generated"])
def test_logprobs_match_flash_attn(logprobs, phase):
    weft, flash, exact = logprobs[phase]
    between, weft_error, flash_error = (weft - flash).abs(), (weft - exact).abs(), (flash - exact).abs()
    for name, error in [
        ("WEFT - FLASH_ATTN", between),
        ("WEFT - float32", weft_error),
        ("FLASH_ATTN - float32", flash_error),
    ]:
        print(f"\n{len(error)} {phase} tokens, {name}: mean {error.mean():.4f}, largest {error.max():.4f}", end="")

    _, all_flash, all_exact = torch.hstack(list(logprobs.values()))
    assert flash_error.mean() < 0.05, "the yardstick itself is off"
    assert between.mean() <= 2 * flash_error.mean()
    assert weft_error.mean() <= 2 * flash_error.mean()
    assert weft_error.max() <= 2 * (all_flash - all_exact).abs().max()


def test_the_shared_prefix_came_from_the_cache(servers, completions):
    assert servers["WEFT"].total("vllm:prefix_cache_hits_total") == SHARED_LENGTH * len(SUFFIX_LENGTHS)


def test_the_histogram_counts_graph_replays(servers, llama, completions):
    server, steps = servers["WEFT"], 1000
    assert "Capturing CUDA graphs (FULL)" in server.log.read_text()
    assert server.launches("prefill", expected=1) >= 1

    # Each of these steps is one replay, and they far outnumber all the launches that Python has made.
    expected = server.launches("decode", expected=1) + steps * llama.layers
    server.complete([1, 2, 3], 1 + steps)
    counted = server.launches("decode", expected)
    print(f"\ndropped samples: {server.total('weft_dropped_samples_total'):.0f}")
    for seconds in server.samples("weft_kernel_duration_seconds_sum"):
        count = server.total("weft_kernel_duration_seconds_count", **seconds.labels)
        print(f"{seconds.labels['kernel']} ({seconds.labels['tier']}): {count:.0f} launches, {seconds.value:.4f} s")
    assert counted >= expected
    assert not server.total("weft_fallbacks_total")


def test_no_kernel_of_ours_compiles_while_serving(servers, completions):
    late = set(re.findall(r"during inference: (\w+)", servers["WEFT"].log.read_text()))
    print(f"\ncompiled while serving: {sorted(late)}")
    folders = find_spec("weft_attn.kernels").submodule_search_locations
    sources = [path for folder in folders for path in Path(folder).rglob("*.py")]
    ours = {name for path in sources for name in re.findall(r"def (\w+)", path.read_text())}
    assert not late & ours


def test_a_server_with_another_backend_shows_no_trace_of_weft(servers, logprobs):
    assert not servers["FLASH_ATTN"].samples("weft_dropped_samples_total")
    assert not list(servers["FLASH_ATTN"].temporary.glob("weft-*"))
