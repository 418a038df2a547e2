"""What a server does between steps: speculation, graphs, micro-batches, sleep, warm-up and memory profiling."""

import gc
import math
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.encoder_only_attention import EncoderOnlyAttention

import weft_attn
from weft_attn import telemetry
from weft_attn.integrations.vllm._backend import WeftDenseBackend
from weft_attn.integrations.vllm._planning import warm_up
from weft_attn.integrations.vllm._planning.group import Group
from weft_attn.integrations.vllm._planning.router import Router

from .runner import DECODE, DEVICE, DIM, HEADS, KV_HEADS, MIXED, TOKENS, Runner, kernel_variants, make_layer

VERIFY = [(4, 60), (1, 18), (3, 33)]


@pytest.fixture
def speculation(config, monkeypatch):
    monkeypatch.setattr(type(config), "num_speculative_tokens", 3)


def profile(config, *layers):
    q, kv = torch.randn(TOKENS, HEADS * DIM, device=DEVICE), torch.randn(TOKENS, KV_HEADS * DIM, device=DEVICE)
    with set_forward_context(None, config):
        for layer in layers:
            layer(q, kv, kv.clone())


def test_a_speculative_step_takes_the_route_of_a_decode(config, speculation):
    runner = Runner(config, make_layer())
    decode, verify, longer = (runner.step([(length, 60), (1, 18), (length, 33)]).route for length in (1, 4, 5))
    assert verify is decode
    assert verify.decoding and not longer.decoding


def test_a_draft_models_first_pass_is_a_decode(config):
    """It keeps one token more than the target verifies."""
    config.speculative_config = SimpleNamespace(num_speculative_tokens=3, max_num_new_slots_for_drafting=1)
    runner = Runner(config, make_layer(attn_backend=WeftDenseBackend))
    assert runner.step([(5, 60), (1, 18)]).route.decoding
    assert not runner.builder.build(0, runner.prepare([(6, 60)]).common).route.decoding


@pytest.mark.parametrize(
    ("bound", "replays"), [(4, [VERIFY, DECODE]), (TOKENS, [DECODE, MIXED])], ids=["decode graph", "mixed graph"]
)
def test_metadata_from_capture_follows_later_steps(config, speculation, bound, replays):
    runner = Runner(config, make_layer())
    captured = runner.capture(bound)
    for shapes in replays:
        runner.replay(captured, shapes)


def test_a_graph_follows_each_requests_causality(config):
    runner = Runner(config, make_layer())
    captured = runner.builder.build_for_cudagraph_capture(runner.prepare(DECODE, causal=[True] * 3).common)
    runner.replay(captured, MIXED, causal=[False, True, False, True])


def test_a_drafter_advances_without_a_build(config):
    runner = Runner(config, make_layer())
    metadata = runner.builder.build(0, runner.prepare([(1, 2)]).common)
    batch = runner.prepare(DECODE)
    with pytest.raises(ValueError, match="the plan is stale"):
        runner.check(batch, metadata)
    runner.builder.update_draft_decode_metadata(metadata)
    runner.check(batch, metadata)


def test_lengths_on_the_host_are_never_trusted(config, speculation):
    """Asynchronous scheduling and adaptive verification leave the exact lengths on the device alone."""
    runner = Runner(config, make_layer())
    batch = runner.prepare(VERIFY)
    common = batch.common.replace(query_start_loc_cpu=None, seq_lens_cpu_upper_bound=None)
    runner.check(batch, runner.builder.build(0, common))


def test_micro_batches_are_planned_together_and_run_in_turn(config):
    layer = make_layer()
    runners = Runner(config, layer), Runner(config, layer)
    batches = [runner.prepare(shapes) for runner, shapes in zip(runners, [MIXED, MIXED[:0:-1]], strict=True)]
    planned = [runner.builder.build(0, batch.common) for runner, batch in zip(runners, batches, strict=True)]
    for runner, batch, metadata in zip(runners, batches, planned, strict=True):
        layer.bind_kv_cache(runner.cache)
        runner.check(batch, metadata)


def test_nothing_in_a_builders_memory_has_to_survive_sleep(config):
    def tensors():
        return {id(tensor): tensor for tensor in gc.get_objects() if type(tensor) is torch.Tensor}

    runner = Runner(config, make_layer())
    runner.step(DECODE)
    before = tensors()
    runner.builder = type(runner.builder)(runner.spec, runner.builder.layer_names, config, DEVICE)
    owned = [tensor for key, tensor in tensors().items() if key not in before]
    captured = runner.capture(TOKENS)
    assert owned
    for tensor in owned:
        tensor.fill_(math.nan if tensor.is_floating_point() else 77)
    runner.replay(captured, MIXED)
    runner.step(DECODE)


@pytest.mark.parametrize("multimodal", [False, True], indirect=True)
def test_batch_invariant_mode(config, monkeypatch, multimodal):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = Runner(config, make_layer(dtype=torch.float16))
    runner.step(DECODE)

    def first_request(shapes, **arguments):
        torch.manual_seed(1)
        batch = runner.prepare(shapes, **arguments)
        metadata = runner.builder.build(0, batch.common)
        runner.check(batch, metadata)
        return runner.forward(runner.layers[0], batch, metadata)[0]

    alone = first_request(MIXED[:1])
    assert torch.equal(alone, first_request(MIXED, images={3: [(2, 14)]} if multimodal else None))


@pytest.mark.parametrize("multimodal", [False, True], indirect=True)
def test_no_step_needs_a_kernel_that_warm_up_left_out(config, speculation, multimodal):
    sinks = torch.zeros(HEADS, device=DEVICE)
    layers = make_layer(), make_layer("layers.1.attn", per_layer_sliding_window=9, sinks=sinks)
    runner = Runner(config, *layers, warm_up=True)
    with kernel_variants() as warmed:
        warm_up.before_step()
    with kernel_variants() as needed:
        runner.step(VERIFY)
        runner.step(MIXED, images={2: [(33, 40)]} if multimodal else None)
    assert needed and needed <= warmed


def test_an_encoder_warms_up_while_memory_is_profiled(config):
    runner = Runner(config, make_layer(kind=EncoderOnlyAttention))
    with kernel_variants() as warmed:
        profile(config, *runner.layers)
    with kernel_variants() as needed:
        runner.step([(1, 1), (30, 30)], causal=False)
    assert needed and needed <= warmed


@pytest.fixture
def plans(monkeypatch):
    """Lists the bytes of the plans that are alive, of those made from now on."""

    class Counted(weft_attn.Plan):
        pass

    def alive():
        gc.collect()
        return [plan.nbytes for plan in gc.get_objects() if type(plan) is Counted]

    monkeypatch.setattr(weft_attn, "Plan", Counted)
    return alive


def test_profiling_holds_as_much_memory_as_the_builders_take(config, plans):
    """Five windowed layers for each full one, as in Gemma 3, make six groups."""
    windows = [8, 8, 8, 8, 8, None] * 2
    layers = [make_layer(f"layers.{n}.attn", per_layer_sliding_window=window) for n, window in enumerate(windows)]
    profile(config, *layers)
    profile(config, *layers)
    reserved = sorted(plans())
    runners = [Runner(config, layers[first], layers[first + 6]) for first in range(6)]
    assert sorted(plans()) == reserved and len(reserved) == 2 * len(runners)
    profile(config, *layers)  # piecewise graphs are captured without metadata too
    assert sorted(plans()) == reserved


def test_llama_8b_takes_under_256_mib_of_scratch_on_an_h100(config, plans, monkeypatch):
    h100 = weft_attn.Chip("cuda", capability=90, processors=132, shared_memory=232448)
    monkeypatch.setattr("weft_attn._api.plan.chip_for", lambda *arguments: h100)
    config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens = 1024, 16384
    layers = [make_layer(f"layers.{n}.attn", torch.bfloat16, heads=(32, 8, 128)) for n in range(32)]
    router = Router(Group(layers, config, 64, DEVICE))
    print(f"{sum(plans()) / 2**20:.1f} MiB for {len(router.group.layers)} layers")
    assert 0 < sum(plans()) <= 256 << 20


def test_the_worker_is_ready_after_its_warm_up(config, monkeypatch):
    calls = []
    monkeypatch.setattr(telemetry, "mark_ready", lambda: calls.append(len(launched)))
    runner = Runner(config, make_layer(), warm_up=True)
    with kernel_variants() as launched:
        runner.step(DECODE)
        runner.step(MIXED)
    assert calls == [len(launched)]
