"""Each sparse family as a whole engine on a GPU, under CUDA graphs. Select with `-m engines`; `-s` shows figures.

Every engine is made to decode the same tokens. Most of an engine's time goes to starting, so all start together.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from .conftest import LOOPBACK, PATIENCE_SECONDS, random_prompts
from .sparse_families import write_model

pytestmark = [pytest.mark.engines, pytest.mark.hopper, pytest.mark.vllm]

TOP_K, NEW_TOKENS = 2048, 24
*PROMPTS, ANSWER = random_prompts(70, TOP_K - 9, 3101, NEW_TOKENS)  # the second passes the top-k as it decodes
BUILT_IN = {"kimi": "FLASHMLA_SPARSE", "glm-flash": "FLASH_ATTN_MLA_SPARSE", "hy": None, "mistral": None}
CASES = [*((family, "ours") for family in BUILT_IN), ("hy", "ours-sm80"), ("mistral", "ours-sm80")]
ENGINE = {
    "max_model_len": 4096,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "long_prefill_token_threshold": 256,  # vLLM's pooled indexer takes only chunks that begin with a pool
    "enable_prefix_caching": False,  # under which linear attention would move the chunks' ends
    "gpu_memory_utilization": 0.03,
    "kv_cache_memory_bytes": 1 << 28,
    "compilation_config": {
        "prefill_cudagraph_capture_token_sizes": [512],
        "decode_cudagraph_capture_request_sizes": [4],
    },
}


def start(folder, family, kind):
    """The kinds are a built-in backend, Weft on vLLM's indexer, and Weft on its own, perhaps by an A100's paths."""
    engine = write_model(family, folder, TOP_K) | ENGINE
    engine["attention_backend"] = BUILT_IN[family] if kind == "built-in" else "WEFT"
    job = {"engine": engine, "prompts": PROMPTS, "answers": [ANSWER] * len(PROMPTS), "as_on_sm_80": "sm80" in kind}
    (folder / "job.json").write_text(json.dumps(job))
    environment = os.environ | LOOPBACK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    environment |= {"WEFT_CHECK": "0", "WEFT_INDEXER": str(int(kind.startswith("ours")))}
    command = [sys.executable, Path(__file__).with_name("indexer_engine.py"), folder]
    with (folder / "engine.log").open("w") as log:
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)


@pytest.fixture(scope="module")
def result(request, tmp_path_factory):
    """Starts the engines that the selected tests need."""
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    needed = {(each["family"], kind) for each in selected for kind in (each["kind"], "vllm", "built-in")}
    folders = {engine: tmp_path_factory.mktemp("-".join(engine)) for engine in sorted(needed)}

    def wait(family, kind):
        folder = folders[family, kind]
        processes[family, kind].wait(PATIENCE_SECONDS)
        log = (folder / "engine.log").read_text(errors="replace")
        assert (folder / "result.pt").exists(), f"the engine failed; the end of {folder}/engine.log:\n{log[-6000:]}"
        assert "Graph capturing finished" in log and ("Weft serves" in log) == (kind != "built-in")
        assert ("Weft's indexer takes the place" in log) == kind.startswith("ours")
        return SimpleNamespace(**torch.load(folder / "result.pt"))

    with ExitStack() as stack:
        processes = {engine: stack.enter_context(start(folder, *engine)) for engine, folder in folders.items()}
        for process in processes.values():
            stack.callback(process.kill)
        yield wait


def as_sets(lists, places):
    """A mask of keys for each token, whose last column takes the entries of -1."""
    rows = torch.stack([lists[place] for place in places]).long()
    chosen = torch.zeros(len(rows), ENGINE["max_model_len"] + 1, dtype=torch.bool)
    chosen[torch.arange(len(rows))[:, None], rows] = True
    assert torch.equal(chosen[:, :-1].sum(1), (rows >= 0).sum(1)), "a key is listed twice"
    return chosen[:, :-1]


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_the_lists_are_those_of_vllms_indexer(result, family, kind):
    """Rounding swaps a few keys at the foot of a list. Lists drawn at random would share about 80% of theirs."""
    ours, theirs = result(family, kind), result(family, "vllm")
    places = [(size, at) for size in map(len, PROMPTS) for at in range(TOP_K, size + NEW_TOKENS - 1)]
    listed, expected = as_sets(ours.lists, places), as_sets(theirs.lists, places)
    shares = (listed & expected).sum(1) / expected.sum(1)
    print(
        f"\n{family}, {kind}: {len(shares)} lists share {shares.mean():.5f} of their keys, at least {shares.min():.5f}"
    )
    assert torch.equal(listed.sum(1), expected.sum(1)) and expected.sum(1).min() >= TOP_K
    assert shares.mean() >= 0.995 and shares.min() >= 0.98
    assert not ours.late


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_logprobs_match_a_built_in_backend(result, family, kind):
    """On its own indexer, Weft may be twice as far from the built-in as it is on the built-in's indexer."""
    ours, shared, other = (result(family, each).logprobs for each in (kind, "vllm", "built-in"))
    decoded = torch.cat([torch.arange(1, len(prompt) + NEW_TOKENS) > len(prompt) for prompt in PROMPTS])
    for name, phase in {"prefill": ~decoded, "decode": decoded}.items():
        gap, yardstick = (ours - other)[phase].abs().mean(), (shared - other)[phase].abs().mean()
        print(f"\n{family}, {kind}, {name}: {gap:.4f} from the built-in, and {yardstick:.4f} on vLLM's indexer", end="")
        assert yardstick < 0.05 * other.std()
        assert gap <= 2 * yardstick
