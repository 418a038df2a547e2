"""vLLM's MLA layer with our builder, decode and prefill, against MLA written out in float64."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

import vllm
from vllm.config import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import mla_attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.worker.gpu.attn_utils import get_varlen_cudagraph_unsupported_backend
from vllm.v1.worker.utils import AttentionGroup

import weft_attn
from weft_attn._api import eager
from weft_attn._arguments.options import Options, features
from weft_attn._dispatch.planned import Planning
from weft_attn._heuristics.registry import HOPPER_MLA
from weft_attn.integrations.vllm._mla import builder as mla_builder
from weft_attn.integrations.vllm._mla import impl as mla_impl
from weft_attn.integrations.vllm._mla import latent as mla_latent
from weft_attn.integrations.vllm._mla.keys import locate_keys, widest_word
from weft_attn.integrations.vllm._mla.prefill import WeftMLAPrefill, select_prefill
from weft_attn.integrations.vllm._planning import warm_up

from .mla_runner import HEADS, VALUE, MLARunner, deepseek, make_mla_layer, textbook_mla
from .runner import DECODE, DEVICE, MIXED, TOKENS, configured, kernel_variants

VERIFY = [(4, 60), (1, 18), (3, 33)]
LONG_CONTEXTS = [(1, 70), (3, 33), (9, 90), (17, 17), (6, 20)]


@pytest.fixture
def config(request, tmp_path, monkeypatch):
    """Requests of over 4 tokens are prefills, and their context comes in chunks of 32."""
    for module in mla_builder, mla_impl, mla_latent:
        monkeypatch.setattr(module, "MAX_MQA_QUERIES", 4)
    size = staticmethod(lambda config: 4 * 32)
    monkeypatch.setattr(mla_attention.MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", size)
    sizes = getattr(request, "param", {})
    with configured(tmp_path, deepseek(**sizes), "bfloat16" if DEVICE.type == "cuda" else "float16") as config:
        yield config


@pytest.mark.parametrize("config", [{}, {"rank": 256}, {"rope": 0}], ids=["576", "320", "no rope"], indirect=True)
def test_mixed_and_decode_steps(config):
    runner = MLARunner(config, make_mla_layer(config))
    metadata = runner.step(LONG_CONTEXTS)
    assert (metadata.num_decodes, len(metadata.prefill.chunked_context.chunks)) == (2, 4)
    assert metadata.prefill_keys is None
    assert runner.step([(1, 70), (7, 20), (17, 17), (2, 9)]).prefill_keys.offsets.tolist() == [0, 20, 37, 46]
    runner.step(DECODE)


@pytest.mark.parametrize(("context", "keys"), [(32, [20 + 32 + 17]), (33, [20 + 17, 32, 1])])
def test_a_context_that_fits_one_chunk_takes_one_pass(config, context, keys):
    runner = MLARunner(config, make_mla_layer(config))
    with mock.patch.object(eager, "ragged_attention", wraps=eager.ragged_attention) as spy:
        runner.step([(1, 70), (20, 20 + context), (17, 17)])
    assert [len(call.args[1]) for call in spy.call_args_list] == keys


@pytest.mark.parametrize("reason", ["fp8", "lora", "another prefill"])
def test_what_one_pass_would_change_stays_with_vllm(config, reason):
    if reason == "fp8":
        config.cache_config.cache_dtype = "fp8"
    layer = make_mla_layer(config)
    if reason == "lora":
        config.lora_config = LoRAConfig()
    if reason == "another prefill":
        layer.prefill_backend = mock.Mock()
    runner = MLARunner(config, layer)
    metadata = runner.builder.build(0, runner.prepare(MIXED).common)
    assert len(metadata.prefill.chunked_context.chunks) == 1 and metadata.prefill_keys is None


def test_keys_are_gathered_from_padded_pages_with_every_bit_kept():
    cache = torch.randint(-(2**15), 2**15, (5, 2, 16, 24), dtype=torch.int16, device=DEVICE)[:, 1]
    table = torch.tensor([[3, 1], [9, 9], [4, 9]], dtype=torch.int32, device=DEVICE)
    keys = locate_keys([18, 0, 16], table, 16)
    assert keys.offsets.tolist() == [0, 18, 18, 34]
    expected = torch.cat([cache[3], cache[1, :2], cache[4]])
    assert torch.equal(keys.gather(cache.view(torch.float16)).view(torch.int16), expected)


def test_neighbours_without_context_are_cleared_together(config):
    metadata = MLARunner(config, make_mla_layer(config)).step([(5, 5), (6, 6), (7, 60), (8, 8)])
    assert metadata.prefill.chunked_context.empty_token_slices == [slice(0, 11), slice(18, 26)]


@pytest.mark.parametrize(
    ("nope", "value", "rank", "rope", "word"),
    [(128, 128, 512, 64, 16), (32, 16, 512, 0, 16), (36, 16, 512, 64, 8), (32, 18, 512, 64, 4), (32, 16, 511, 64, 2)],
)
@pytest.mark.parametrize("tokens", [1, 500])
def test_keys_are_joined_in_the_widest_words_with_every_bit_kept(config, tokens, nope, value, rank, rope, word):
    """Random bits hold NaNs of every payload, in the keys' type and in the words'."""

    def bits(*size):
        return torch.randint(-(2**15), 2**15, size, dtype=torch.int16, device=DEVICE)

    k_nope, k_pe = bits(tokens, HEADS, nope + value)[..., :nope], bits(tokens, 1, rank + rope)[..., rank:]
    assert widest_word(k_nope, k_pe).itemsize == word
    keys = make_mla_layer(config).impl._concat_k_nope_k_pe(k_nope.view(torch.float16), k_pe.view(torch.float16))
    assert keys.dtype == torch.float16
    assert torch.equal(keys.view(torch.int16), torch.cat([k_nope, k_pe.expand(-1, HEADS, -1)], dim=-1))


@pytest.mark.parametrize("shapes", [MIXED, LONG_CONTEXTS], ids=["one pass", "chunks"])
def test_no_built_in_prefill_runs(config, monkeypatch, shapes):
    """If every row of the output comes from our two calls, then with those giving zeros it is all zeros."""
    runner = MLARunner(config, make_mla_layer(config))
    batch = runner.prepare(shapes)
    metadata = runner.builder.build(0, batch.common)
    assert type(runner.layers[0].prefill_backend) is type(metadata.prefill.prefill_backend) is WeftMLAPrefill

    for module, name in (eager, "ragged_attention"), (weft_attn, "paged_attention"):
        attend = getattr(module, name)
        monkeypatch.setattr(module, name, lambda q, k, v, *rest, f=attend, **kw: f(q, k, v * 0, *rest, **kw))
    assert not runner.forward(runner.layers[0], batch, metadata)[: sum(new for new, _ in shapes)].any()


def test_the_users_own_choice_of_prefill_stands(config):
    config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.FLASHINFER
    select_prefill(config)
    assert config.attention_config.mla_prefill_backend is MLAPrefillBackendEnum.FLASHINFER


def test_fp8_prefill_queries_are_left_to_vllms_own_backends(config):
    config.attention_config.use_prefill_query_quantization = True
    select_prefill(config)
    assert config.attention_config.mla_prefill_backend is None


def test_kimi_k3_with_an_fp8_cache_is_refused_before_its_first_prefill(config, monkeypatch):
    source = Path(vllm.__file__).with_name("models") / "kimi_k3/nvidia/mla.py"
    assert re.search(r"class MultiHeadLatentAttention\(.*assert fp8_prefill", source.read_text(), re.DOTALL)
    config.cache_config.cache_dtype = "fp8"
    layer = make_mla_layer(config)
    layer.__class__ = type("MultiHeadLatentAttention", (type(layer),), {})
    with pytest.raises(NotImplementedError, match=r"Kimi K3's layers with an FP8 KV cache.*--kv-cache-dtype auto"):
        MLARunner(config, layer)
    fp8 = staticmethod(lambda *arguments: torch.float8_e4m3fn)
    monkeypatch.setattr(mla_attention.MLACommonMetadataBuilder, "determine_prefill_query_data_type", fp8)
    MLARunner(config, layer)


def test_bidirectional_images_are_refused(config, multimodal):
    with pytest.raises(NotImplementedError, match="is_mm_prefix_lm"):
        MLARunner(config, make_mla_layer(config))


def test_adaptive_verification_may_trim_requests_on_the_device(config):
    layer = make_mla_layer(config)
    config.speculative_config = SimpleNamespace(num_speculative_tokens=3, max_num_new_slots_for_drafting=0)
    runner = MLARunner(config, layer)
    group = AttentionGroup(layer.get_attn_backend(), [layer.layer_name], runner.spec, 0)
    group.metadata_builders = [runner.builder]
    assert get_varlen_cudagraph_unsupported_backend([[group]], config, 4) is None
    for shapes in VERIFY, [*VERIFY, (9, 40)]:
        batch = runner.prepare(shapes)
        batch.common.query_start_loc_cpu[1:3] = torch.tensor([3, 6])  # the host spreads the drafts evenly
        runner.check(batch, runner.builder.build(0, batch.common))


def test_an_fp8_cache(config):
    config.cache_config.cache_dtype = "fp8"
    layer = make_mla_layer(config)
    layer._k_scale.fill_(2**-5)
    context = 0 if DEVICE.type == "cpu" else 40  # vLLM gathers a prefill's FP8 context on a GPU alone
    MLARunner(config, layer).step([(1, 70), (3, 33), (20, 20 + context)])


@pytest.mark.parametrize(("most", "dtype"), [(HEADS, None), (HEADS - 1, torch.float8_e4m3fn)], ids=["few", "many"])
def test_many_heads_take_fp8_queries_and_the_hopper_kernel_takes_the_scales(config, monkeypatch, most, dtype):
    monkeypatch.setattr(current_platform, "is_device_capability_family", lambda family: family == 90)
    monkeypatch.setattr(mla_impl, "_MAX_16_BIT_HEADS", most)
    config.cache_config.cache_dtype = "fp8"
    layer = make_mla_layer(config)
    monkeypatch.setattr(quantise := layer._decode_concat_quant_fp8_op, "forward", quantise.forward_native)  # uncompiled
    layer._k_scale.fill_(2**-5)
    layer._q_scale.fill_(2**-3)
    runner = MLARunner(config, layer)
    batch = runner.prepare(VERIFY)
    with mock.patch.object(weft_attn, "paged_attention", wraps=weft_attn.paged_attention) as spy:
        output = runner.forward(layer, batch, runner.builder.build(0, batch.common))
    assert spy.call_args.args[0].dtype == (dtype or layer.act_dtype)
    assert features(Options(**spy.call_args.kwargs)) <= HOPPER_MLA.features
    exact = torch.cat([textbook_mla(layer, request.to(torch.float64)) for request in batch.requests])
    assert (output[: len(exact)] - exact).norm() < (0.05 if dtype else 0.01) * exact.norm()


def test_layers_share_the_plan_of_a_prefill(config):
    runner = MLARunner(config, make_mla_layer(config))
    for shapes in [(9, 9), (5, 5)], [(5, 20), (12, 12)], [(5, 50), (6, 20)]:
        batch = runner.prepare(shapes)
        runner.check(batch, metadata := runner.builder.build(0, batch.common))
        with mock.patch.object(Planning, "launch", side_effect=AssertionError("a later layer planned")):
            runner.check(batch, metadata)


def test_chunks_that_the_plan_has_no_room_for_take_turns(config, monkeypatch):
    monkeypatch.setattr(mla_latent, "_PLANNED_CHUNKS", 2)
    runner = MLARunner(config, make_mla_layer(config))
    batch = runner.prepare([(5, 80)])
    runner.check(batch, metadata := runner.builder.build(0, batch.common))
    with mock.patch.object(Planning, "launch", autospec=True, side_effect=Planning.launch) as planning:
        runner.check(batch, metadata)
    assert (len(metadata.prefill.chunked_context.chunks), planning.call_count) == (3, 2)


def test_a_model_may_attend_to_the_new_tokens_itself_in_a_step_of_one_pass(config):
    """As Kimi K3 does."""
    runner = MLARunner(config, layer := make_mla_layer(config))
    prefill = runner.step([(5, 20), (12, 12)]).prefill
    q, v = (torch.randn(17, HEADS, dim, device=DEVICE).to(runner.dtype) for dim in (layer.qk_head_dim, VALUE))
    expected = weft_attn.ragged_attention(q, q, v, prefill.query_start_loc, causal=True, scale=layer.scale)
    torch.testing.assert_close(prefill.prefill_backend.run_prefill_new_tokens(q, q, v, False), expected)


def test_a_speculative_graph_and_its_drafter(config, monkeypatch):
    monkeypatch.setattr(type(config), "num_speculative_tokens", 3)
    runner = MLARunner(config, make_mla_layer(config))
    captured = runner.capture(4)
    runner.replay(captured, VERIFY)
    batch = runner.prepare(DECODE)
    runner.builder.update_draft_decode_metadata(captured)
    runner.check(batch, captured)


def test_a_sliding_window(config):
    MLARunner(config, make_mla_layer(config, sliding_window=11)).step(MIXED)


def test_a_draft_that_is_not_causal(config):
    MLARunner(config, make_mla_layer(config, non_causal_multi_token_decode=True)).step([(4, 60), (4, 9)], causal=False)


def test_batch_invariant_mode_never_cuts_the_context(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert MLARunner(config, make_mla_layer(config)).step(MIXED).prefill is None


def test_no_step_needs_a_kernel_that_warm_up_left_out(config):
    runner = MLARunner(config, make_mla_layer(config), warm_up=True)
    with kernel_variants() as warmed:
        warm_up.before_step()
    with kernel_variants() as needed:
        for shapes in DECODE, MIXED, LONG_CONTEXTS, [(17, 17)]:
            runner.step(shapes)
    assert needed and needed <= warmed


def test_profiling_holds_the_builders_scratch(config):
    layer = make_mla_layer(config)
    q = torch.zeros(TOKENS, HEADS, layer.qk_head_dim, dtype=layer.act_dtype, device=DEVICE)
    with set_forward_context(None, config):
        assert not layer(q, q.new_zeros(TOKENS, 512), q.new_zeros(TOKENS, 1, 64), (TOKENS, HEADS * VALUE)).any()
    router, workspace = layer.impl.reservation._held
    builder = MLARunner(config, layer).builder
    assert router._routes.keys() == builder._router._routes.keys()
    plan_bytes = builder._prefill_backend.plan.nbytes + builder._prefill_backend.context_plan.nbytes
    assert workspace.nbytes >= builder.chunked_prefill_workspace.nbytes + plan_bytes
    assert not layer.impl.reservation._held


def test_an_unknown_argument_is_refused(config):
    with pytest.raises(NotImplementedError, match="the layer argument 'sinks'"):
        make_mla_layer(config, sinks=torch.zeros(HEADS))
