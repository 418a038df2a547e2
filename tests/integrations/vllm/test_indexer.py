"""Weft's indexer in vLLM: when it is chosen, and DeepSeek V3.2's own CUDA class on it, against transformers."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

from vllm.forward_context import set_forward_context
from vllm.model_executor import custom_op
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import (
    _MODEL_ARCH_BY_HASH,
    get_model_cls,
    initialize_model,
    process_weights_after_loading,
)
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms import current_platform
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from weft_attn.integrations.vllm._cli.fake_gpu import first_of_ranks
from weft_attn.integrations.vllm._indexer import builder as builder_module
from weft_attn.integrations.vllm._indexer import choice, models, op
from weft_attn.integrations.vllm._indexer.builder import WeftIndexerBackend
from weft_attn.integrations.vllm._indexer.packed import PooledBackend
from weft_attn.integrations.vllm._planning import warm_up

from .conftest import random_prompts
from .mla_runner import choose_prefill_as_on_a_gpu
from .runner import DEVICE, configured, kernel_variants
from .sparse_runner import TOP_K, SparseRunner, make_sparse_layer, sparse_deepseek

V32, PAGE = "DeepseekV32ForCausalLM", 64


@pytest.fixture(autouse=True)
def nothing_lasts(monkeypatch):
    monkeypatch.delenv("WEFT_INDEXER", raising=False)
    with mock.patch.dict(custom_op.op_registry_oot):
        yield
    choice._deep_gemm_problem.cache_clear()
    models.__getattr__.cache_clear()


@pytest.fixture
def config(tmp_path):
    with configured(tmp_path, sparse_deepseek()) as config:
        yield config


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({}, None),
        ({"cuda": False, "nvcc": None}, None),
        ({"setting": "1"}, "WEFT_INDEXER is set"),
        ({"supported": False}, "DeepGEMM has no kernels for this GPU"),
        ({"installed": None}, "DeepGEMM is not installed"),
        ({"nvcc": None}, "DeepGEMM finds no nvcc 12.9 or later"),
        ({"release": (12, 8)}, "DeepGEMM finds no nvcc 12.9 or later"),
    ],
)
def test_vllms_indexer_stays_wherever_it_runs(monkeypatch, machine, reason):
    monkeypatch.setenv("WEFT_INDEXER", machine.get("setting", ""))
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(current_platform, "is_cuda", lambda: machine.get("cuda", True))
    monkeypatch.setattr(current_platform, "support_deep_gemm", lambda: machine.get("supported", True))
    monkeypatch.setattr(choice, "find_spec", lambda name: machine.get("installed", True))
    monkeypatch.setattr(deep_gemm, "_deep_gemm_nvcc_path", lambda: machine.get("nvcc", "nvcc"))
    monkeypatch.setattr(deep_gemm, "_nvcc_version", lambda nvcc: machine.get("release", (12, 9)))
    choice._deep_gemm_problem.cache_clear()
    model = SimpleNamespace(hf_text_config=SimpleNamespace(index_topk=2048), model_class_overrides={})
    choice.choose(config := SimpleNamespace(model_config=model, additional_config={"users": 1}), V32)
    assert choice.chosen(config) == reason and config.additional_config["users"] == 1
    assert (V32 in model.model_class_overrides) == bool(reason)


def test_an_additional_config_that_cannot_carry_the_choice_is_named(monkeypatch):
    monkeypatch.setenv("WEFT_INDEXER", "1")
    model = SimpleNamespace(hf_text_config=SimpleNamespace(index_topk=2048), model_class_overrides={})
    with pytest.raises(TypeError, match="additional_config must be a dict, not object"):
        choice.choose(SimpleNamespace(model_config=model, additional_config=object()), V32)
    assert not model.model_class_overrides


def test_before_sm_89_deepseek_takes_vllms_generic_class(monkeypatch):
    monkeypatch.setattr(choice, "lacks_fp8", lambda: True)
    monkeypatch.setitem(choice.MODELS, V32, f"vllm.models.deepseek_v32.nvidia.model:{V32}")
    assert getattr(models, V32).__base__.__module__ == "vllm.model_executor.models.deepseek_v2"


def test_a_class_that_vllm_has_looked_up_is_still_replaced(config, monkeypatch):
    monkeypatch.setenv("WEFT_INDEXER", "1")
    monkeypatch.setattr("vllm.config.model._REGISTERED_MODEL_CLASS_OVERRIDES", set())
    config.model_config.hf_config.architectures = [V32]
    with mock.patch.dict(ModelRegistry.models), mock.patch.dict(_MODEL_ARCH_BY_HASH):
        theirs = get_model_cls(config.model_config)
        choice.choose(config, V32)
        assert get_model_cls(config.model_config).__base__ is theirs


def test_each_class_is_the_one_that_vllm_registers():
    for architecture, path in choice.MODELS.items():
        registered = ModelRegistry.models[architecture]
        assert path == f"{registered.module_name}:{registered.class_name}"


def make_op(config, head_dim=128, **options):
    cache = DeepseekV32IndexerCache(132, torch.uint8, f"indexer{len(options)}", config.cache_config)
    return SparseAttnIndexer(cache, 128, "ue8m0", TOP_K, head_dim, 96, 96, torch.empty(1, TOP_K), **options)


def test_the_op_is_ours_only_in_the_engine_that_chose_it_and_refuses_what_it_lacks(config, monkeypatch):
    op.WeftIndexer.register_in_place()
    with mock.patch.object(SparseAttnIndexer, "__init__", autospec=True, return_value=None):
        assert type(make_op(config)) is SparseAttnIndexer
    monkeypatch.setenv("WEFT_INDEXER", "1")
    config.model_config.hf_text_config.index_n_heads = 4
    choice.choose(config, V32)
    assert make_op(config, skip_k_cache_insert=True).k_cache.get_attn_backend() is WeftIndexerBackend
    with pytest.raises(NotImplementedError, match="the layer argument 'use_fp4_cache'"):
        make_op(config, compress_ratio=1, use_fp4_cache=True)
    with pytest.raises(NotImplementedError, match="heads of 128, and this model's are of 64"):
        make_op(config, head_dim=64, compress_ratio=1, use_fp4_cache=False, skip_k_cache_insert=False)


def test_a_model_whose_indexer_has_no_hook_is_refused_if_vllms_cannot_run(config, monkeypatch):
    monkeypatch.setattr(choice, "reason_to_replace", lambda: "DeepGEMM is not installed")
    cache = DeepseekV32IndexerCache(132, torch.uint8, "indexer", config.cache_config)
    with pytest.raises(NotImplementedError, match=r"no indexer for this model.*DeepGEMM is not installed"):
        make_sparse_layer(config, indexer=SimpleNamespace(k_cache=cache, topk_indices_buffer=None))


def test_a_graphs_tokens_follow_later_steps_and_a_drafter(config):
    runner = SparseRunner(config, make_sparse_layer(config))
    config.compilation_config.static_forward_context["indexer"] = SimpleNamespace(warm_up=lambda metadata: None)
    builder = WeftIndexerBackend.get_builder_cls()(runner.spec, ["indexer"], config, DEVICE)
    common = runner.prepare([(1, 1)] * 5).common
    captured = builder.build_for_cudagraph_capture(common.replace(max_seq_len=1))
    assert captured.max_length == config.model_config.max_model_len
    builder.build(0, runner.prepare([(3, 33), (2, 60)]).common)
    assert captured.lengths.tolist() == [31, 32, 33, 59, 60, 0] and captured.requests[:5].tolist() == [0, 0, 0, 1, 1]
    runner.prepare([(1, 34), (1, 61)])
    builder.update_draft_decode_metadata(captured)
    assert captured.lengths.tolist() == [34, 61, 0, 0, 0, 0] and captured.requests[:2].tolist() == [0, 1]


def test_a_pooled_cache_on_the_second_of_two_ranks_follows_a_drafter(config):
    """The ranks take turns by two pools of four tokens."""
    config.parallel_config.cp_kv_cache_interleave_size = 8
    config.compilation_config.static_forward_context["indexer"] = SimpleNamespace()
    spec = MLAAttentionSpec(block_size=4 * PAGE, num_kv_heads=1, head_size=132, dtype=torch.uint8, tokens_per_state=4)
    with mock.patch.object(builder_module, "get_dcp_world_size_and_rank", lambda sharded: (2, 1)):
        builder = PooledBackend.get_builder_cls()(spec, ["indexer"], config, DEVICE)
        config.parallel_config.cp_kv_cache_interleave_size = 2
        with pytest.raises(NotImplementedError, match="set --cp-kv-cache-interleave-size to 4"):
            PooledBackend.get_builder_cls()(spec, ["indexer"], config, DEVICE)
    offsets, lengths, table, slots = (
        torch.tensor(values, dtype=torch.int32, device=DEVICE)
        for values in ([0, 1, 2, 2], [11, 528, 0], [[5, 0], [7, 3], [0, 0]], [0, 0, -1])
    )
    common = CommonAttentionMetadata(
        query_start_loc=offsets, query_start_loc_cpu=offsets.cpu(), seq_lens=lengths, num_reqs=3, num_actual_tokens=3,
        max_query_len=1, max_seq_len=528, block_table_tensor=table, slot_mapping=slots.long(),
    )  # fmt: skip
    with mock.patch.object(warm_up, "before_step"):
        metadata = builder.build(0, common)
    assert (metadata.lengths.tolist(), metadata.slots.tolist()) == ([0, 66, 0], [-1, 3 * PAGE + 1, -1])
    assert (metadata.num_decodes, metadata.num_decode_tokens, metadata.num_prefills) == (3, 3, 0)
    lengths[:2] += 1
    builder.update_draft_decode_metadata(metadata)
    assert (metadata.lengths.tolist(), metadata.slots.tolist()) == ([1, 66, 0], [5 * PAGE, -1, -1])
    assert metadata.visible.tolist() == [12, 529, 0]
    assert metadata.shard.positions_of(torch.arange(4)).tolist() == [2, 3, 6, 7]


class Engine:
    """Runs a model's steps. Request r has page 1 + r of each cache, and the rest is NaN."""

    def __init__(self, config, model):
        self.config, self.model, self.builders = config, model, {}
        for name, layer in config.compilation_config.static_forward_context.items():
            width, dtype = (132, torch.uint8) if "indexer" in name else (576, config.model_config.dtype)
            layer.bind_kv_cache(torch.empty(3, 1, PAGE, width, dtype=dtype, device=DEVICE))
            layer.kv_cache.view(torch.uint8).fill_(255)
            spec = MLAAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=width, dtype=dtype)
            builder = layer.get_attn_backend().get_builder_cls()
            table = {"block_table_width": 4} if builder.requires_block_table_width else {}
            self.builders[name] = builder(spec, [name], config, DEVICE, **table)

    def step(self, texts, spans):
        """The logits of each text's tokens in its span."""
        positions = torch.cat([torch.arange(*span) for span in spans])
        lengths = torch.tensor([stop for _, stop in spans], dtype=torch.int32)
        new = torch.tensor([stop - start for start, stop in spans])
        offsets = torch.nn.functional.pad(new.cumsum(0), (1, 0)).int()
        table = torch.tensor([[1, 0, 0, 0], [2, 0, 0, 0]], dtype=torch.int32, device=DEVICE)
        slots = (positions + PAGE * (1 + torch.arange(2).repeat_interleave(new))).to(DEVICE)
        common = CommonAttentionMetadata(
            query_start_loc=offsets.to(DEVICE), query_start_loc_cpu=offsets, seq_lens=lengths.to(DEVICE),
            seq_lens_cpu_upper_bound=lengths, num_reqs=2, num_actual_tokens=len(slots), max_query_len=int(new.max()),
            max_seq_len=int(lengths.max()), block_table_tensor=table, slot_mapping=slots,
        )  # fmt: skip
        metadata = {name: builder.build(0, common) for name, builder in self.builders.items()}
        tokens = torch.tensor([token for text, span in zip(texts, spans, strict=True) for token in text[slice(*span)]])
        with set_forward_context(metadata, self.config, slot_mapping=dict.fromkeys(metadata, slots)):
            hidden = self.model(tokens.to(DEVICE), positions.to(DEVICE))
        return self.model.compute_logits(hidden).float().cpu().split(new.tolist())


@contextmanager
def deepseek_v32(folder):
    """vLLM's lists are a multiple of 128 wide. The op fills only as much of one as the model's own top-k."""
    shape = json.loads((folder / "config.json").read_text())
    with (
        configured(folder, shape | {"index_topk": 128}, "float32") as config,
        first_of_ranks(config.parallel_config),
        mock.patch.dict(choice.MODELS, {V32: f"vllm.models.deepseek_v32.nvidia.model:{V32}"}),
        mock.patch.object(mla_attention, "get_mla_prefill_backend", choose_prefill_as_on_a_gpu),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        torch.inference_mode(),
    ):
        config.additional_config = {choice._KEY: "a test"}
        config.compilation_config.custom_ops = ["none"]
        with set_default_torch_dtype(torch.float32):
            model = initialize_model(config, model_class=getattr(models, V32))
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        process_weights_after_loading(model, config.model_config, DEVICE)
        model.model.layers[0].self_attn.indexer.indexer_op.topk_tokens = shape["index_topk"]
        yield Engine(config, model)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, whole engines run this class")
def test_deepseek_v32s_own_layer_in_chunks_and_decodes(make_model, monkeypatch):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 32, "v_head_dim": 32}
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "q_lora_rank": 64}
    seeded = make_model("deepseek_v32", torch.float32, index_n_heads=4, index_topk=4, **heads, **sizes)
    monkeypatch.setattr("weft_attn.integrations.vllm._sparse.impl._WARM_UP_TOKENS", (1,))
    texts = random_prompts(11, 7)
    with deepseek_v32(seeded.folder) as engine:
        with kernel_variants() as warmed:
            warm_up.before_step()
        with kernel_variants() as needed:
            steps = [engine.step(texts, spans) for spans in ([(0, 5), (0, 5)], [(5, 10), (5, 6)], [(10, 11), (6, 7)])]
    assert len(ours := {variant for variant in needed if "index" in variant[0]._kernel.fn.__name__}) == 3
    assert ours <= warmed

    logits = torch.cat([part for parts in zip(*steps, strict=True) for part in parts])
    exact = torch.cat([seeded.model(torch.tensor([text])).logits[0] for text in texts])
    selects = torch.cat([torch.arange(len(text)) >= 4 for text in texts])
    agrees = (logits - exact).abs().amax(1) < 1e-4
    assert agrees[~selects].all()
    assert agrees[selects].float().mean() >= 0.7  # transformers' indexer is not in FP8, so a close call may differ
