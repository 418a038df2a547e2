"""Models whose indexer chooses fewer keys than a query could see, against eager attention."""

from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

import weft_attn
from weft_attn.integrations.transformers import _sparse
from weft_attn.integrations.transformers._attention import attention_forward
from weft_attn.integrations.transformers._cli.layers import find_layers

from .tiny_models import DEVICE, SPARSE, assert_matches_eager, build, error, generated_logits, gradients, padded, tokens

LENGTH = 11
CONFIG, LAYER = transformers.PreTrainedConfig(attn_implementation="weft"), torch.nn.Module()
KEEPS_CHOICES = hasattr(masking_utils, "build_attention_mask_from_topk")
FAMILIES = [family for family in SPARSE if family in transformers.CONFIG_MAPPING]

# Before 5.26, these models compute with their mask.
pytestmark = pytest.mark.filterwarnings(
    f"{'error' if KEEPS_CHOICES else 'ignore'}:.*quadratic memory", "ignore:`past_key_values` is deprecated"
)
keeps_choices = pytest.mark.skipif(not KEEPS_CHOICES, reason="this release's models build a full mask")


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(_sparse, "CHUNK", 6)


def prefill(model):
    return model(tokens(1, LENGTH), use_cache=False)[0]


def padded_batch(model):
    mask = padded(LENGTH)
    return model(tokens(3, LENGTH), attention_mask=mask, use_cache=False)[0][mask.bool()]


def generation(model):
    """A padded prompt and two decodes, by hand, since not every family has a class that generates text alone."""
    ids, mask, cache, outputs = tokens(2, LENGTH), padded(LENGTH)[::2], None, []
    for start, end in (0, LENGTH - 2), (LENGTH - 2, LENGTH - 1), (LENGTH - 1, LENGTH):
        output = model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
        cache, outputs = output.past_key_values, [*outputs, output[0][:, -1]]
    return torch.stack(outputs)


def training(model):
    return gradients(model.train().requires_grad_(), padded_batch(model))


@pytest.mark.parametrize("run", [prefill, padded_batch, generation, training])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, run, no_interpreter):
    if family == "qwen4_exp_text" and not KEEPS_CHOICES and run is not prefill:
        pytest.skip("in 5.17 it adds two masks, and eager attention gives NaN for padded batches")
    assert_matches_eager(family, run)


@pytest.mark.parametrize("run", [generation, training])
def test_on_the_kernels(run):
    """HY V4 has sinks."""
    assert_matches_eager("hy_v4", run, num_hidden_layers=1, indexer_types=["full"], mlp_layer_types=["dense"])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, no_interpreter):
    assert_matches_eager(
        "deepseek_v32", lambda model: generated_logits(model, cache_implementation=cache, disable_compile=True)
    )


@keeps_choices
@pytest.mark.parametrize(("route", "run"), [("_gathered", generation), ("_masked", prefill), ("_masked", training)])
def test_the_comparison_notices_a_lost_key(route, run, monkeypatch, no_interpreter):
    attend = getattr(_sparse, route)
    monkeypatch.setattr(_sparse, route, lambda q, k, v, chosen, options: attend(q, k, v, chosen[..., :-1], options))
    with pytest.raises(AssertionError, match="Weft differs from eager"):
        assert_matches_eager("deepseek_v32", run)


@keeps_choices
@pytest.mark.parametrize(
    ("family", "indexed", "listed"),
    [("deepseek_v32", True, True), ("minimax_m3_vl_text", True, False), ("llama", False, False)],
)
def test_the_command_line_finds_an_indexer_of_keys_or_of_blocks(family, indexed, listed, tmp_path):
    build(family, "eager").config.save_pretrained(tmp_path)
    _, layers = find_layers(str(tmp_path))
    assert [(layer.indexed, layer.listed) for layer in layers] == [(indexed, listed)]


def attend_to(chosen, q, k, v, **keywords):
    mask = masking_utils.build_attention_mask_from_topk(CONFIG, chosen, q, k.shape[2])
    return attention_forward(LAYER, q, k, v, mask, indices=chosen, **keywords)[0]


def newest_keys(queries, keys, choices=4):
    """With q, k and v for them."""
    chosen = (torch.arange(keys - queries, keys)[:, None] - torch.arange(choices)).clamp(min=-1)
    generator = torch.Generator().manual_seed(0)
    qkv = [torch.randn(1, 1, length, 16, generator=generator) for length in (queries, keys, keys)]
    return [tensor.to(DEVICE) for tensor in (chosen[None], *qkv)]


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if type(x) is torch.Tensor)])
        return result


@keeps_choices
def test_memory_is_linear_in_the_length(no_interpreter, monkeypatch):
    monkeypatch.setattr(_sparse, "CHUNK", 32)

    def largest_and_saved(length):
        chosen, *qkv = (tensor.cpu() for tensor in newest_keys(length, length))
        saved, positions = {}, torch.arange(length)[None]

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with LargestTensor() as largest:
            attend_to(chosen, *qkv, position_ids=positions)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = attend_to(chosen, *(x.requires_grad_() for x in qkv), position_ids=positions)
        assert out.requires_grad
        return torch.tensor([largest.elements, sum(saved.values())])

    assert (largest_and_saved(512) <= 4 * largest_and_saved(128)).all()


@keeps_choices
@pytest.mark.parametrize(
    ("queries", "keys", "keywords", "gathers"),
    [(1, 5, {}, True), (2, 9, {}, True), (1, 4, {}, False), (3, 9, {}, False), (1, 5, {"softcap": 9.0}, False)],
)
def test_keys_are_gathered_where_that_reads_less(queries, keys, keywords, gathers, monkeypatch, no_interpreter):
    monkeypatch.setattr(weft_attn, "sparse_attention", spy := mock.Mock(wraps=weft_attn.sparse_attention))
    attend_to(*newest_keys(queries, keys), **keywords)
    assert spy.called == gathers


@keeps_choices
def test_a_bias_beside_chosen_keys_is_refused():
    with pytest.raises(NotImplementedError, match="`position_bias`, which Weft does not take beside an indexer's keys"):
        attend_to(*newest_keys(1, 5), position_bias=torch.zeros(1, 1, 1, 5, device=DEVICE))


@keeps_choices
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (9, 9)])
def test_each_route_compiles_into_one_graph(queries, keys, no_interpreter):
    chosen, *qkv = newest_keys(queries, keys)
    torch.compiler.reset()
    compiled = torch.compile(attend_to, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(chosen, *qkv), attend_to(chosen, *qkv))


@pytest.mark.gpu
@keeps_choices
@pytest.mark.parametrize("queries", [1, 2500])
def test_deepseeks_heads_in_half_precision(queries, monkeypatch):
    """A decode, and a prefill in three chunks with its gradients. The tolerance is three times eager's own error."""
    monkeypatch.undo()
    torch.manual_seed(0)
    qkv = [torch.randn(2, 4, *shape, device=DEVICE).bfloat16() for shape in ((queries, 192), (2500, 192), (2500, 128))]
    chosen = torch.rand(2, queries, 2500, device=DEVICE).topk(512).indices.int()
    hidden = ~masking_utils.build_selection_mask(chosen, 2500)[:, None]

    def eager(q, k, v):
        return ((q @ k.mT * 192**-0.5).masked_fill(hidden, -torch.inf).softmax(3) @ v).transpose(1, 2)

    def results(attend, dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_(queries > 1) for tensor in qkv]
        out = attend(*inputs)
        return [out, *(torch.autograd.grad(out.float().square().sum(), inputs) if queries > 1 else ())]

    ours = results(lambda *inputs: attend_to(chosen, *inputs), torch.bfloat16)
    for found, rounded, exact in zip(ours, results(eager, torch.bfloat16), results(eager, torch.float32), strict=True):
        assert error(found, exact) <= 3 * error(rounded, exact)
