"""WEFT_VERIFY: silent on right kernels, and naming the layer on wrong ones."""

import logging
import math
from collections import Counter

import pytest
import torch
from batches import DEVICE, DTYPES, LAYOUTS, QUANTISED, Batch, nans
from lists import Sparse

import weft_attn
from weft_attn import telemetry
from weft_attn._arguments.options import Options
from weft_attn._dispatch import problems
from weft_attn._reference import attention as reference
from weft_attn._reference import verify as _verify
from weft_attn.telemetry import _recorder

MIXED = [(20, 20), (1, 300)]


@pytest.fixture
def verify(monkeypatch, caplog):
    """Sets WEFT_VERIFY, and returns a function that gives the errors logged so far."""

    def start(period):
        monkeypatch.setenv("WEFT_VERIFY", str(period))
        _verify._period.cache_clear()
        return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]

    monkeypatch.setattr(_verify, "_calls", Counter())
    monkeypatch.setattr(_verify, "_reports", Counter())
    monkeypatch.setattr(_recorder, "_verifications", Counter())
    yield start
    _verify._period.cache_clear()


@pytest.fixture
def broken_kernels(monkeypatch):
    """The kernels get a scale that is a tenth too large."""
    build = problems.attention

    def skewed(*arguments):
        problem = build(*arguments)
        scoring = problem.scoring
        return problem._replace(scoring=scoring._replace(scale=scoring.scale * 1.1, unit=scoring.unit * 1.1))

    monkeypatch.setattr(problems, "attention", skewed)


def small(layout="dense"):
    return Batch(layout, [(2, 9)], heads=2, kv_heads=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_broken_kernel_is_reported_with_its_layer(layout, verify, broken_kernels):
    errors = verify(1)
    with _verify.layer("model.layers.7.attn"):
        small(layout).run(causal=True)
    (error,) = errors()
    assert "call 1 of model.layers.7.attn differs from the reference" in error
    assert "q=float16[" in error and "causal=True" in error


def test_each_layer_has_its_turn_and_reports_thin_out(verify, broken_kernels):
    errors, batch = verify(2), small()
    for _ in range(7):
        for name in "a", "b":
            with _verify.layer(name):
                batch.run()
    assert [error.split()[2:5:2] for error in errors()] == [[call, name] for call in "137" for name in "ab"]
    assert telemetry.snapshot().verifications == {"mismatch": 8}


def test_it_is_off_by_default(verify, broken_kernels, caplog):
    verify("")
    small().run()
    assert not caplog.records


@pytest.mark.parametrize("dtype", DTYPES)
def test_right_kernels_pass(dtype, verify, tier):
    errors, batch = verify(1), Batch("paged", MIXED, dim=64, dtype=dtype, padding=2)
    batch.run(causal=True, window=(200, 0), sinks=torch.tensor([-3.0, 0, 3, 30], device=DEVICE))
    batch.run(causal=True, scale=300.0)  # float32 itself is off with such scores
    assert _verify._calls.total() == 2 and not errors()


@pytest.mark.parametrize("dtype", QUANTISED)
def test_eight_bit_results_may_round_the_other_way_but_no_further(dtype, verify, request):
    errors, batch = verify(1), Batch("ragged", [(9, 9)])
    step = torch.tensor([0.01, 0.02, 0.03, 0.001], device=DEVICE)  # the last head saturates
    options = {**batch.quantise(dtype, "token", q_too=True), "out_dtype": dtype, "out_scale": step}
    batch.run(**options)
    assert _verify._calls.total() == 1 and not errors()
    request.getfixturevalue("broken_kernels")
    batch.run(**options)
    assert len(errors()) == 1


def test_calls_that_cannot_be_repeated_say_so(verify, caplog):
    errors, batch = verify(1), small()
    batch.run(dropout_p=0.5)
    batch.run(out=batch.q)
    batch.run(dropout_p=0.5, dropout_seed=3)
    assert telemetry.snapshot().verifications == {"skipped": 2, "match": 1} and not errors()
    assert "no dropout_seed" in caplog.text and "overwritten q" in caplog.text


@pytest.mark.parametrize(
    ("error", "reason"), [(torch.OutOfMemoryError, "ran out of memory"), (RuntimeError, "raised RuntimeError()")]
)
def test_a_reference_that_fails_costs_only_the_check(verify, monkeypatch, caplog, error, reason):
    def fail(*arguments):
        raise error

    verify(1)
    batch = small()
    monkeypatch.setattr(reference, "attention", fail)
    assert batch.run()[0].isfinite().all()
    assert f"was not checked: the reference {reason}" in caplog.text
    assert telemetry.snapshot().verifications == {"skipped": 1}


def in_bfloat16(batch):
    """Attention as the kernels round it, since the interpreter has no bfloat16."""
    q, k, v = (tensor.float().transpose(1, 2) for tensor in batch.arguments)
    scores = q @ k.mT / math.sqrt(batch.dim)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights.bfloat16().float() @ v / weights.sum(-1, keepdim=True)).bfloat16().transpose(1, 2)


def fault(batch, out):
    return _verify.find_fault(batch.arguments, Options(), reference.attention, out)


@pytest.mark.parametrize("keys", [2, 7, 4096])
@pytest.mark.parametrize("sharpness", [0.1, 1, 10, 1000])
def test_bfloat16_rounding_passes(keys, sharpness):
    batch = Batch("dense", [(512, keys)], heads=1, kv_heads=1, dim=16, dtype=torch.bfloat16)
    batch.q *= sharpness
    assert fault(batch, in_bfloat16(batch)) is None


def test_one_lost_tile_of_a_long_decode_shows_in_bfloat16():
    batch = Batch("dense", [(1, 4096)], heads=4, kv_heads=4, dim=64, dtype=torch.bfloat16)
    shorter, _ = reference.attention(batch.q, batch.k[:, 64:], batch.v[:, 64:], Options(), torch.float32)
    assert "values are wrong" in fault(batch, shorter.bfloat16())


def test_a_prefill_does_not_hide_the_fault_of_a_long_decode_beside_it():
    batch = Batch("ragged", [(1, 40_000), (30, 30)], heads=2, kv_heads=2, dim=64, dtype=torch.bfloat16)
    right, skewed = (
        reference.ragged_attention(*batch.arguments, Options(scale=scale), torch.float32)[0].bfloat16()
        for scale in (1 / 8, 1.1 / 8)
    )
    assert _verify.find_fault(batch.arguments, Options(), reference.ragged_attention, right) is None
    right[0] = skewed[0]
    assert "out[0, " in _verify.find_fault(batch.arguments, Options(), reference.ragged_attention, right)


def test_values_that_cancel_pass():
    batch = Batch("dense", [(512, 2)], heads=1, kv_heads=1, dim=16, dtype=torch.bfloat16)
    batch.v[:, 0], batch.v[:, 1] = 1, -1
    assert fault(batch, in_bfloat16(batch)) is None


def test_nan_is_a_fault_unless_it_was_in_the_input():
    batch = small()
    assert "is nan instead of" in fault(batch, nans(*batch.q.shape))
    batch.q.fill_(math.nan)
    assert fault(batch, nans(*batch.q.shape)) is None


def test_naming_a_layer_breaks_no_compiled_graph(verify):
    def forward(x):
        with _verify.layer("compiled"):
            return x + 1

    verify(1)
    assert torch.compile(forward, backend="eager", fullgraph=True)(torch.zeros(())) == 1


@pytest.mark.gpu
def test_a_graph_capture_is_not_checked(verify):
    verify(1)
    batch = small()
    weft_attn.attention(*batch.arguments)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        weft_attn.attention(*batch.arguments)
    assert _verify._calls.total() == 1


def test_a_sparse_call_is_checked(verify, request):
    errors, batch = verify(1), Sparse([40, 0], cache="ds_mla", q_split=512)
    batch.run()
    assert not errors() and telemetry.snapshot().verifications == {"match": 1}
    request.getfixturevalue("broken_kernels")
    batch.run()
    assert len(errors()) == 1
