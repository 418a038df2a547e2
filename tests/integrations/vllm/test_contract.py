"""What vLLM may tell a layer is read or refused by name, and the installed vLLM's source holds nothing else."""

import ast
import dataclasses
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("vllm")

import vllm
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, CommonAttentionMetadata, MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from weft_attn.integrations.vllm import _contract
from weft_attn.integrations.vllm._contract import LAYER_ATTRIBUTES, SELECTOR_FLAGS, STEP_FIELDS, UNSUPPORTED
from weft_attn.integrations.vllm._dense.impl import WeftImpl
from weft_attn.integrations.vllm._mla.impl import WeftMLAImpl
from weft_attn.integrations.vllm._mla.prefill import WeftMLAPrefill
from weft_attn.integrations.vllm._planning.metadata import WeftMetadata
from weft_attn.integrations.vllm._sparse.impl import WeftSparseImpl

from .mla_runner import MLARunner, deepseek, make_mla_layer
from .runner import DECODE, DEVICE, DIM, HEADS, KV_HEADS, Runner, configured, make_layer

ROOT = Path(vllm.__file__).parent
MODELS = "model_executor/models", "models"


@pytest.fixture(params=["dense", "MLA"])
def served(request, tmp_path):
    """A layer, and what makes its builder."""
    if request.param == "dense":
        with configured(tmp_path) as config:
            layer = make_layer()
            yield layer, functools.partial(Runner, config, layer)
    else:
        with configured(tmp_path, deepseek()) as config:
            layer = make_mla_layer(config)
            yield layer, functools.partial(MLARunner, config, layer)


def refused(name):
    return pytest.raises(NotImplementedError, match=f"WEFT does not support .*'{name}'")


def test_an_unknown_attribute_is_refused(served):
    layer, start = served
    for owner in layer, layer.impl:
        for value in 0.5, False, torch.nn.Parameter(torch.ones(2)):
            owner.temperature = value
            with refused("temperature"):
                start()
            del owner.temperature
    layer.temperature = None
    start()


def test_an_attribute_of_a_subclass_is_refused(config):
    class Segmented(Attention):
        doc_range_segments = True

    with pytest.raises(NotImplementedError, match="'doc_range_segments': use --attention-backend FLASH_ATTN"):
        Runner(config, make_layer(kind=Segmented))


def test_a_models_stand_in_keeps_attributes_of_its_own(config):
    layer = torch.nn.Module()
    layer.impl, layer.o_proj = make_layer().impl, torch.nn.Linear(1, 1)
    _contract.check_layer(layer, config)
    layer.logical_mask_mod = max
    with refused("logical_mask_mod"):
        _contract.check_layer(layer, config)


@pytest.mark.parametrize("listed", [["owner", "doc_range_segments"], "doc_range_segments, owner"])
def test_a_user_may_vouch_for_an_unknown_attribute_alone(config, listed):
    layer = make_layer()
    layer.owner = "a profiler"
    with pytest.raises(NotImplementedError, match="list it as weft_harmless_attributes in --additional-config"):
        Runner(config, layer)
    config.additional_config = {"weft_harmless_attributes": listed}
    Runner(config, layer)
    layer.doc_range_segments = True
    with refused("doc_range_segments"):
        Runner(config, layer)
    config.additional_config = {"weft_harmless_attributes": True}
    with pytest.raises(ValueError, match="must be a list of names"):
        Runner(config, layer)


def test_an_unknown_keyword_of_a_call_is_refused(served):
    layer, _ = served
    if isinstance(layer, Attention):
        calls = [layer.impl.forward, layer.impl.do_kv_cache_update]
    else:
        prefill = layer.prefill_backend
        calls = [layer.impl.forward_mqa, layer.impl.forward_mha, layer.impl.do_kv_cache_update]
        calls += [prefill.run_prefill_new_tokens, prefill.run_prefill_context_chunk]
    for call in calls:
        parameters = inspect.signature(call).parameters.values()
        required = [None for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        with refused("temperature"):
            call(*required, temperature=0.5)


def test_a_query_that_the_model_quantised_is_refused_where_weft_takes_none(config):
    layer = make_layer(query_pre_quantized=True)
    q, kv = torch.zeros(2, HEADS * DIM, device=DEVICE), torch.zeros(2, KV_HEADS * DIM, device=DEVICE)
    with set_forward_context(None, config), refused("query_pre_quantized"):
        layer(q.to(torch.float8_e4m3fn), kv, kv, output_dtype=q.dtype)


def test_an_unknown_field_of_a_step_is_refused(served):
    runner = served[1]()
    common = runner.prepare(DECODE).common
    newer = dataclasses.make_dataclass("Newer", [("tree_mask", object, None)], bases=(CommonAttentionMetadata,))
    common = newer(**{field.name: getattr(common, field.name) for field in dataclasses.fields(common)})
    metadata = runner.builder.build(0, common)
    for name, value in [("tree_mask", 1), ("rswa_prefix_lens", runner.lengths), ("mm_req_doc_ranges", {0: [(1, 5)]})]:
        with refused(name):
            runner.builder.build(0, common.replace(**{name: value}))
    for name, value in [("packed", [1]), ("causal", False), ("query_start_loc", runner.offsets.clone())]:
        with refused(name):
            setattr(metadata, name, value)
    metadata.packed = None


# The rest reads vLLM's source. A failure names what a release added: read it, refuse it, or list it with a reason.


@functools.cache
def sources(*places):
    paths = [path for place in places for path in ([ROOT / place] if ".py" in place else (ROOT / place).rglob("*.py"))]
    assert paths
    return [path.read_text() for path in paths]


def found(pattern, *places):
    return {name for source in sources(*places) for name in re.findall(pattern, source)}


def parameters(function):
    every = inspect.signature(function).parameters.values()
    return [p.name for p in every if p.kind is not p.VAR_KEYWORD and p.name != "self"]


@pytest.mark.parametrize(
    ("theirs", "ours", "methods"),
    [
        (AttentionImpl, WeftImpl, ["__init__", "forward"]),
        (MLAAttentionImpl, WeftMLAImpl, ["forward_mqa", "forward_mha", "do_kv_cache_update"]),
        (SparseMLACommonImpl, WeftSparseImpl, ["_forward_mqa_kernel", "forward_mha", "do_kv_cache_update"]),
        (MLAPrefillBackend, WeftMLAPrefill, ["run_prefill_new_tokens", "run_prefill_context_chunk"]),
    ],
)
def test_we_take_vllms_parameters_in_vllms_order(theirs, ours, methods):
    for method in methods:
        expected = parameters(getattr(theirs, method))
        assert parameters(getattr(ours, method))[: len(expected)] == expected


def test_we_know_every_flag_of_the_selector_and_field_of_a_step():
    assert set(parameters(AttentionBackend.validate_configuration)) - SELECTOR_FLAGS == set()
    assert _contract._unknown_fields(CommonAttentionMetadata) == ["rswa_prefix_lens"]
    assert STEP_FIELDS.isdisjoint(UNSUPPORTED) and LAYER_ATTRIBUTES.isdisjoint(UNSUPPORTED)


def test_we_know_every_argument_of_a_layer():
    """An argument that a layer names never reaches the impl, unless the layer hands it on."""
    handed_on = {*parameters(WeftImpl.__init__), "per_layer_sliding_window"}
    for_the_layer = {"cache_config", "prefix", "prefill_backend_cls", "query_pre_quantized"}
    sparse = {"index_group_builder", "shardq_eligible", "topk_indices_buffer"}
    named = {*parameters(Attention.__init__), *parameters(MLAAttention.__init__)}
    assert named - handed_on - for_the_layer - sparse - LAYER_ATTRIBUTES == set()

    calls = found(r"(?sm)^( +)\S[^\n]*= (?:MLA)?(Attention\((?:[^\n]*\)$|.*?^\1\)))", *MODELS)
    passed = {keyword.arg for _, call in calls for keyword in ast.parse(call).body[0].value.keywords}
    other_classes = {"disable_tp"}  # Pixtral's own Attention
    with_own_backend = {"indexer_name", "sdsa_config", "valid_counts_buffer"}
    assert "sinks" in passed
    assert passed - named - handed_on - UNSUPPORTED.keys() - other_classes - with_own_backend == {None}


def test_we_know_every_attribute_that_vllms_layers_set():
    assigned = r"(?:self\.|replace_parameter\(\s*self,\s*\")([a-zA-Z]\w*)(?:\"|:.* = | = )"
    names = set(re.findall(assigned, inspect.getsource(Attention) + inspect.getsource(MLAAttention)))
    names |= found(r"layer\.([a-z]\w*) = ", "model_executor/layers/quantization/kv_cache.py")
    assert {"use_mm_prefix", "W_UV", "k_scale"} <= names
    assert names - LAYER_ATTRIBUTES == set()


def test_we_know_every_attribute_that_a_built_in_backend_reads():
    read = r"(?:(?<![\w.])layer\.|getattr\(\s*(?:layer|layers\.get\(name\)),\s*\")(\w+)"
    names = found(read, "v1/attention/backends")
    scales = {name for name in names if re.fullmatch(r"_[qkvo]_scale(_cpu|_float)?", name)}
    own_state = {name for name in names if name.startswith(("_tq_", "_uq_"))} | {"isa", "_v_up_proj"}
    sparse = {"use_sp_shardq", "_decode_concat_quant_fp8_op"}
    assert {"logical_mask_mod", "mm_prefix_clamp_sliding_window"} <= names
    assert names - LAYER_ATTRIBUTES - UNSUPPORTED.keys() - scales - own_state - sparse == set()


def test_we_know_every_attribute_that_a_model_sets():
    names = found(r"\.(?:attn|impl)\.(\w+) = ", *MODELS)
    read = {"dcp_rank", "dcp_world_size", "forward", "__class__"}
    with_own_backend = {"segmented_causal", "segmented_query_limit", "topk_indices_buffer", "indexer_projections"}
    other_classes = {"apply_rotary_emb", "shard_fused_wqa_wkv"}  # OmniEVIE's vision attention, and DeepSeek V4.1's
    other_classes |= {"cp_rank", "cp_world", "indexer_cp", "sparse_bt_buffer", "sparse_ctx_buffer"}  # an indexer
    assert "kv_cache_update_bypass" in names
    assert names - LAYER_ATTRIBUTES - UNSUPPORTED.keys() - read - with_own_backend - other_classes == set()


def test_we_know_every_field_that_vllms_layers_and_runner_set_on_metadata():
    places = "model_executor/layers/attention", "model_executor/models", "v1/worker/gpu"
    names = found(r"(?<![\w.])(?:attn_)?metadata\.(\w+) = ", *places)
    cleared_if_present = {"mm_prefix_range_tensor", "mm_prefix_query_range_tensor"}
    assert "slot_mapping" in names
    assert names - WeftMetadata.assignable - UNSUPPORTED.keys() - cleared_if_present - {"shardq"} == set()
