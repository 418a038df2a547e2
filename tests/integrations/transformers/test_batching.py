"""`generate_batch` on Weft, against eager attention's answer to each prompt alone."""

from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AttentionInterface, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import continuous_api, model_runner
from transformers.models.llama import modeling_llama

import weft_attn
from weft_attn.integrations.transformers._attention import attention_forward
from weft_attn.integrations.transformers._batching import manager

from .tiny_models import CONFIGS, DEVICE, VOCAB, build, tokens

pytestmark = pytest.mark.skipif(Version(transformers.__version__) < Version("5.25"), reason="it needs 5.25")

PROMPTS = [tokens(1, length)[0].tolist() for length in (3, 30, 14)]  # one comes in chunks, and two enter a new page
SMALL = {"page_size": 16, "num_blocks": 64, "max_batch_tokens": 24, "return_logprobs": True, "use_cuda_graph": False}


def answers(model, prompts=PROMPTS, steps=5, **options):
    greedy = GenerationConfig(do_sample=False, max_new_tokens=steps, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(prompts, greedy, ContinuousBatchingConfig(**SMALL | options)).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return results


@torch.no_grad()
def assert_eagers(results, eager, tolerance=1e-4):
    """Each token is eager's best after those before it, to within `tolerance`, and is as likely there."""
    for result in results:
        new, prompt = torch.tensor(result.generated_tokens, device=DEVICE), result.prompt_ids
        logits = eager(torch.tensor([prompt + result.generated_tokens[:-1]], device=DEVICE)).logits[0, -len(new) :]
        expected = logits.log_softmax(1)
        logprobs = torch.tensor(result.logprobs, device=DEVICE)
        torch.testing.assert_close(logprobs, expected.gather(1, new[:, None])[:, 0], atol=tolerance, rtol=0)
        torch.testing.assert_close(logprobs, expected.amax(1), atol=tolerance, rtol=0)


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(name, function):
        return lambda *arguments, **options: (counts.update([name]), function(*arguments, **options))[1]

    for name in "ragged_attention", "paged_attention", "write_cache":
        monkeypatch.setattr(weft_attn, name, count(name, getattr(weft_attn, name)))
    return counts


@pytest.fixture
def warm_up_succeeds(monkeypatch):
    """transformers only logs a failure there."""
    monkeypatch.setattr(model_runner, "logger", logger := mock.Mock())
    yield
    assert logger.warning.call_args_list == []


@pytest.fixture
def padded_steps(monkeypatch, warm_up_succeeds):
    """Steps are padded and warmed up, as they are for CUDA graphs."""
    monkeypatch.setattr(model_runner.ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False)


@pytest.fixture(autouse=True)
def no_full_collections(monkeypatch):
    """The manager asks for one each time that it stops."""
    if DEVICE == "cpu":
        monkeypatch.setattr(continuous_api.gc, "collect", lambda *_: 0)


def test_decodes_run_on_the_paged_kernel(calls):
    assert_eagers(answers(build("llama", "weft"), steps=4), build("llama", "eager"))
    assert calls["paged_attention"] == calls["write_cache"] >= 4
    assert calls["ragged_attention"] >= 4


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "deepseek_v3", "phimoe"])
def test_windows_and_latents_are_gathered(family, calls, no_interpreter, monkeypatch):
    monkeypatch.setitem(CONFIGS, "phimoe", CONFIGS["mistral"] | {"num_local_experts": 2})  # it passes no window
    assert_eagers(answers(build(family, "weft")), build(family, "eager"))
    assert calls.keys() == {"ragged_attention"}


@pytest.mark.parametrize("max_blocks_per_request", [None, 4])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("diffllama", {"num_key_value_heads": 2}), ("jetmoe", {"num_local_experts": 2, "kv_channels": 16})],
)
def test_keys_that_a_layer_rearranges_are_gathered(family, sizes, max_blocks_per_request, no_interpreter, monkeypatch):
    monkeypatch.setitem(CONFIGS, family, CONFIGS["llama"] | sizes)
    assert_eagers(answers(build(family, "weft"), max_blocks_per_request=max_blocks_per_request), build(family, "eager"))


@pytest.mark.parametrize("change", [lambda v: v.flip(-1), lambda v: v.mul_(2)], ids=["anew", "in place"])
def test_values_that_a_custom_layer_changes_are_gathered(change, no_interpreter, calls):
    def changing(forward):
        return lambda module, q, k, v, *rest, **keywords: forward(module, q, k, change(v), *rest, **keywords)

    with mock.patch.dict(AttentionInterface._global_mapping, weft=changing(attention_forward)):
        results = answers(build("llama", "weft"))
    with mock.patch.object(modeling_llama, "eager_attention_forward", changing(modeling_llama.eager_attention_forward)):
        assert_eagers(results, build("llama", "eager"))
    assert calls.keys() == {"ragged_attention"}


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_padded_steps(family, padded_steps, no_interpreter):
    assert_eagers(answers(build(family, "weft"), max_requests_per_batch=4), build(family, "eager"))


def test_a_request_that_outgrows_its_page_table_is_gathered(calls, no_interpreter):
    assert_eagers(answers(build("llama", "weft"), PROMPTS[2:], max_blocks_per_request=1), build("llama", "eager"))
    assert (calls["paged_attention"], calls["ragged_attention"]) == (2 * 2, 2 * 3)


def test_a_pass_over_the_same_tensors_reads_them_anew(no_interpreter):
    """As the capture of a graph does, after its warm-up."""
    layer, pages = build("llama", "weft").model.layers[0].self_attn, torch.zeros(5, 16, 1, 16, device=DEVICE)
    q, k = torch.ones(1, 2, 1, 16, device=DEVICE), torch.ones(1, 1, 1, 16, device=DEVICE)
    offsets, key_offsets, table = (torch.tensor(x, device=DEVICE) for x in ([0, 1], [0, 1], [[2]]))
    step = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": key_offsets, "max_length_q": 1, "read_index": []}
    for key_offsets[1] in 1, 4:
        attention_forward(layer, q, k, k, scaling=1.0, block_table=table, k_cache=pages[:4], v_cache=pages[1:], **step)
    assert pages[..., 0, 0].nonzero().tolist() == [[2, 0], [2, 3], [3, 0], [3, 3]]

    with pytest.raises(NotImplementedError, match="has changed its paged cache"):
        attention_forward(layer, q, k, k, scaling=1.0, block_table=table, k_cache=pages, v_cache=pages + 0, **step)
    with pytest.raises(NotImplementedError, match="`position_bias`, which Weft does not take in continuous batching"):
        attention_forward(layer, q, k, k, scaling=1.0, position_bias=q, **step)


@pytest.mark.parametrize(("name", "drains"), [("weft", 4), ("sdpa", 0)])
def test_each_step_on_weft_drains_the_timings(name, drains, monkeypatch, no_interpreter):
    monkeypatch.setattr(weft_attn.telemetry, "drain", drain := mock.Mock())
    answers(model := build("llama", name), PROMPTS[:1], steps=4, auto_switch_to_flash=False, use_async_batching=False)
    assert drain.call_args_list == [mock.call(model.device)] * drains


def resolved(name, device, **options):
    model = build("llama", name)
    with mock.patch.object(type(model), "device", torch.device(device)):
        config = model.init_continuous_batching(None, ContinuousBatchingConfig(**options)).continuous_batching_config
    assert model.config._attn_implementation == name
    return config.cuda_graph_booleans, config.use_async_batching, config.max_blocks_per_request


def test_only_weft_on_a_gpu_gets_graphs_by_default(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "get_device_module", lambda *_: torch.cuda)
    assert resolved("weft", "cuda", page_size=16) == ((True, True), True, 128 // 16 + 1)
    assert resolved("weft", "cuda", use_cuda_graph=False, max_blocks_per_request=0) == ((False, False), False, 0)
    assert resolved("weft", "cpu") == ((False, False), False, 2)
    assert resolved("sdpa", "cuda") == ((False, False), False, 0)


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (manager.transformers, "__version__", "5.17.0", "needs transformers 5.25 or later, and this is 5.17.0"),
        (continuous_api, "resolve_continuous_batching_config", lambda config: None, "`resolve_continuous_batching_c"),
        (transformers.generation.continuous_batching, "ContinuousBatchingManager", object, "`switch_to_cb_friendly"),
    ],
)
def test_a_release_without_the_internals_is_refused(owner, name, value, message, monkeypatch):
    monkeypatch.setattr(transformers.ContinuousMixin, "init_continuous_batching", lambda *_, **__: "started")
    monkeypatch.setattr(owner, name, value)
    manager.admit_to_continuous_batching()
    with pytest.raises(NotImplementedError, match=message):
        answers(build("llama", "weft"))
    assert build("llama", "sdpa").init_continuous_batching() == "started"


@pytest.mark.hub
def test_smollm2_gives_eagers_greedy_tokens(calls, no_interpreter):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The capital of France is", "Count with me, please: one, two, three, four, five, six, seven, eight,"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="weft", dtype=torch.float32)
    results = answers(model.to(DEVICE), tokenizer(texts).input_ids, steps=4, max_batch_tokens=16, num_blocks=16)
    assert calls["paged_attention"] > 0
    assert [tokenizer.decode(result.generated_tokens[0]) for result in results] == [" Paris", " nine"]
    model.set_attn_implementation("eager")
    assert_eagers(results, model)


def ragged_load():
    """More requests than a step holds, so that prefills join decodes. Some share their first pages."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 300, (12,), generator=generator).tolist()
    prompts = [torch.randint(3, VOCAB, (length,), generator=generator).tolist() for length in lengths]
    return prompts + [max(prompts, key=len) + prompt[:9] for prompt in prompts[:3]]


WIDE = {"head_dim": 64, "max_position_embeddings": 512}
ROOMY = {"steps": 40, "num_blocks": 512, "max_batch_tokens": 256, "max_requests_per_batch": 6, "use_cuda_graph": None}


@pytest.fixture
def replays(monkeypatch, warm_up_succeeds):
    monkeypatch.setenv("WEFT_CHECK", "0")  # so that calls are prepared, as in a server
    count, replay = Counter(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (count.update([id(graph)]), replay(graph))[1])
    return count


@pytest.mark.gpu
@pytest.mark.parametrize("use_async_batching", [None, False])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_graphs_replay_a_ragged_load(family, use_async_batching, replays, calls):
    results = answers(build(family, "weft", **WIDE), ragged_load(), use_async_batching=use_async_batching, **ROOMY)
    assert_eagers(results, build(family, "eager", **WIDE))
    assert replays.total() > ROOMY["steps"]
    assert (calls["paged_attention"] > 0) == (family == "llama")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_graphs_in_half_precision(family, replays):
    """Prefills take the Hopper kernel where there is one. The tolerance is three times eager's own error."""
    prompts, eager = ragged_load(), build(family, "eager", **WIDE)
    results = answers(build(family, "weft", torch.float16, **WIDE), prompts, **ROOMY)
    ids = torch.tensor([max(prompts, key=len)], device=DEVICE)
    exact, rounded = (model(ids).logits.float() for model in (eager, build(family, "eager", torch.float16, **WIDE)))
    assert_eagers(results, eager, 3 * (rounded.log_softmax(2) - exact.log_softmax(2)).abs().max().item())
    assert replays.total() > ROOMY["steps"]
