"""4-bit caches: their likeness to the built-in backends', their pages in every layout, and who may touch those."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform
from vllm.utils.torch_utils import nvfp4_kv_cache_full_dim
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.backends.turboquant_attn import TurboQuantAttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, get_kv_quant_mode

from weft_attn.integrations.vllm import _cache, _packed_pages
from weft_attn.integrations.vllm._backend import WeftDenseBackend

from .built_in_formats import BUILT_IN, assert_holds_the_same, varied_rows
from .packed_runner import PackedRunner, write_in_order
from .runner import DECODE, DEVICE, DIM, HEADS, KV_HEADS, MIXED, PAGE, kernel_variants, make_layer, needs_vllm
from .test_caches import make_cached_layer

INT4, TURBOQUANT = "int4_per_token_head", "turboquant_4bit_nc"
SHORT = [(1, 40), (18, 35)]
WIDE = HEADS, KV_HEADS, 64  # the least head size of nvfp4


@pytest.mark.parametrize("name", _cache.PACKED)
def test_layers_attend_to_what_the_cache_holds_with_warm_kernels(config, monkeypatch, name):
    monkeypatch.setattr(current_platform, "is_device_capability_family", lambda family: family == 90)
    layer = make_cached_layer(config, name, dtype=torch.float16, heads=WIDE)
    assert layer.query_quant is None
    runner = PackedRunner(config, layer, warm_up=True)
    for shapes in MIXED, DECODE:
        batch = runner.prepare(shapes)
        with kernel_variants() as launched:
            metadata = runner.builder.build(0, batch.common)
        if shapes is MIXED:
            warmed = launched
        with kernel_variants() as needed:
            runner.check(batch, metadata)
        assert needed <= warmed


@pytest.mark.skipif(DEVICE.type != "cpu", reason="test_packed_caches_gpu.py allows for the built-in's rounding there")
@pytest.mark.parametrize(("name", "dim"), [*((name, 128) for name in BUILT_IN), (INT4, 96), (TURBOQUANT, 64)])
def test_we_write_what_the_built_in_backend_writes(name, dim):
    k, v = varied_rows(24, KV_HEADS, dim, torch.float32, DEVICE)
    if name == "turboquant_k8v4":  # the interpreter's own rounding to FP8 is wrong, so only the GPU tests that
        k = k.to(torch.float8_e4m3fn).float()
    scales = {"k_scale": 0.3, "v_scale": 0.02} if name == "nvfp4" else {}
    ours = write_in_order(name, k, v, **scales)[1]
    assert_holds_the_same(BUILT_IN[name](k, v, **scales), ours, (k, v), rounding=2**-10, ties=1e-3)


def test_nvfp4_differs_from_the_built_in_writer_only_at_exact_ties():
    """A hundredth of bfloat16 values are such. FlashInfer multiplies by a rounded reciprocal, which breaks some."""
    written = [rows.half() for rows in varied_rows(24, KV_HEADS, 128, torch.bfloat16, DEVICE)]
    built_in, held = BUILT_IN["nvfp4"](*written), write_in_order("nvfp4", *written)[1]
    for ours, theirs, exact in zip(held, (built_in.k, built_in.v), written, strict=True):
        assert torch.equal((ours - exact).abs(), (theirs - exact).abs())


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", _cache.PACKED)
def test_a_page_is_as_large_as_the_built_in_backends(name, dim):
    """vLLM sizes a hybrid model's TurboQuant pages by its own backend, whichever is selected."""
    mode = get_kv_quant_mode(name)
    spec = AttentionSpec(block_size=PAGE, num_kv_heads=KV_HEADS, head_size=dim, dtype=torch.uint8, kv_quant_mode=mode)
    if name == "nvfp4":  # FlashInfer's backend does not import without a GPU
        theirs = replace(spec, state_content_bytes=2 * nvfp4_kv_cache_full_dim(dim))
    else:
        theirs = (TritonAttentionBackend if name == INT4 else TurboQuantAttentionBackend).customize_spec(spec)
    assert WeftDenseBackend.customize_spec(spec) == theirs


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
def test_layouts(config, layout):
    PackedRunner(config, make_cached_layer(config, INT4), layout=layout).step(SHORT)


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
def test_a_page_keeps_to_the_bytes_that_vllm_copies_and_clears_for_it(config, layout):
    runner = PackedRunner(config, make_cached_layer(config, TURBOQUANT, head_size_v=16), layout=layout)
    views = _cache.split(runner.cache, DIM, 16, _cache.FORMATS[TURBOQUANT])
    runner.memory.zero_()
    views.k[3] += 1
    views.v[3] += 1
    assert (runner.cache[3] == 1).all() and runner.memory.sum() == runner.cache[3].numel()


@pytest.mark.parametrize(
    ("width", "strides"),
    [(40, (1536, 768, 48, 1)), (40, (1920, 40, 120, 1)), (48, (1536, 768, 48, 1))],
    ids=["gaps between rows", "another head between tokens", "another width"],
)
def test_strange_pages_are_never_reinterpreted(width, strides):
    pages = torch.empty_strided((3, KV_HEADS, PAGE, width), strides, dtype=torch.uint8)
    with pytest.raises(ValueError, match="WEFT needs dense pages of 40 uint8"):
        _cache.split(pages, DIM, DIM, _cache.FORMATS[INT4])


def test_a_hybrid_models_odd_and_padded_pages(config):
    PackedRunner(config, make_cached_layer(config, TURBOQUANT), page=48, padding=4096).step(MIXED)


@pytest.mark.parametrize("name", _cache.PACKED)
def test_a_window_with_sinks_and_v_unlike_k(config, name):
    sinks = torch.linspace(-1, 3, HEADS, device=DEVICE)
    layer = make_cached_layer(config, name, heads=WIDE, head_size_v=128, per_layer_sliding_window=9, sinks=sinks)
    PackedRunner(config, layer).step(SHORT)


def test_a_draft_advances_its_lengths_in_place(config):
    runner = PackedRunner(config, make_cached_layer(config, INT4))
    metadata = runner.step([(1, 32), (1, 4)])
    batch = runner.prepare([(1, 33), (1, 5)])
    runner.builder.update_draft_decode_metadata(metadata)
    runner.check(batch, metadata)


def test_nvfp4s_scales_by_head_that_load_late(config):
    layer = make_cached_layer(config, "nvfp4", heads=WIDE)
    runner = PackedRunner(config, layer)
    runner.step([(1, 20)])
    for name, scales in ("_k_scale", [0.01, 0.3]), ("_v_scale", [0.2, 0.015]):
        layer.register_buffer(name, torch.tensor(scales, device=DEVICE))
    runner.step(SHORT)


@needs_vllm("0.36")
def test_the_recipe_that_gives_windows_fp8(config):
    cache_config = type(config.cache_config)(cache_dtype="nvfp4_swa_fp8")
    full = make_layer(heads=WIDE, cache_config=cache_config)
    windowed = make_layer("layers.1.attn", heads=WIDE, cache_config=cache_config, per_layer_sliding_window=9)
    assert [layer.impl.cache_shape(layer).kv_dtype for layer in (full, windowed)] == ["nvfp4", torch.float8_e4m3fn]


def test_a_boundary_layer_reads_the_packed_cache_that_it_shares(config):
    config.cache_config.kv_cache_dtype_skip_layers = ["1"]
    owner = make_cached_layer(config, TURBOQUANT)
    reader = make_cached_layer(config, TURBOQUANT, name="layers.1.attn", kv_sharing_target_layer_name=owner.layer_name)
    assert reader.kv_cache_dtype == "auto"
    PackedRunner(config, owner, reader).step(SHORT)


@pytest.mark.parametrize("backends", [(None, TritonAttentionBackend), (TritonAttentionBackend, None)])
def test_a_cache_is_not_shared_with_another_backend(config, monkeypatch, backends):
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: None)  # TRITON_ATTN asks, even on a CPU
    owner = make_cached_layer(config, INT4, attn_backend=backends[0])
    sharing = {"kv_sharing_target_layer_name": owner.layer_name}
    reader = make_cached_layer(config, INT4, name="layers.1.attn", attn_backend=backends[1], **sharing)
    with pytest.raises(NotImplementedError, match=r"between backends, but layers\.1\.attn on"):
        PackedRunner(config, reader if backends[0] else owner)


@pytest.mark.parametrize(
    ("connector", "extra", "message"),
    [
        ("OffloadingConnector", {}, None),
        ("SimpleCPUOffloadConnector", {}, None),
        ("OffloadingConnector", {"spec_name": "FSOffloadingSpec"}, "offloading by FSOffloadingSpec"),
        ("NixlConnector", {}, "the KV connector NixlConnector .*: use --attention-backend TRITON_ATTN"),
    ],
)
def test_pages_do_not_leave_the_engine(config, connector, extra, message):
    assert {connector, *_packed_pages._PRIVATE_CONNECTORS} <= KVConnectorFactory._registry.keys()
    transfer = KVTransferConfig(kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=extra)
    config.kv_transfer_config = transfer
    make_cached_layer(config, "fp8", name="layers.1.attn")
    if message is None:
        assert make_cached_layer(config, INT4).impl.kv_cache_dtype == INT4
        return
    with pytest.raises(NotImplementedError, match=message):
        make_cached_layer(config, INT4)


def test_a_model_that_reads_the_cache_itself_is_refused(config):
    config.model_config.hf_config.single_forward = {}
    with pytest.raises(NotImplementedError, match="ZAYA's drafting"):
        make_cached_layer(config, INT4)
