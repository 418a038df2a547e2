"""Layers in real CUDA graphs and on real streams."""

import pytest
import torch

pytest.importorskip("vllm")

from .mla_runner import MLARunner, deepseek, make_mla_layer, textbook_mla
from .runner import DECODE, MIXED, REQUESTS, TOKENS, Runner, assert_textbook, configured, make_layer

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setenv("WEFT_CHECK", "0")  # checks wait for the GPU


def test_one_graph_replays_any_batch_with_or_without_images(config, multimodal):
    layer = make_layer(dtype=torch.bfloat16, per_layer_sliding_window=24)
    runner = Runner(config, layer, warm_up=True)
    metadata, static, graph = runner.capture(TOKENS), runner.prepare(DECODE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = runner.forward(layer, static, metadata)
    for shapes, images in [(MIXED, {2: [(33, 45)]}), (DECODE, None), (MIXED[::-1], None)]:
        batch = runner.prepare(shapes, images=images)
        for buffer, values in zip(static.inputs, batch.inputs, strict=True):
            buffer.copy_(values)
        runner.builder.build(0, batch.common)
        graph.replay()
        assert not assert_textbook(output, layer, batch.requests).any()


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_an_mla_decode_graph_replays_uneven_lengths(tmp_path, monkeypatch, cache):
    """As adaptive verification needs: any request may have from one token up to the graph's bound."""
    with configured(tmp_path, deepseek(), "bfloat16") as config:
        monkeypatch.setattr(type(config), "num_speculative_tokens", 3)
        config.cache_config.cache_dtype = cache
        layer = make_mla_layer(config)
        runner = MLARunner(config, layer, warm_up=True)
        static, graph = runner.prepare([(4, 20)] * REQUESTS), torch.cuda.CUDAGraph()
        metadata = runner.builder.build_for_cudagraph_capture(static.common)
        runner.check(static, metadata)  # as in vLLM, an eager run comes first
        with torch.cuda.graph(graph):
            output = runner.forward(layer, static, metadata)
        for shapes in [(4, 60), (1, 18), (3, 33)], DECODE, [(2, 2), (4, 96), (1, 17), (3, 65), (1, 1), (4, 16)]:
            batch = runner.prepare(shapes, max_query_len=4)
            for buffer, values in zip(static.inputs, batch.inputs, strict=True):
                buffer.copy_(values)
            runner.builder.build(0, batch.common)
            graph.replay()
            assert_textbook(output, layer, batch.requests, textbook_mla)


def test_a_step_never_waits_for_the_gpu(config, multimodal):
    layer = make_layer(dtype=torch.bfloat16)
    runner = Runner(config, layer, warm_up=True)
    for arguments in {}, {"images": {2: [(33, 45)]}}, {"causal": [True, False, False, True]}:
        runner.step(MIXED, **arguments)
        batch = runner.prepare(MIXED, **arguments)
        torch.cuda.set_sync_debug_mode("error")
        try:
            output = runner.forward(layer, batch, runner.builder.build(0, batch.common))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_textbook(output, layer, batch.requests)


def test_calls_on_two_streams_match_their_serial_results(config):
    runners = [Runner(config, make_layer(f"layers.{number}.attn", torch.bfloat16)) for number in range(2)]
    batches = [runner.prepare(shapes) for runner, shapes in zip(runners, [MIXED, DECODE], strict=True)]

    def step(number):
        runner, batch = runners[number], batches[number]
        return runner.forward(runner.layers[0], batch, runner.builder.build(0, batch.common))

    serial, streams, overlapped = [step(0), step(1)], [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for stream in streams:  # hold both back while the host queues their work
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)
    for turn in range(200):
        with torch.cuda.stream(streams[turn % 2]):
            overlapped.append(step(turn % 2))
    torch.cuda.synchronize()
    assert all(torch.equal(output, serial[turn % 2]) for turn, output in enumerate(overlapped))
