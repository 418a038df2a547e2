"""vLLM's own attention layers and our builder, against attention written out in float64: models and masks."""

import functools
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("vllm")

from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.attention import unified_kv_cache_update
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention.cross_attention import CrossAttention
from vllm.model_executor.layers.attention.encoder_only_attention import EncoderOnlyAttention
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
from vllm.v1.attention.backends.utils import create_fast_prefill_custom_backend

from weft_attn._dispatch.planned import Planning
from weft_attn.integrations.vllm._planning.group import Mask

from .runner import (
    DECODE,
    DEVICE,
    DIM,
    HEADS,
    KV_HEADS,
    MIXED,
    PAGE,
    REQUESTS,
    TOKENS,
    Batch,
    Request,
    Runner,
    assert_textbook,
    make_layer,
    needs_vllm,
)

SLOPES = [0.5, 0.25, 0.125, 0.0625]
# One image that the step's tokens begin in, two in one request, and one that is all in the cache.
IMAGES = {0: [(10, 30)], 1: [], 2: [(28, 37), (40, 49)], 3: [(2, 14)]}


def names(options):
    return "+".join(options) or "plain"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16, "logits_soft_cap": 0},
        {"per_layer_sliding_window": 19, "logits_soft_cap": 2.0},
        {"alibi_slopes": SLOPES},
        {"alibi_slopes": SLOPES, "use_alibi_sqrt": True},
        {"head_size_v": 16},
        {"heads": (2, 1, 512), "dtype": torch.float16},
    ],
    ids=names,
)
def test_mixed_and_decode_steps(config, options):
    runner = Runner(config, make_layer(**options))
    runner.step(MIXED)
    runner.step(DECODE)


def test_requests_may_come_in_any_order(config):
    Runner(config, make_layer()).step([(20, 52), (1, 70), (17, 17), (1, 1), (3, 33)])


def test_sinks_load_after_the_layer_is_built(config):
    sinks = torch.nn.Parameter(torch.zeros(HEADS, dtype=torch.float16, device=DEVICE), requires_grad=False)
    runner = Runner(config, make_layer(dtype=torch.float16, sinks=sinks))
    sinks.copy_(torch.tensor([4.0, -math.inf, 0.5, 2.0]))  # vLLM pads sinks with -inf
    runner.step(MIXED)


def test_one_group_with_two_windows_and_a_shared_cache(config):
    writer = make_layer(per_layer_sliding_window=8)
    reader = make_layer("layers.1.attn", kv_sharing_target_layer_name=writer.layer_name)
    Runner(config, writer, reader).step(MIXED)


def test_chunked_local_attention_may_outnumber_the_requests(config):
    layer = make_layer(kind=ChunkedLocalAttention, attention_chunk_size=PAGE)
    Runner(config, layer).step([(2, 17), (2, 33), (2, 49), (2, 65), (20, 50), (18, 33)])


@pytest.mark.parametrize("options", [{}, {"per_layer_sliding_window": 7}], ids=names)
@pytest.mark.parametrize("causal", [False, [True, False, False, True]], ids=["none", "by request"])
def test_steps_that_are_not_causal(config, causal, options):
    config.attention_config.use_non_causal = causal is False
    runner = Runner(config, make_layer(**options))
    runner.step(MIXED, causal=causal)
    runner.step(MIXED[::-1])


def test_a_prefix_lm_is_never_causal(config):
    runner = Runner(config, make_layer(kind=PrefillPrefixLMAttention))
    batch = runner.prepare(MIXED, causal=False)
    runner.check(batch, runner.builder.build(0, batch.common.replace(causal=True)))


@pytest.mark.parametrize(
    "options",
    [{}, {"per_layer_sliding_window": 5}, {"per_layer_sliding_window": 5, "mm_prefix_clamp_sliding_window": True}],
    ids=names,
)
def test_images_see_themselves_whole(config, multimodal, options):
    Runner(config, make_layer(**options)).step(MIXED, images=IMAGES)


def test_images_in_the_cache_need_no_spans(config, multimodal):
    assert Runner(config, make_layer()).step(MIXED, images={0: [(10, 68)], 2: [(3, 31)]}).mm_prefix_range is None


def test_a_graph_captured_without_images_replays_with_and_without(config, multimodal):
    runner = Runner(config, make_layer())
    captured = runner.capture(TOKENS)
    runner.replay(captured, MIXED, images=IMAGES)
    runner.replay(captured, MIXED[::-1])


def test_a_text_model_plans_no_images(config):
    assert Runner(config, make_layer()).builder._router.group.masks == [Mask.CAUSAL]


@needs_vllm("0.36")
def test_a_layer_that_opts_out_keeps_images_causal(config, multimodal):
    layers = make_layer(), make_layer("layers.1.attn", use_mm_prefix=False)
    runner = Runner(config, *layers)
    runner.step(MIXED, images=IMAGES)
    assert Runner(config, layers[1]).builder._router.group.masks == [Mask.CAUSAL]


def test_one_group_may_clamp_images_in_some_layers(config, multimodal):
    clamped = make_layer("layers.1.attn", per_layer_sliding_window=5, mm_prefix_clamp_sliding_window=True)
    Runner(config, make_layer(per_layer_sliding_window=5), clamped).step(MIXED, images=IMAGES)


def test_a_diffusion_model_sees_its_images_whole(config, multimodal, monkeypatch):
    monkeypatch.setattr(type(config.model_config), "is_diffusion", True)
    Runner(config, make_layer()).step(MIXED, causal=[False, True, True, True], images=IMAGES)


@needs_vllm("0.36")
def test_gemma_4s_fast_prefill_attends_through_the_layer_that_shares_the_cache(config):
    from vllm.model_executor.models.gemma4 import _forward_with_kv_reader

    writer = make_layer()
    reader = make_layer("layers.1.attn", kv_sharing_target_layer_name=writer.layer_name)
    writer.impl.forward = functools.partial(_forward_with_kv_reader, reader.layer_name)
    runner = Runner(config, writer, reader)
    builder = create_fast_prefill_custom_backend("FastPrefill", reader.get_attn_backend()).get_builder_cls()
    batch = runner.prepare(MIXED)
    last_rows = runner.offsets[1 : len(MIXED) + 1].long() - 1
    gathered = batch.common.replace(logits_indices_padded=last_rows, num_logits_indices=4, max_logits_per_req=1)
    metadata = {
        writer.layer_name: runner.builder.build(0, batch.common),
        reader.layer_name: builder(runner.spec, [reader.layer_name], config, DEVICE).build(0, gathered),
    }
    q, k, v = batch.inputs
    with set_forward_context(metadata, config, slot_mapping={writer.layer_name: runner.slots}):
        unified_kv_cache_update(k.unflatten(1, (KV_HEADS, DIM)), v.unflatten(1, (KV_HEADS, DIM)), writer.layer_name)
        output = writer(q[last_rows], None, None).unflatten(1, (HEADS, DIM))
    assert_textbook(output, writer, [replace(request, q=request.q[-1:]) for request in batch.requests])


@needs_vllm("0.36")
def test_windowed_layers_may_have_a_cache_type_of_their_own(config):
    config.cache_config.sliding_window_cache_dtype = "fp8_e5m2"
    full = make_layer(cache_config=config.cache_config)
    windowed = make_layer("layers.1.attn", cache_config=config.cache_config, per_layer_sliding_window=9)
    for layer, itemsize in (full, 4), (windowed, 1):
        runner = Runner(config, layer)
        assert runner.cache.itemsize == itemsize
        runner.step(DECODE)


def test_gemma_4_may_clear_the_images_from_a_full_layers_metadata(config, multimodal):
    from vllm.model_executor.models.gemma4_mm import Gemma4ForConditionalGeneration as Gemma4

    if not hasattr(Gemma4, "_clear_mm_prefix_for_full_attn_layers"):
        pytest.skip("from vLLM 0.36 on, the layer opts out instead")
    runner = Runner(config, make_layer("model.layers.5.attn"))
    batch = runner.prepare(MIXED)
    metadata = runner.builder.build(0, batch.common.replace(mm_req_doc_ranges=IMAGES))
    with set_forward_context({"model.layers.5.attn": metadata}, config):
        Gemma4._clear_mm_prefix_for_full_attn_layers(type("Model", (), {"_full_attn_layer_idxs": {5}}))
    runner.check(batch, metadata)


@pytest.mark.parametrize("options", [{}, {"per_layer_sliding_window": 6, "alibi_slopes": SLOPES}], ids=names)
def test_encoders(config, options):
    runner = Runner(config, make_layer(kind=EncoderOnlyAttention, **options))
    batch = runner.prepare([(1, 1), (30, 30), (5, 5), (19, 19)], causal=False)
    runner.check(batch, runner.builder.build(0, batch.common.replace(causal=True)))
    assert (runner.memory == -1).all(), "an encoder wrote to the cache"


def test_encoders_reserve_a_plan_for_each_window_and_fill_it_once_a_step(config):
    layers = [
        make_layer(f"layers.{index}.attn", kind=EncoderOnlyAttention, **options)
        for index, options in enumerate([{}, {"per_layer_sliding_window": 3}, {}])
    ]
    q, kv = torch.randn(1, HEADS * DIM, device=DEVICE), torch.randn(1, KV_HEADS * DIM, device=DEVICE)
    with set_forward_context(None, config):
        for layer in layers:
            layer(q, kv, kv)
    assert [len(layer.impl.reservation._held) for layer in layers] == [1, 1, 0]
    runner = Runner(config, *layers)
    assert not any(layer.impl.reservation._held for layer in layers)
    with mock.patch.object(Planning, "launch", autospec=True, side_effect=Planning.launch) as planning:
        for shapes in [(9, 9)], [(4, 4), (7, 7)]:
            runner.step(shapes, causal=False)
    assert planning.call_count == 2 * 2


def test_cross_attention_writes_the_encoders_keys_once(config):
    layer = make_layer(kind=CrossAttention)
    runner = Runner(config, layer, warm_up=True)
    encoded = runner.prepare([(37, 37), (3, 3), (20, 20)])
    lengths = runner.lengths.clone()

    def step(shapes, k, v):
        queries = [torch.randn(new, HEADS, DIM, device=DEVICE) for new, _ in shapes]
        offsets = torch.tensor([0, *(new for new, _ in shapes)]).cumsum(0).int()
        decoded = torch.tensor([total for _, total in shapes], dtype=torch.int32)
        common = encoded.common.unpadded(int(offsets[-1]), len(shapes)).replace(
            query_start_loc=offsets.to(DEVICE),
            query_start_loc_cpu=offsets,
            seq_lens=decoded.to(DEVICE),
            seq_lens_cpu_upper_bound=decoded,
            max_query_len=max(map(len, queries)),
            encoder_seq_lens=lengths[: len(shapes)],
            encoder_seq_lens_cpu=np.array(lengths[: len(shapes)].tolist()),
        )
        requests = [Request(q, old.k, old.v, False) for q, old in zip(queries, encoded.requests, strict=True)]
        batch = Batch(common, requests, (torch.cat(queries), k, v))
        assert_textbook(runner.forward(layer, batch, runner.builder.build(0, common)), layer, requests)

    step([(2, 2), (18, 18), (1, 1)], *encoded.inputs[1:])  # the second has more queries than keys
    step([(1, 3), (1, 19), (1, 2)], None, None)


def test_slots_may_omit_the_padding(config):
    runner = Runner(config, make_layer())
    batch = runner.prepare(DECODE)
    batch.common.slot_mapping = runner.slots[: len(DECODE)]
    runner.check(batch, runner.builder.build(0, batch.common))


def test_offsets_may_keep_their_padding(config):
    runner = Runner(config, make_layer())
    batch = runner.prepare(DECODE)
    runner.check(batch, runner.builder.build(0, batch.common.replace(seq_lens=runner.lengths[: REQUESTS - 2])))


@pytest.mark.parametrize("kind", [{}, {"kind": EncoderOnlyAttention}], ids=["decoder", "encoder"])
def test_memory_profiling_has_no_metadata_and_no_cache(config, kind):
    layer = make_layer(**kind)
    q, kv = torch.randn(8, HEADS * DIM, device=DEVICE), torch.randn(8, KV_HEADS * DIM, device=DEVICE)
    with set_forward_context(None, config):
        assert not layer(q, kv, kv).any()
