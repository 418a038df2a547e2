"""Models under torch.compile, in one graph."""

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import CompileConfig
from transformers import masking_utils as hf

from weft_attn.integrations.transformers._attention import attention_forward
from weft_attn.integrations.transformers._masks.compact import CompactMask
from weft_attn.integrations.transformers._masks.make import make_mask

from .tiny_models import DEVICE, assert_matches_eager, generated_logits, gradients, padded, tokens

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"
ONE_LAYER = {"num_hidden_layers": 1}

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, **options):
    if model.config._attn_implementation == "weft":
        model.forward = torch.compile(model.forward, backend=BACKEND, fullgraph=True, **options)
    return model


def test_every_known_mask_stays_compact_in_a_graph():
    def masks(documents):
        functions = [
            hf.bidirectional_mask_function,
            hf.sliding_window_bidirectional_mask_function(2),
            hf.chunked_causal_mask_function(3, documents[:, 0]),
            hf.and_masks(hf.sliding_window_causal_mask_function(2), hf.packed_sequence_mask_function(documents)),
        ]
        return [make_mask(1, 6, 6, mask_function=function) for function in functions]

    documents = torch.tensor([[1, 1, 1, 1, 2, 2]])
    traced = torch.compile(masks, backend="aot_eager", fullgraph=True)(documents)
    assert all(isinstance(mask, CompactMask) for mask in traced)
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        assert all(map(torch.equal, traced, masks(documents)))


def test_an_unknown_mask_warns_without_breaking_the_graph():
    def mask(make, blocks):
        return make(1, 4, 4, mask_function=hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(blocks)))

    blocks = torch.tensor([[-1, 0, 0, -1]])
    with pytest.warns(UserWarning, match="no compact form"):
        traced = torch.compile(mask, backend="aot_eager", fullgraph=True)(make_mask, blocks)
    assert torch.equal(traced, mask(hf.eager_mask, blocks))


def test_one_graph_serves_padded_batches_of_several_lengths():
    def run(model):
        compiled(model, dynamic=True)
        logits = []
        for length, stance in (19, "default"), (24, "fail_on_recompile"), (32, "fail_on_recompile"):
            mask = padded(length)[::2].clone()
            with torch.compiler.set_stance(stance):
                logits.append(model(tokens(2, length), attention_mask=mask, use_cache=False).logits[mask.bool()])
        return torch.cat(logits)

    assert_matches_eager("mistral", run, **ONE_LAYER)


@pytest.mark.parametrize("offsets", [False, True])
def test_training_on_packed_documents(offsets):
    inputs = {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2]], device=DEVICE), "use_cache": False}
    if offsets:
        inputs |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 6, 9], device=DEVICE))

    def run(model):
        return gradients(model, compiled(model.requires_grad_().train())(tokens(1, 9), **inputs).logits)

    assert_matches_eager("mistral", run, **ONE_LAYER)


@pytest.mark.parametrize("family", ["mistral", "eurobert"])
def test_one_graph_serves_rows_with_and_without_documents(family):
    def run(model):
        compiled(model)
        ids, outputs = tokens(1, 9), []
        for lengths, stance in ([4, 5], "default"), ([9], "fail_on_recompile"):
            if model.config._attn_implementation == "eager":
                outputs += [model(document)[0] for document in ids.split(lengths, 1)]
                continue
            positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
            with torch.compiler.set_stance(stance):
                outputs.append(model(ids, position_ids=positions, attention_mask=torch.ones_like(ids))[0].clone())
        return torch.cat(outputs, 1)

    assert_matches_eager(family, run, **ONE_LAYER)


@pytest.mark.parametrize("aliased", [False, True])
@pytest.mark.parametrize("made_outside", [False, True])
def test_a_write_to_the_mask_reaches_the_layer(made_outside, aliased):
    def attend(q, mask):
        mask = make_mask(1, 4, 4, device=DEVICE) if mask is None else mask
        (mask.detach() if aliased else mask)[..., -1] = 0
        return attention_forward(None, q, q, q, mask)[0]

    q = torch.randn(1, 1, 4, 16, device=DEVICE)
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        mask = make_mask(1, 4, 4, device=DEVICE) if made_outside else None
        out = torch.compile(attend, backend=BACKEND, fullgraph=True)(q, mask)
    torch.testing.assert_close(out, attend(q, hf.eager_mask(1, 4, 4, device=DEVICE)))


def static_steps(model):
    with torch._dynamo.config.patch(recompile_limit=2):  # the prompt, and every step
        return generated_logits(compiled(model), steps=4, cache_implementation="static", disable_compile=True)


def test_generate_with_a_static_cache():
    assert_matches_eager("llama", static_steps, **ONE_LAYER)


def test_generate_with_a_static_cache_and_a_model_that_computes_with_its_mask():
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        assert_matches_eager("doge", static_steps, **ONE_LAYER)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_replays_cuda_graphs(family):
    def run(model):
        eager = model.config._attn_implementation == "eager"
        options = {"disable_compile": True} if eager else {"compile_config": CompileConfig(fullgraph=True)}
        return generated_logits(model, steps=6, cache_implementation="static", **options)

    skips = counters["inductor"]["cudagraph_skips"]
    assert_matches_eager(family, run, sliding_window=64)
    assert counters["inductor"]["cudagraph_skips"] == skips
