"""Published weights give eager's results. Without a GPU, work too large for the interpreter uses the reference."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from .tiny_models import DEVICE, error

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error:.*quadratic memory")]
GREEDY = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}


@torch.no_grad()
def with_each(auto, name, run):
    """Weft's result and eager's."""
    return [
        run(auto.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32).to(DEVICE))
        for implementation in ("weft", "eager")
    ]


def encode(name, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    return tokenizer, tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)


def assert_same_answer(weft, eager):
    assert torch.equal(weft.sequences, eager.sequences)
    assert error(torch.stack(weft.logits), torch.stack(eager.logits)) <= 1e-4


def test_smollm2_continues_a_padded_batch(no_interpreter):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The capital of France is", "Count with me, please: one, two, three, four, five, six, seven, eight,"]
    tokenizer, batch = encode(name, texts, padding_side="left")
    weft, eager = with_each(
        transformers.AutoModelForCausalLM, name, lambda model: model.generate(**batch, max_new_tokens=4, **GREEDY)
    )
    assert_same_answer(weft, eager)
    assert [tokenizer.decode(token) for token in weft.sequences[:, -4]] == [" Paris", " nine"]


def test_the_grpo_example_trains_on_the_log_probs_that_it_sampled(no_interpreter, monkeypatch, capsys):
    monkeypatch.setenv("WEFT_BATCH_INVARIANT", "1")
    monkeypatch.setattr("sys.argv", ["grpo.py", "--steps=1", "--group=2", "--tokens=3"])
    runpy.run_path(Path(__file__).parents[3] / "examples" / "grpo.py", run_name="__main__")
    summary = re.search(r"on (\d+) tokens for (\d+), mean log-prob gap (\S+)", capsys.readouterr().out)
    shared, unshared, gap = map(float, summary.groups())
    assert 2 * shared < unshared and gap < (0.1 if torch.cuda.is_available() else 1e-4)  # a GPU autocasts


def test_minilm_embeds_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    _, batch = encode(name, ["The weft crosses the warp.", "Looms weave."])
    weft, eager = with_each(transformers.AutoModel, name, lambda model: model(**batch).last_hidden_state)
    assert error(weft, eager) <= 1e-4


def test_t5_translates_a_padded_batch(no_interpreter):
    name = "google-t5/t5-small"
    texts = ["The house is wonderful.", "I have been waiting for the train since early this morning."]
    tokenizer, batch = encode(name, [f"translate English to German: {text}" for text in texts])
    weft, eager = with_each(
        transformers.AutoModelForSeq2SeqLM, name, lambda model: model.generate(**batch, max_new_tokens=6, **GREEDY)
    )
    assert_same_answer(weft, eager)
    assert tokenizer.decode(weft.sequences[0], skip_special_tokens=True) == "Das Haus ist wunderbar."


def test_whisper_listens_to_a_rising_tone(no_interpreter):
    name = "openai/whisper-tiny"
    tone = (torch.linspace(0, 3, 48000).square() * 1000).sin()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    audio = extract(tone.numpy(), sampling_rate=16000, return_tensors="pt").to(DEVICE)
    weft, eager = with_each(
        transformers.AutoModelForSpeechSeq2Seq,
        name,
        lambda model: model.generate(**audio, language="en", max_new_tokens=4, **GREEDY),
    )
    assert_same_answer(weft, eager)
