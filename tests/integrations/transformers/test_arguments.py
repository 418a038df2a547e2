"""Each keyword, and each attribute that eager attention reads, is read by Weft, known to be harmless, or refused."""

import inspect
import re
from unittest import mock

import pytest
import torch
from transformers.utils import TransformersKwargs

from weft_attn.integrations.transformers import _arguments, _attention, ignore_arguments
from weft_attn.integrations.transformers._attention import attention_forward
from weft_attn.integrations.transformers._masks.make import make_mask

from .call_sites import keywords_at_attention, sources
from .tiny_models import DEVICE, build, tokens


@pytest.fixture(autouse=True)
def own_list(monkeypatch, no_interpreter):
    monkeypatch.setattr(_arguments, "_ignored", set(_arguments._ignored))


def test_the_sweep_finds_keywords_however_they_travel():
    source = """
class Attention:
    def forward(self, states, taken=None, **kwargs):
        kwargs["stored"] = 1
        extras = {"spread": 1}
        attention_interface(self, states, written=1, **extras, **kwargs)

class Model:
    def __init__(self):
        self.layers = ModuleList([Attention() for _ in range(2)])

    def forward(self, states, **kwargs):
        kwargs.update(updated=1)
        for layer in self.layers:
            layer(states, taken=1, handed_on=1, **kwargs)
"""
    assert keywords_at_attention(source) == {"stored", "spread", "written", "updated", "handed_on"}


def test_what_the_models_of_this_release_send_is_known():
    known = {*inspect.signature(attention_forward).parameters, *_arguments._ignored}
    senders = dict.fromkeys(TransformersKwargs.__annotations__, "every model")
    attributes = set()
    for family, source in sources():
        senders |= dict.fromkeys(keywords_at_attention(source), family)
        for eager in re.findall(r"^def \w*eager_attention\w*\(.*?^(?=[a-z@])", source, re.DOTALL | re.MULTILINE):
            attributes.update(re.findall(r"""\bmodule(?:\.|, ")(\w+)""", eager))
    assert {"s_aux", "use_cache", "block_indices"} < senders.keys()
    unknown = {name for name in senders.keys() - known if not name.startswith(_arguments._OUTPUT_FLAGS)}
    assert {name: senders[name] for name in unknown} == {}
    assert attributes - _arguments._PLAIN_ATTRIBUTES == {"sinks"}


@pytest.mark.parametrize("name", ["temperature_per_head", "output_gate"])
def test_an_unknown_keyword_is_refused_until_the_user_vouches_for_it(name):
    model, ids = build("llama", "weft"), tokens(1, 3)
    expected = model(ids, **{name: None}).logits
    with pytest.raises(NotImplementedError, match=f"LlamaAttention passed `{name}`.*ignore_arguments"):
        model(ids, **{name: torch.ones(2)})
    ignore_arguments(name)
    assert torch.equal(model(ids, **{name: torch.ones(2)}).logits, expected)


def test_an_unknown_keyword_of_the_mask_function_is_refused():
    with pytest.raises(NotImplementedError, match="`prefix_length`"):
        make_mask(1, 4, 4, prefix_length=2)


def test_names_to_ignore_are_checked():
    with pytest.raises(TypeError, match="a string of its own"):
        ignore_arguments(["a", "b"])
    with pytest.raises(ValueError, match="'a, b' is not the name"):
        ignore_arguments("a, b")


def test_the_keywords_of_trainers_and_tokenizers_pass():
    model, ids = build("llama", "weft"), tokens(1, 3)
    tensors = dict.fromkeys(["token_type_ids", "shift_labels", "seq_idx", "task_ids", "completion_mask"], ids)
    flags = dict.fromkeys(["output_hidden_states", "output_router_logits", "return_token_accuracy"], True)
    assert torch.equal(model(ids, **tensors, **flags, num_items_in_batch=3).logits, model(ids).logits)


def test_batch_invariant_reaches_the_kernels(monkeypatch):
    monkeypatch.setattr(_attention, "attention_by_head", spy := mock.Mock(wraps=_attention.attention_by_head))
    build("llama", "weft")(tokens(1, 3), batch_invariant=True)
    assert [call.args[3]["batch_invariant"] for call in spy.call_args_list] == [True, True]


def eager_attention_forward(module, query, key, value):
    scores = query @ key.mT * module.head_dim**-0.5 + module.slopes + getattr(module, "shift", 0)
    return torch.cat([scores, module.sinks], -1).softmax(-1)[..., :-1] @ value


class Layer(torch.nn.Module):
    head_dim = 16

    def forward(self, states, implementation, **options):
        return (implementation or eager_attention_forward)(self, states, states, states, **options)


@pytest.mark.parametrize("name", ["slopes", "shift", "sinks"])
def test_an_attribute_that_only_eager_attention_reads_is_refused(name):
    layer, states = Layer(), torch.ones(1, 1, 2, 16, device=DEVICE)
    torch.testing.assert_close(layer(states, attention_forward)[0], states.transpose(1, 2))
    setattr(layer, name, torch.zeros(1, device=DEVICE))
    with pytest.raises(NotImplementedError, match=f"reads the layer's `{name}`"):
        layer(states, attention_forward)
