"""What `weft-attn bench` asks of each implementation. The kernels need a GPU, so mocks take their place."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention import SDPBackend

from weft_attn.integrations.cli._bench import implementations, suites
from weft_attn.integrations.cli._bench.batch import Batch
from weft_attn.integrations.cli._bench.implementations import IMPLEMENTATIONS, Unsupported
from weft_attn.integrations.cli._bench.reference import every_token

FP8 = torch.float8_e4m3fn


def small(workload, **changes):
    return Batch(replace(suites.STANDARD[workload], **{"lengths": [(3, 3)] * 2} | changes), 1, "cpu")


def run(name, kernels, batch):
    return [call(0) for call in IMPLEMENTATIONS[name].variants(kernels, batch)]


@pytest.mark.parametrize(
    ("peer", "workload", "changes", "reason"),
    [
        ("fa3", "mla fp8 16 heads", {}, "no FP8 with MLA"),
        ("fa3", "decode d512", {}, "no heads over 256"),
        ("fa3", "encoder images d72", {"fp8": True}, "multiple of 16 in FP8"),
        ("fa3", "prefill mla 192/128", {"head_dim": 256}, "no heads of 256 with values of 128"),
        ("fa3", "prefill d64 sinks", {"dtype": torch.float16}, "sinks only in bfloat16"),
        ("fa4", "mla fp8 16 heads", {}, "without MLA"),
        ("fa4", "encoder images d72", {"fp8": True}, "no FP8 heads of 72"),
        ("fa4", "decode d512", {"fp8": True, "page_size": 16}, "pages of 64"),
        ("triton", "encoder ragged d64", {}, "causal attention only"),
        ("triton", "prefill mla 192/128", {}, "K and V of one size"),
        ("flashmla", "mla 16 heads", {"lengths": [(1, 9), (2, 9)]}, "as many queries in each request"),
        ("flashmla", "mla 16 heads", {"invariant": True}, "batch invariance"),
        ("cudnn", "prefill invariant 4x4k", {}, "batch invariance"),
        ("cudnn", "prefill d256 gqa8", {}, "PyTorch does not offer it here"),
    ],
)
def test_a_peer_skips_what_it_cannot_take(peer, workload, changes, reason, monkeypatch):
    monkeypatch.setattr(implementations, "can_use_cudnn_attention", lambda _: False)
    kernels = SDPBackend.CUDNN_ATTENTION if peer == "cudnn" else (None, None)
    with pytest.raises(Unsupported, match=reason):
        run(peer, kernels, small(workload, **changes))


@pytest.mark.parametrize(
    ("workload", "causal", "sizes", "splits"),
    [
        ("encoder images d72", False, (72, 72), [32, 0]),
        ("prefill mla 192/128", True, (192, 128), [32, 0]),
        ("mla speculative 16 heads", True, (64, 512), [32, 0]),
        ("mixed invariant", True, (128, 128), [1]),
    ],
)
def test_fa3_plans_what_it_then_runs(workload, causal, sizes, splits):
    plan_for, attend = Mock(), Mock()
    run("fa3", (plan_for, attend), small(workload))
    for function in (plan_for, attend):
        settings = [(call.kwargs["causal"], call.kwargs["num_splits"]) for call in function.call_args_list]
        assert settings == [(causal, count) for count in splits]
    assert (plan_for.call_args.kwargs["headdim"], plan_for.call_args.kwargs["headdim_v"]) == sizes


@pytest.mark.parametrize(
    ("workload", "fp8", "dtypes"),
    [
        ("decode fp8 gqa16", True, [FP8] * 3),
        ("decode d512", False, [torch.bfloat16] * 3),
        ("decode d512", True, [torch.bfloat16, FP8, FP8]),
    ],
)
def test_fa4_gets_q_in_a_dtype_that_it_takes(workload, fp8, dtypes):
    run("fa4", (None, attend := Mock()), small(workload, fp8=fp8))
    assert [tensor.dtype for tensor in attend.call_args.args] == dtypes


@pytest.mark.parametrize("fp8", [False, True])
def test_flashmla_takes_drafts_in_either_dtype(fp8):
    batch = small("mla speculative 16 heads", fp8=fp8)
    kernels = [(Mock(return_value=("tiles", "splits")), Mock(return_value=[torch.zeros(2, 3, 16, 512)])) for _ in "ab"]
    (out,) = run("flashmla", kernels, batch)
    plan_for, attend = kernels[fp8]
    (q, cache, *_, value_dim, tiles, splits), options = attend.call_args
    assert (q.shape, cache.shape, out.shape) == ((2, 3, 16, 576), (2, 64, 1, 576), batch.out.shape)
    assert (value_dim, tiles, splits, options["causal"], "descale_k" in options) == (512, "tiles", "splits", True, fp8)
    assert plan_for.call_args.args[1:] == ((3 * 16, 1) if fp8 else ())


@pytest.mark.parametrize("workload", ["encoder images d72", "prefill mla 192/128"])
def test_sdpa_is_called_rightly(workload, monkeypatch):
    monkeypatch.setattr(implementations, "can_use_cudnn_attention", lambda _: True)
    batch = small(workload)
    (out,) = run("cudnn", SDPBackend.MATH, batch)
    assert every_token(batch).fault(out) is None


@pytest.mark.parametrize(
    ("workload", "dtypes"), [("mla fp8 16 heads", [FP8, torch.bfloat16]), ("decode fp8 gqa16", [FP8])]
)
def test_weft_takes_both_kinds_of_q_over_an_fp8_latent(workload, dtypes):
    run("weft", weft := Mock(), small(workload))
    for function in (weft.plan_attention, weft.paged_attention):
        assert [call.args[0].dtype for call in function.call_args_list] == dtypes
