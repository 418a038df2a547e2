"""vLLM's layer for vision encoders, under `--attention-backend WEFT`. The interpreter stands in for a Hopper GPU."""

from itertools import accumulate
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import pytest
import torch
from batches import assert_accurate, launches

pytest.importorskip("vllm")

from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from weft_attn import Chip, telemetry
from weft_attn.integrations.vllm import _registration, _startup, _vision
from weft_attn.integrations.vllm._planning import warm_up

from .runner import DEVICE, SCALE, kernel_variants, make_layer

ON_A_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_A_GPU else torch.float16


@pytest.fixture
def load(config, monkeypatch):
    """Returns a function that makes a layer and then, as vLLM's loader does, says that its weights are there."""
    monkeypatch.setattr(_vision, "_reasons", WeakKeyDictionary())
    monkeypatch.setattr(warm_up, "_cold", WeakKeyDictionary())
    _registration._enum_member().get_class()

    def load(heads=(2, 2, 72), dtype=DTYPE, kind=MMEncoderAttention, **attributes):
        layer = make_layer(dtype=dtype, kind=kind, heads=heads)
        vars(layer).update(attributes)
        layer.process_weights_after_loading()
        return layer

    return load


@pytest.fixture
def hopper(monkeypatch):
    if not _vision._gets_hopper_kernel(_vision.make_shape(1, 1, 64, 64, DTYPE, DTYPE, None), DEVICE):
        monkeypatch.setattr(_vision, "_gets_hopper_kernel", lambda shape, device: True)


def projections(batch, tokens, heads, kv_heads, dim):
    """Slices of a fused projection."""
    fused = torch.randn(batch, tokens, heads + 2 * kv_heads, dim, device=DEVICE).to(DTYPE)
    return fused.split([heads, kv_heads, kv_heads], 2)


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def textbook(q, k, v, dtype):
    k, v = (x.to(dtype).repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q.to(dtype), k) * SCALE).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def check(out, q, k, v, lengths=None):
    images = list(zip(*(x.split(lengths or x.shape[1], 1) for x in (q, k, v)), strict=True))
    exact, plain = (torch.cat([textbook(*image, dtype) for image in images], 1) for dtype in (torch.float64, DTYPE))
    assert_accurate(*((x.flatten(0, 1), x.new_empty(0)) for x in (out, exact, plain)))  # a layer gives no LSE


def prefills():
    return launches("prefill") + launches("prefill", "hopper")


@pytest.mark.parametrize("heads", [(2, 2, 72), (2, 1, 64), (1, 1, 80)])
def test_packed_images_run_on_weft_and_are_counted(load, hopper, heads):
    lengths, layer, before = [140, 4, 64], load(heads), prefills()
    q, k, v = projections(1, sum(lengths), *heads)
    check(
        layer(query=q, key=k, value=v, cu_seqlens=offsets_of(lengths), max_seqlen=torch.tensor(140)), q, k, v, lengths
    )
    assert prefills() == before + 1


@pytest.mark.parametrize("keys", [20, 33])
def test_a_batch_with_its_heads_merged(load, hopper, keys):
    (q, _, _), (_, k, v) = projections(2, 20, 2, 2, 72), projections(2, keys, 2, 2, 72)
    out = load()(q.flatten(2), k.flatten(2), v.flatten(2))
    assert out.shape == (2, 20, 144)
    check(out.view(q.shape), q, k, v)


def test_offsets_that_a_graph_pads_with_zeros(load, hopper, config):
    config.compilation_config.cudagraph_mm_encoder = True
    (q, k, v), offsets = projections(1, 40, 2, 2, 72), offsets_of([20, 10, -30, 0])
    out = load()(q, k, v, offsets)
    check(out[:, :30], q[:, :30], k[:, :30], v[:, :30], [20, 10])
    assert not out[:, 30:].any()


def test_a_compiled_encoder_traces_whole(load, hopper):
    (q, k, v), layer = projections(1, 30, 2, 2, 72), load()
    check(torch.compile(layer, backend="eager", fullgraph=True)(q, k, v, offsets_of([20, 10])), q, k, v, [20, 10])


@pytest.mark.parametrize("heads", [(2, 2, 72), (1, 1, 72)])
def test_warm_up_covers_every_size_and_layout(load, hopper, heads):
    layer = load(heads)
    with kernel_variants() as warmed:
        warm_up.expect_step(vllm_warms_up=False)
        warm_up.before_step()
    with kernel_variants() as served:
        for lengths in [1], [16] * 3, [130, 7]:
            layer(*projections(1, sum(lengths), *heads), offsets_of(lengths))
        layer(*projections(2, 5, *heads))
        layer(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in projections(1, 16, *heads)))
        layer(*torch.zeros(1, 16, 4, *heads[1:], dtype=DTYPE, device=DEVICE).unbind(2)[:3])
    assert warmed and served <= warmed


class Subclass(MMEncoderAttention):
    pass


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"heads": (2, 2, 128)}, "not known to be faster at head size 128"),
        ({"dtype": torch.float32}, "rules out Weft's Hopper kernel"),
        ({"kind": Subclass}, "the class Subclass"),
        ({"attn_backend": AttentionBackendEnum.FLASHINFER}, "on FlashInfer"),
        ({}, "--mm-encoder-attn-backend names their backend"),
    ],
)
def test_a_layer_that_stays_with_vllm_is_logged_and_raises_no_alert(load, config, monkeypatch, changes, reason):
    if not changes:
        config.model_config.multimodal_config = SimpleNamespace(
            mm_encoder_attn_backend=AttentionBackendEnum.TORCH_SDPA, mm_encoder_attn_dtype=None
        )
    layer, lines = load(**changes), []
    monkeypatch.setattr(_startup._logger, "info", lambda text, *values: lines.append(text % values))
    _startup.report(config, DEVICE)
    assert layer._forward_method.__self__ is layer and telemetry.snapshot().layers == (0, 0)
    assert lines[-1].startswith("Weft leaves 1 layers of multimodal encoders to vLLM") and reason in lines[-1]


def test_batch_invariant_mode_leaves_the_layers_to_vllm(load, monkeypatch):
    monkeypatch.setattr(Chip, "of", lambda device: Chip("cuda", 90, 132, 232448))
    ours = load()
    monkeypatch.setenv("WEFT_BATCH_INVARIANT", "1")
    left = load()
    assert isinstance(ours._forward_method, _vision.EncoderAttention)
    assert _vision.count_layers() == (1, {"batch-invariant mode is on": 1}) and left._forward_method.__self__ is left


def test_the_layers_count_once_and_only_in_an_engine_that_selects_weft(load, hopper, config):
    (ours := load()).process_weights_after_loading()  # as after a reload
    config.attention_config.backend = AttentionBackendEnum.FLASH_ATTN
    other = load()
    _startup.report(config, DEVICE)
    assert telemetry.snapshot().layers == (1, 1)
    assert isinstance(ours._forward_method, _vision.EncoderAttention) and other._forward_method.__self__ is other
