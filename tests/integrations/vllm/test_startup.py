"""What an operator reads at start-up: a refusal, or one line on what Weft serves."""

import logging
import re
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models import config as model_checks
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import jit_monitor
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

import weft_attn
from weft_attn import telemetry
from weft_attn.integrations.vllm import _bypasses, _contract, _refusals, _registration, _startup
from weft_attn.integrations.vllm._backend import WeftBackend, WeftDenseBackend, WeftMLABackend, WeftSparseBackend
from weft_attn.integrations.vllm._planning import warm_up

from .mla_runner import deepseek, make_mla_layer
from .runner import DIM, HEADS, SCALE, Runner, configured, make_layer
from .sparse_runner import make_sparse_layer, sparse_deepseek

MLA = {"use_mla": True, "head_size": 576}
SPARSE = {**MLA, "use_sparse": True}


def reasons(**changes):
    wanted = AttentionSelectorConfig(head_size=128, dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None)
    return WeftBackend.validate_configuration(
        device_capability=DeviceCapability(9, 0), **wanted._replace(**changes)._asdict()
    )


@pytest.mark.parametrize(
    "wanted",
    [
        {"head_size": 512, "kv_cache_dtype": "bfloat16", "block_size": 48, "has_sink": True},
        {"has_sliding_window": True, "use_mm_prefix": True, "use_non_causal": True},
        {"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True, "use_kv_connector": True},
        {"kv_cache_dtype": "int4_per_token_head", "head_size": 96, "use_non_causal": True},
        {"kv_cache_dtype": "nvfp4", "head_size": 64, "has_sink": True, "use_dcp": True},
        {"kv_cache_dtype": "turboquant_4bit_nc", "has_sliding_window": True, "use_mm_prefix": True},
        {"use_batch_invariant": True, "use_dcp": True, "use_adaptive_verification": True},
        {**MLA, "kv_cache_dtype": "fp8", "use_non_causal": True, "use_dcp": True, "use_batch_invariant": True},
        {**SPARSE, "kv_cache_dtype": "fp8_ds_mla", "has_sink": True, "use_dcp": True, "use_kv_connector": True},
        {**SPARSE, "kv_cache_dtype": "fp8", "head_size": 512, "use_adaptive_verification": True},
    ],
)
def test_vllm_accepts_what_we_serve(config, wanted):
    assert reasons(**wanted) == []


def test_one_name_gives_each_layer_its_own_backend(config):
    for size, mla in [(576, True), (64, False), (320, True), (576, True), (80, False)]:
        backend = get_attn_backend(size, torch.float16, "auto", use_mla=mla)
        assert backend is (WeftMLABackend if mla else WeftDenseBackend)
        assert backend.get_name() == "WEFT"
        assert get_attn_backend(576, torch.float16, "auto", True, use_sparse=True, num_heads=size) is WeftSparseBackend


def test_a_platform_may_look_the_name_up_again_instead(config, monkeypatch):
    """As ROCm's does."""

    def select(selected_backend, attn_selector_config, num_heads=None):
        wanted = attn_selector_config._asdict()
        assert not selected_backend.get_class().validate_configuration(device_capability=None, **wanted)
        return selected_backend.get_path()

    monkeypatch.setattr(current_platform, "get_attn_backend_cls", select)
    for size, mla in [(576, True), (64, False), (320, True), (512, True), (80, False)]:
        backend = get_attn_backend(size, torch.float16, "auto", use_mla=mla, num_heads=7)  # not in vLLM's cache
        expected = WeftMLABackend if mla else WeftDenseBackend
        assert backend.is_mla() == mla and backend.get_impl_cls() is expected.get_impl_cls()
        assert backend.get_builder_cls() is expected.get_builder_cls()
    sparse = get_attn_backend(576, torch.float16, "auto", use_mla=True, use_sparse=True, num_heads=7)
    assert sparse.is_sparse() and sparse.get_impl_cls() is WeftSparseBackend.get_impl_cls()


def test_an_unknown_flag_is_refused(config):
    wanted = AttentionSelectorConfig(head_size=128, dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None)
    (reason,) = WeftBackend.validate_configuration(**wanted._asdict(), use_tree=True, use_ring=False)
    assert "the feature 'use_tree'" in reason


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({**SPARSE, "use_hisparse": True}, "HiSparse: use --attention-backend FLASHMLA_SPARSE"),
        ({**SPARSE, "use_pcp": True}, "prefill context parallelism: use --attention-backend FLASHMLA_SPARSE"),
        ({**SPARSE, "use_batch_invariant": True}, "batch invariance with sparse attention"),
        ({**SPARSE, "has_sliding_window": True}, "a sliding window with sparse attention"),
        (
            {**SPARSE, "kv_cache_dtype": "nvfp4_ds_mla"},
            "nvfp4_ds_mla with sparse MLA: use --attention-backend FLASHMLA",
        ),
        ({**MLA, "use_pcp": True}, "prefill context parallelism: use --attention-backend FLASH_ATTN_MLA"),
        ({**MLA, "kv_cache_dtype": "fp8_ds_mla"}, "fp8_ds_mla with dense MLA: omit --attention-backend"),
        ({**MLA, "has_sink": True}, "attention sinks"),
        ({"use_mla": True, "head_size": 288}, "head size 288 with MLA"),
        ({**MLA, "kv_cache_dtype": "int4_per_token_head"}, "int4_per_token_head with dense MLA: omit"),
        ({**SPARSE, "kv_cache_dtype": "turboquant_4bit_nc"}, "turboquant_4bit_nc with sparse MLA: omit"),
        ({**MLA, "use_rswa": True}, "(R-SWA): omit"),
        ({"use_pcp": True}, "prefill context parallelism: omit"),
        ({"kv_cache_dtype": "nvfp4_4over6"}, "nvfp4_4over6: use --attention-backend FLASHINFER"),
        ({"kv_cache_dtype": "turboquant_3bit_nc"}, "turboquant_3bit_nc: use --attention-backend TURBOQUANT"),
        ({"kv_cache_dtype": "turboquant_k3v4_nc"}, "turboquant_k3v4_nc: use --attention-backend TURBOQUANT"),
        ({"kv_cache_dtype": "turboquant_4bit_nc", "head_size": 96}, "turboquant_4bit_nc with head size 96"),
        ({"kv_cache_dtype": "int4_per_token_head", "head_size": 72}, "int4_per_token_head with head size 72"),
        ({"kv_cache_dtype": "float16"}, "a float16 KV cache under a torch.bfloat16 model"),
        ({"kv_cache_dtype": "int8_per_token_head", "head_size": 50}, "head size 50"),
        ({"use_rswa": True}, "(R-SWA): use --attention-backend TRITON_ATTN"),
        ({"head_size": 576}, "head size 576"),
        ({"block_size": 24}, "--block-size that is a multiple of 16"),
    ],
)
def test_the_rest_is_refused_by_name(config, wanted, message):
    (reason,) = reasons(**wanted)
    assert message in reason


def test_the_backends_that_refusals_name_exist():
    named = {backend for _, backend in _refusals.FEATURES.values()} | {*_refusals.CACHE_BACKENDS.values()}
    assert named | {*_contract.UNSUPPORTED.values()} <= AttentionBackendEnum.__members__.keys()


def test_a_refusal_stops_the_layer_from_being_built(config):
    config.cache_config.cache_dtype = "turboquant_3bit_nc"
    with pytest.raises(ValueError, match="WEFT does not support the KV cache type turboquant_3bit_nc"):
        make_layer(cache_config=config.cache_config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 4}, "the layer argument 'topk'"),
        ({"chunk_lookback": 1}, "'chunk_lookback': use --attention-backend TRITON_ATTN"),
        ({"kv_cache_dtype": "nvfp4_4over6"}, "nvfp4_4over6: use --attention-backend FLASHINFER"),
    ],
)
def test_a_layer_that_skips_vllms_checks_is_refused(config, options, message):
    with pytest.raises(NotImplementedError, match=message):
        WeftBackend.get_impl_cls()(HEADS, DIM, SCALE, **options)


@pytest.fixture
def log(monkeypatch):
    """The lines that a worker logs as it starts. A filter takes them: vLLM's first configuration removes handlers."""
    lines = []
    filters = [lambda record: lines.append(f"{record.levelname} {record.getMessage()}")]
    monkeypatch.setattr(logging.getLogger("vllm.weft"), "filters", filters)
    return lines


def test_layers_that_bypass_weft_are_counted_and_named_once(config, log):
    ours = [make_layer(f"layers.{n}.attn") for n in range(2)]
    make_layer("layers.2.attn", attn_backend=TritonAttentionBackend)
    for layer in ours:
        Runner(config, layer)
    assert log[0] == "INFO Weft serves 2 of 3 attention layers: 2 on the portable kernel for prefill and decode."
    assert re.fullmatch("WARNING Some attention layers bypass Weft.*: 1 on TRITON_ATTN.", log[1])
    assert sum("Weft serves" in line for line in log) == 1
    assert telemetry.snapshot().layers == (2, 3)


def test_each_engine_of_a_process_is_reported(tmp_path, log):
    for count in 2, 1:
        with configured(tmp_path) as config:
            for layer in [make_layer(f"layers.{n}.attn") for n in range(count)]:
                Runner(config, layer)
    assert re.findall(r"Weft serves (\d of \d)", "".join(log)) == ["2 of 2", "1 of 1"]
    assert telemetry.snapshot().layers == (1, 1)


def test_layers_that_vllm_keeps_out_of_a_four_bit_cache_are_counted(config, log):
    config.cache_config.cache_dtype, config.cache_config.kv_cache_dtype_skip_layers = "turboquant_4bit_nc", ["0"]
    for number in range(3):
        make_layer(f"layers.{number}.attn", cache_config=config.cache_config)
    _startup.report(config, torch.device("cpu"))
    assert log[1] == "INFO Their caches differ in type: 1 in auto; 2 in turboquant_4bit_nc."


@pytest.mark.parametrize("chosen", [None, AttentionBackendEnum.TRITON_ATTN])
def test_a_draft_that_did_not_inherit_weft_is_told_how_to(config, log, chosen):
    make_layer()
    make_layer("draft.layers.0.attn", attn_backend=TritonAttentionBackend).is_draft_layer = True
    config.speculative_config = SimpleNamespace(attention_backend=chosen)
    _startup.report(config, torch.device("cpu"))
    assert any('"attention_backend": "WEFT" to --speculative-config' in line for line in log) == (chosen is None)


@pytest.mark.parametrize("selected", [True, False])
def test_a_model_that_never_asks_for_weft_is_warned_of(config, log, monkeypatch, selected):
    assert _bypasses.ARCHITECTURES.keys() <= set(ModelRegistry.get_supported_archs())
    check = mock.Mock()
    checks = {"DeepseekV41ForCausalLM": type("Check", (), {"verify_and_update_config": check})}
    monkeypatch.setattr(model_checks, "MODELS_CONFIG_MAP", checks)
    monkeypatch.setattr("weft_attn.integrations.prometheus._relay.collect_from_workers", lambda: None)
    _registration.register()
    _registration.register()
    monkeypatch.setattr(type(config.model_config), "architecture", "DeepseekV41ForCausalLM")
    config.model_config.config_updated = False
    config.attention_config.backend = config.attention_config.backend if selected else None
    config.try_verify_and_update_config()
    check.assert_called_once_with(config)
    assert len(log) == selected
    assert all(re.search("no layer of DeepseekV41ForCausalLM.*omit --attention-backend.*Hopper", line) for line in log)


def pretend_gpu(monkeypatch, name="NVIDIA H100 80GB HBM3", capability=90):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(weft_attn.Chip, "of", lambda device: weft_attn.Chip("cuda", capability, 100, 166912))


@pytest.mark.parametrize(
    ("name", "capability", "lines"),
    [
        ("NVIDIA H100 80GB HBM3", 90, ["1 on the Hopper kernel for prefill .*; 2 on the portable kernel"]),
        ("NVIDIA A100-SXM4-80GB", 80, ["3 on the portable kernel", "WARNING .* not for NVIDIA A100"]),
    ],
)
def test_the_report_follows_the_chip(config, log, monkeypatch, name, capability, lines):
    pretend_gpu(monkeypatch, name, capability)
    for number, options in enumerate([{}, {"alibi_slopes": [1.0] * HEADS}, {"heads": (2, 1, 320)}]):
        make_layer(f"layers.{number}.attn", torch.bfloat16, **options)
    _startup.report(config, torch.device("cuda"))
    assert all(re.search(pattern, line) for pattern, line in zip(lines, log, strict=True))


HOPPER = "the Hopper kernel for prefill and decode"
HOPPER_PREFILL = "the Hopper kernel for prefill and the portable kernel for decode"
HOPPER_DECODE = "the portable kernel for prefill and the Hopper kernel for decode"
PORTABLE = "the portable kernel for prefill and decode"


def assert_reported(config, log, monkeypatch, kernels):
    pretend_gpu(monkeypatch)
    _startup.report(config, torch.device("cuda"))
    assert log == [f"INFO Weft serves 1 of 1 attention layers: 1 on {kernels}."]


@pytest.mark.parametrize(
    ("cache", "dim", "ranks", "kernels"),
    [
        ("auto", 256, 1, HOPPER_PREFILL),
        ("auto", 128, 2, HOPPER_PREFILL),
        ("fp8", 128, 1, HOPPER_PREFILL),
        ("fp8", 256, 1, HOPPER),
        ("auto", 512, 1, HOPPER),
        ("fp8", 72, 1, PORTABLE),
        ("fp8_per_token_head", 128, 1, PORTABLE),
        ("int8_per_token_head", 128, 1, PORTABLE),
    ],
)
def test_the_report_of_a_dense_layer(config, log, monkeypatch, cache, dim, ranks, kernels):
    config.cache_config.cache_dtype = cache
    monkeypatch.setattr(current_platform, "is_device_capability_family", lambda family: family == 90)  # for FP8 queries
    layer = make_layer(dtype=torch.bfloat16, heads=(2, 1, dim), cache_config=config.cache_config)
    layer.impl.dcp_world_size = ranks
    assert_reported(config, log, monkeypatch, kernels)


@pytest.mark.parametrize(("cache", "kernels"), [("auto", HOPPER), ("fp8", PORTABLE)])
def test_the_report_of_a_batch_invariant_layer(config, log, monkeypatch, cache, kernels):
    monkeypatch.setenv("WEFT_BATCH_INVARIANT", "1")
    config.cache_config.cache_dtype = cache
    make_layer(dtype=torch.bfloat16, heads=(2, 1, 128), cache_config=config.cache_config)
    assert_reported(config, log, monkeypatch, kernels)


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        ({}, HOPPER),
        ({"ranks": 2}, HOPPER),
        ({"cache": "fp8"}, HOPPER),
        ({"rank": 256}, HOPPER_PREFILL),
        ({"settings": {"WEFT_NUM_SPLITS": "1"}}, HOPPER_PREFILL),
        ({"options": {"sliding_window": 32}}, HOPPER_DECODE),
        ({"options": {"sliding_window": 32}, "ranks": 2}, PORTABLE),
        ({"settings": {"WEFT_TIER": "portable"}}, PORTABLE),
        ({"prefill": "FLASHINFER"}, "FLASHINFER for prefill and the Hopper kernel for decode"),
    ],
)
def test_the_report_of_an_mla_layer(tmp_path, log, monkeypatch, case, kernels):
    for name, value in case.get("settings", {}).items():
        monkeypatch.setenv(name, value)
    with configured(tmp_path, deepseek(case.get("rank", 512)), "bfloat16") as config:
        config.cache_config.cache_dtype = case.get("cache", "auto")
        layer = make_mla_layer(config, **case.get("options", {}))
        layer.impl.dcp_world_size = case.get("ranks", 1)
        if "prefill" in case:
            layer.prefill_backend = SimpleNamespace(get_name=lambda: case["prefill"])
        assert_reported(config, log, monkeypatch, kernels)


@pytest.mark.parametrize(
    ("options", "rest"), [({}, " and the portable kernel for dense prefill"), ({"sinks": torch.zeros(2)}, "")]
)
def test_the_report_of_a_sparse_layer_leaves_out_its_indexer(tmp_path, log, monkeypatch, options, rest):
    monkeypatch.setenv("WEFT_TIER", "portable")
    with configured(tmp_path, sparse_deepseek(), "bfloat16") as config:
        make_sparse_layer(config, **options)
        DeepseekV32IndexerCache(132, torch.uint8, "layers.0.indexer", config.cache_config)
        assert_reported(config, log, monkeypatch, f"the portable kernel for sparse attention{rest}")


def test_a_bad_setting_stops_the_start(config, log, monkeypatch):
    monkeypatch.setenv("WEFT_METRICS_PORT", "many")
    with pytest.raises(ValueError, match="WEFT_METRICS_PORT"):
        Runner(config, make_layer())


def test_readiness_waits_for_vllms_own_warm_up(monkeypatch):
    ready = threading.Event()
    monkeypatch.setattr(telemetry, "mark_ready", ready.set)
    monkeypatch.setattr(warm_up, "_follows_vllm", False)
    warm_up.expect_step(vllm_warms_up=True)
    warm_up.before_step()
    assert not ready.wait(0.3)
    monkeypatch.setattr(jit_monitor, "_active", True)
    assert ready.wait(10)
