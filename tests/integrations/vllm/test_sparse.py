"""vLLM's MLA layer over an indexer's lists, with our builder and impl, against MLA over those keys in float64."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

from vllm import _custom_ops
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute as Route

import weft_attn
from weft_attn.integrations.vllm._mla import latent
from weft_attn.integrations.vllm._mla.prefill import WeftMLAPrefill
from weft_attn.integrations.vllm._planning import warm_up
from weft_attn.integrations.vllm._sparse import builder, impl

from .mla_runner import HEADS, VALUE, deepseek
from .runner import DECODE, DEVICE, TOKENS, KVCacheLayout, configured, kernel_variants
from .sparse_runner import SparseRunner, make_sparse_layer, sparse_deepseek, write_packed

LONG = [(1, 70), (5, 52)]
SHORT = [(1, 70), (5, 24), (6, 6)]  # the prefills have no more keys than a list


@pytest.fixture
def config(request, tmp_path, monkeypatch):
    """Requests of over 4 tokens are prefills."""
    for module in builder, latent:
        monkeypatch.setattr(module, "MAX_MQA_QUERIES", 4)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(_custom_ops, "concat_and_cache_mla", write_packed)
    model = sparse_deepseek(getattr(request, "param", 64))
    with configured(tmp_path, model, "bfloat16" if DEVICE.type == "cuda" else "float16") as config:
        yield config


@pytest.mark.parametrize("config", [64, 0], ids=["576", "512"], indirect=True)
@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_ds_mla"])
def test_each_cache_with_other_layers_between_its_pages(config, cache):
    config.cache_config.cache_dtype = cache
    layer = make_sparse_layer(config)
    layer._k_scale.fill_(2**-5)
    runner = SparseRunner(config, layer, layout=KVCacheLayout.BLNHC)
    assert layer.kv_cache.stride(0) > layer.kv_cache[0].numel()
    assert runner.step(LONG).num_prefills == 1


@pytest.mark.parametrize(("room", "one_pass"), [(32, True), (16, False)], ids=["one pass", "chunks"])
def test_short_prefills_are_dense_and_ours(config, monkeypatch, room, one_pass):
    monkeypatch.setattr(builder, "smaller_chunks", lambda *_: room)
    runner = SparseRunner(config, make_sparse_layer(config))
    with mock.patch.object(weft_attn, "sparse_attention", wraps=weft_attn.sparse_attention) as spy:
        metadata = runner.step(SHORT)
    assert metadata.prefill.route is Route.DENSE_MHA and type(metadata.prefill.prefill_backend) is WeftMLAPrefill
    assert (metadata.prefill_keys is not None) == one_pass
    assert [len(call.args[3]) for call in spy.call_args_list] == [1]


def test_sinks_keep_short_prefills_sparse(config):
    layer = make_sparse_layer(config, sinks=torch.tensor([3.0, 5.0], device=DEVICE))
    assert SparseRunner(config, layer).step(SHORT).prefill is None


def test_a_speculative_graph_and_its_drafter(config):
    config.speculative_config = SimpleNamespace(
        num_speculative_tokens=3, max_num_new_slots_for_drafting=0, enable_adaptive_verification=False
    )
    runner = SparseRunner(config, make_sparse_layer(config))
    captured = runner.capture(4)
    runner.replay(captured, [(4, 60), (2, 33)])
    batch = runner.prepare([(1, 81), (1, 1), (1, 16), (1, 40), (1, 2), (1, 9)])
    runner.builder.update_draft_decode_metadata(captured)
    runner.check(batch, captured)


def test_a_drafter_may_rebind_the_lists(config):
    layer = make_sparse_layer(config)
    runner, first = SparseRunner(config, layer), layer.impl.topk_indices_buffer.fill_(-1)
    layer.impl.topk_indices_buffer = first.clone()
    runner.step(DECODE)
    assert (first == -1).all()


def test_no_step_needs_a_kernel_that_warm_up_left_out(config, monkeypatch):
    monkeypatch.setattr(impl, "_WARM_UP_TOKENS", impl._WARM_UP_TOKENS[:4])  # as many as the steps below have
    runner = SparseRunner(config, make_sparse_layer(config), warm_up=True)
    with kernel_variants() as warmed:
        warm_up.before_step()
    with kernel_variants() as needed:
        for shapes in DECODE, LONG, SHORT:
            runner.step(shapes)
    assert needed and needed <= warmed


@pytest.mark.parametrize("own_layer", [False, True], ids=["vLLM's layer", "DeepSeek V3.2's"])
def test_profiling_holds_the_builders_scratch(config, own_layer):
    layer = make_sparse_layer(config)
    q = torch.zeros(TOKENS, HEADS, layer.qk_head_dim, dtype=layer.act_dtype, device=DEVICE)
    if own_layer:
        layer.impl.prepare_for_batch(None)
    else:
        with set_forward_context(None, config):
            layer(q, q.new_zeros(TOKENS, 512), q.new_zeros(TOKENS, 1, 64), (TOKENS, HEADS * VALUE))
    (held,) = layer.impl.reservation._held
    made = SparseRunner(config, layer).builder
    plan_bytes = made._prefill_backend.plan.nbytes + made._prefill_backend.context_plan.nbytes
    assert held.nbytes >= made.chunked_prefill_workspace.nbytes + plan_bytes
    assert not layer.impl.reservation._held


def test_what_is_unknown_or_unsupported_is_refused(tmp_path):
    with configured(tmp_path, sparse_deepseek()) as config:
        with pytest.raises(NotImplementedError, match="the layer argument 'temperature'"):
            make_sparse_layer(config, temperature=0.5)
    with configured(tmp_path, sparse_deepseek() | deepseek(rank=448)) as config:
        with pytest.raises(NotImplementedError, match="a kv_lora_rank of 448 with sparse MLA"):
            make_sparse_layer(config)
