"""The ways in which users load, switch and place a model."""

import warnings

import pytest
import torch
import transformers
from prometheus_client import REGISTRY

from weft_attn import telemetry
from weft_attn._arguments import checks
from weft_attn.integrations.transformers import _warn
from weft_attn.kernels.runtime import launch

from .tiny_models import DEVICE, build, error, generated_logits, padded, tokens

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")


def launches():
    telemetry.flush()
    samples = (sample for metric in REGISTRY.collect() for sample in metric.samples)
    counts = (sample for sample in samples if sample.name == "weft_kernel_duration_seconds_count")
    return sum(count.value for count in counts if count.labels["kernel"] in ("prefill", "decode"))


def test_switching_a_loaded_model_runs_the_kernels_and_fills_the_metrics():
    model = build("llama", "eager")
    expected = model(tokens(1, 9)).logits
    model.set_attn_implementation("weft")
    before = launches()
    assert error(model(tokens(1, 9)).logits, expected) <= 1e-4
    after = launches()
    assert after - before >= model.config.num_hidden_layers

    model.set_attn_implementation("eager")
    assert torch.equal(model(tokens(1, 9)).logits, expected)
    assert launches() == after


@pytest.mark.parametrize("reference", [False, True])
def test_a_model_on_the_reference_says_so_once(reference, request, monkeypatch):
    monkeypatch.setattr(_warn, "_reference_announced", False)
    model, ids = build("llama", "weft"), tokens(1, 3)
    if reference:
        request.getfixturevalue("no_interpreter")
        model, ids = model.cpu(), ids.cpu()
    with warnings.catch_warnings(record=True, action="always") as caught:
        model(ids), model(ids)
    assert sum("none of its kernels" in str(warning.message) for warning in caught) == reference


def test_a_pipeline_pads_a_batch(tmp_path):
    build("bert", "eager").save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "warp", "and", "weft"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)

    def features(name):
        pipe = transformers.pipeline(
            "feature-extraction", str(tmp_path), device=DEVICE, model_kwargs={"attn_implementation": name}
        )
        return torch.cat(pipe(["warp and weft", "weft"], batch_size=2, return_tensors=True))

    expected, before = features("eager"), launches()
    assert error(features("weft"), expected) <= 1e-4
    assert launches() > before


@pytest.mark.parametrize(
    "other",
    ["disk", pytest.param(1, marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"))],
)
def test_a_device_map(other, tmp_path):
    eager = build("llama", "eager")
    eager.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], DEVICE
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        attn_implementation="weft",
        device_map=places | {"model.layers.1": other},
        offload_folder=tmp_path / "offloaded",
    )
    assert error(generated_logits(model, steps=2), generated_logits(eager, steps=2)) <= 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_new_lengths_compile_nothing(masked, training, monkeypatch):
    model = build("llama", "weft", torch.bfloat16).requires_grad_(training)

    def run(length):
        ids, mask = tokens(3, length), padded(length) if masked else None
        if training:
            model(ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()
        else:
            model.generate(ids, attention_mask=mask, min_new_tokens=2, max_new_tokens=2, do_sample=False)

    # Only long decodes are split, and Triton notes whether the length, or the length times the heads, divides by 16.
    for length in 24, 31, 32, 1023, 1024:
        run(length)
    compiled = []
    monkeypatch.setattr(launch, "compile_listeners", [lambda kernel, seconds: compiled.append(kernel)])
    for length in range(17, 17 + 200 * 7, 7):
        run(length)
    assert compiled == []


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 3])
def test_prepared_steps_give_the_same_logits(batch, monkeypatch):
    model, inputs = build("llama", "weft"), {"input_ids": tokens(batch, 40), "attention_mask": padded(40)[:batch]}
    options = {"min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False, "return_dict_in_generate": True}
    logits, full_calls, check = {}, [], checks.check_qkv
    monkeypatch.setattr(checks, "check_qkv", lambda *arguments: (full_calls.append(None), check(*arguments))[1])
    for setting in "1", "0":  # calls whose contents are checked always run in full
        monkeypatch.setenv("WEFT_CHECK", setting)
        full_calls.clear()
        logits[setting] = torch.stack(model.generate(**inputs, **options, output_logits=True).logits)
    assert torch.equal(logits["0"], logits["1"])
    assert len(full_calls) < 24


@pytest.mark.gpu
def test_a_padded_forward_pass_does_not_wait_for_the_gpu(monkeypatch):
    monkeypatch.setenv("WEFT_CHECK", "0")
    model, inputs = build("mistral", "weft"), {"input_ids": tokens(3, 40), "attention_mask": padded(40)}
    expected = model(**inputs, use_cache=False).logits
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = model(**inputs, use_cache=False).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(logits, expected)
