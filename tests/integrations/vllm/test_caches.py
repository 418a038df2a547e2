"""Every cache type and layout that Weft takes, and their likeness to a built-in backend's."""

import gc
import weakref

import pytest
import torch

pytest.importorskip("vllm")

from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, kFp8StaticTensorSym
from vllm.platforms import current_platform
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.ops import triton_reshape_and_cache_flash
from vllm.v1.kv_cache_interface import KVCacheLayout

from .runner import DECODE, DEVICE, DIM, ELEMENTS, HEADS, KV_HEADS, MIXED, TOKENS, Runner, kernel_variants, make_layer


def make_cached_layer(config, cache_dtype, **options):
    config.cache_config.cache_dtype = cache_dtype
    layer = make_layer(cache_config=config.cache_config, **options)
    layer._q_scale.fill_(2**-3)
    layer._k_scale.fill_(2**-4)
    layer._v_scale.fill_(2**-6)
    return layer


@pytest.mark.parametrize("cache_dtype", ELEMENTS)
def test_eight_bit_caches(config, cache_dtype):
    runner = Runner(config, make_cached_layer(config, cache_dtype, dtype=torch.float16), warm_up=True)
    runner.step(MIXED)
    runner.step(DECODE)


def test_scales_by_head_that_load_late(config):
    layer = make_cached_layer(config, "fp8")
    runner = Runner(config, layer)
    runner.step(DECODE)
    for name, scales in ("_k_scale", [0.01, 0.3]), ("_v_scale", [0.2, 0.015]):
        layer.register_buffer(name, torch.tensor(scales, device=DEVICE).view(KV_HEADS))
    runner.step(MIXED)


@pytest.mark.parametrize("by_head", [False, True])
def test_queries_come_in_fp8_on_hopper(config, monkeypatch, by_head):
    monkeypatch.setattr(current_platform, "is_device_capability_family", lambda family: family == 90)
    layer = make_cached_layer(config, "fp8", dtype=torch.float16)
    assert layer.query_quant is not None
    assert make_cached_layer(config, "fp8_e5m2", dtype=torch.float16, name="layers.1.attn").query_quant is None
    if by_head:
        layer.register_buffer("_q_scale", torch.tensor([2**-2, 2**-5], device=DEVICE))
        layer.query_quant = QuantFP8(static=True, group_shape=GroupShape(-1, HEADS * DIM // KV_HEADS))
    runner = Runner(config, layer, warm_up=True)
    runner.step(MIXED)
    held_by_graphs = layer.impl._q_scale(layer._q_scale)
    layer._q_scale.mul_(2)  # as a reload does
    layer.impl.process_weights_after_loading(layer.act_dtype)
    runner.step(DECODE)
    assert layer.impl._q_scale(layer._q_scale) is held_by_graphs


def test_a_fused_output_is_quantised_and_warmed_up(config):
    layer, scale = make_layer(dtype=torch.float16), torch.tensor([0.01], device=DEVICE)
    assert layer.impl.fused_output_quant_supported(kFp8StaticTensorSym)
    runner = Runner(config, layer, warm_up=True)
    batch, out = runner.prepare(MIXED), torch.empty(TOKENS, HEADS, DIM, dtype=torch.float8_e4m3fn, device=DEVICE)
    q, k, v = (rows.unflatten(1, (-1, DIM)) for rows in batch.inputs)
    layer.impl.forward(layer, q, k, v, runner.cache, None, out, scale)  # as vLLM profiles
    with kernel_variants() as warmed:
        metadata = runner.builder.build(0, batch.common)
    with kernel_variants() as needed:
        layer.impl.do_kv_cache_update(layer, k, v, runner.cache, runner.slots)
        layer.impl.forward(layer, q, k, v, runner.cache, metadata, out, scale)
    assert needed <= warmed
    plain = runner.forward(layer, batch, metadata).float()
    torch.testing.assert_close(out.float() * scale, plain, rtol=2**-4 + 2**-9, atol=0.01 * 2**-9)


def test_scales_by_token_with_v_unlike_k(config):
    Runner(config, make_cached_layer(config, "int8_per_token_head", head_size_v=16)).step(MIXED)


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
@pytest.mark.parametrize("cache_dtype", ["auto", "int8_per_token_head"])
def test_layouts(config, layout, cache_dtype):
    Runner(config, make_cached_layer(config, cache_dtype), layout=layout).step([(1, 40), (18, 35)])


def test_a_hybrid_models_odd_and_padded_pages(config):
    Runner(config, make_layer(), page=48, padding=4096).step(MIXED)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "fp8_per_token_head", "int8_per_token_head"])
def test_pages_are_interchangeable_with_a_built_in_backends(config, cache_dtype, monkeypatch):
    """A KV connector copies pages as bytes, so both backends must size and fill them alike."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(triton_reshape_and_cache_flash, "_is_supported_kv_cache_dtype", lambda name: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    ours = make_cached_layer(config, cache_dtype)
    theirs = make_cached_layer(config, cache_dtype, name="layers.1.attn", attn_backend=TritonAttentionBackend)
    runner = Runner(config, ours)
    assert runner.spec == TritonAttentionBackend.customize_spec(runner.make_spec())

    k, v = (x.unflatten(1, (KV_HEADS, -1)) for x in runner.prepare([(19, 19), (3, 3)]).inputs[1:])
    written = []
    for layer in ours, theirs:
        runner.memory.fill_(-1)
        layer.impl.do_kv_cache_update(layer, k, v, runner.cache, runner.slots)
        written.append(runner.memory.clone())
    assert (written[0] != -1).any()
    assert torch.equal(*written)


def test_a_cache_that_vllm_drops_is_freed_and_its_successor_used(config):
    layer = make_layer()
    profiling = Runner(config, layer)
    profiling.step(DECODE)
    memory = weakref.ref(profiling.cache.untyped_storage())
    del profiling
    runner = Runner(config, layer)
    gc.collect()
    assert memory() is None
    runner.step(DECODE)
