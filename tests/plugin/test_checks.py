"""Bad arguments are refused by name before anything is launched, and the next call works."""

import inspect
import math
from typing import get_type_hints

import pytest
import torch
from batches import DEVICE, Batch, ints, nans

import weft_attn
from weft_attn._arguments.options import Keywords, Options
from weft_attn._base import chip


def zeros(*shape, dtype=torch.float16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.fixture
def batch():
    return Batch("paged", [(1, 20), (3, 40)])


def call(batch, **changes):
    names = "q", "k_cache", "v_cache", "input_row_offsets", "key_lengths", "page_table"
    return weft_attn.paged_attention(**dict(zip(names, batch.arguments, strict=True)) | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor"),
        ({"q": zeros(4, 4, 32, dtype=torch.float64)}, TypeError, "q must have dtype"),
        ({"q": zeros(4, 4, 32, dtype=torch.float32)}, TypeError, "k_cache must have dtype"),
        ({"q": zeros(4, 128)}, ValueError, r"q must have shape \[tokens, heads, dim\]"),
        ({"q": zeros(4, 3, 32)}, ValueError, "3 heads must be a multiple of the 2"),
        ({"q": zeros(4, 4, 16)}, ValueError, "same head size"),
        ({"input_row_offsets": ints([0, 1, 5])}, ValueError, r"input_row_offsets\[2\] is 5"),
        ({"v_cache": zeros(1, 16, 2, 32)}, ValueError, "k_cache .* and v_cache"),
        ({"k_cache": zeros(7, 16, 2, 32, device="meta")}, ValueError, "k_cache is on meta"),
        ({"input_row_offsets": zeros(3)}, TypeError, "input_row_offsets must have dtype"),
        ({"input_row_offsets": ints([0, 3, 1])}, ValueError, "must not decrease"),
        ({"key_lengths": ints([20])}, ValueError, r"key_lengths must have shape \[2\]"),
        ({"key_lengths": ints([20, 65])}, ValueError, r"key_lengths\[1\] is 65"),
        ({"page_table": ints([[1, 2, 3]])}, ValueError, "1 rows for 2 requests"),
        ({"page_table": ints([[1, 2, 0], [3, 7, 1]])}, ValueError, r"page_table\[1, 1\] is 7"),
        ({"plan": "plan"}, TypeError, "plan must be a Plan"),
        ({"casual": True}, TypeError, "unknown option 'casual'"),
        ({"causal": "bottom"}, ValueError, "causal must be"),
        ({"window": 5}, TypeError, "window must be a pair"),
        ({"window": (-1, 0)}, ValueError, "window must be at least 0"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"dropout_p": 1}, ValueError, "dropout_p must be"),
        ({"num_splits": 0}, ValueError, "num_splits must be at least 1"),
        ({"num_splits": 2000}, ValueError, "num_splits is 2000, above the limit of 1024"),
        ({"num_splits": 2, "batch_invariant": True}, ValueError, "num_splits cannot"),
        ({"dropout_p": 0.1, "batch_invariant": True}, ValueError, "needs dropout_p=0"),
        ({"max_query_length": 2}, ValueError, "max_query_length is 2"),
        ({"return_lse": 1}, TypeError, "return_lse must be True or False"),
        ({"sinks": zeros(2)}, ValueError, r"sinks must have shape \[4\]"),
        ({"alibi_slopes": zeros(3)}, ValueError, "alibi_slopes must broadcast"),
        ({"mask": zeros(3, 40)}, TypeError, "mask must have dtype torch.bool"),
        ({"bias": zeros(3, 39)}, ValueError, "bias covers 39"),
        ({"packed_mask": ints([0])}, ValueError, "packed_mask covers 32"),
        ({"k_scale": 0.0}, ValueError, "k_scale must be positive"),
        ({"v_scale": nans(2)}, ValueError, r"v_scale\[0\] is nan"),
        ({"q_scale": zeros(2) + 1}, ValueError, "q_scale must be a number, or a tensor"),
        ({"out_dtype": torch.float32}, TypeError, "out, as out_dtype is given"),
        ({"out": zeros(4, 4, 16)}, ValueError, "out must have shape"),
        ({"out": zeros(1, 4, 32).expand(4, 4, 32)}, ValueError, "out is an expanded view"),
        ({"config": {}}, TypeError, "config must be a KernelConfig"),
    ],
)
def test_refusals_leave_everything_as_it_was(batch, changes, error, message):
    out = nans(4, 4, 32)
    with pytest.raises(error, match=message):
        call(batch, **{"out": out} | changes)
    assert out.isnan().all()


def test_the_call_after_a_refusal_works(batch):
    plan = weft_attn.plan_attention(*batch.arguments)
    with pytest.raises(ValueError, match="key_lengths"):
        plan.update(batch.index[0], ints([-1, 5]), batch.index[2])
    batch.check(batch.run(plan=plan))


@pytest.mark.parametrize(
    ("q", "v", "message"),
    [
        ((1, 1, 1, 577), (1, 1, 1, 8), "head size of q and k is 577, above the limit of 576"),
        ((1, 1, 1, 8), (1, 1, 1, 513), "head size of v is 513, above the limit of 512"),
        ((1, 1, 4097, 8), (1, 1, 1, 8), "heads is 4097, above the limit of 4096"),
        ((1, 2**28 + 1, 1, 8), (1, 1, 1, 8), "tokens in q is 268435457, above the limit"),
        ((2, 1, 1, 8), (1, 1, 1, 8), "same batch size"),
    ],
)
def test_limits(q, v, message):
    with pytest.raises(ValueError, match=message):
        weft_attn.attention(zeros(1).expand(q), zeros(1, 1, 1, q[-1]), zeros(1).expand(v))


def test_dense_and_ragged_refusals():
    q, k = zeros(4, 2, 16), zeros(6, 2, 16)
    with pytest.raises(ValueError, match="key_row_offsets is needed"):
        weft_attn.ragged_attention(q, k, k, ints([0, 4]))
    with pytest.raises(ValueError, match=r"key_lengths\[0\] is 7"):
        weft_attn.attention(q[None], k[None], k[None], key_lengths=ints([7]))
    with pytest.raises(TypeError, match="out or out_dtype"):
        weft_attn.attention(q[None].char(), k[None], k[None])


def test_a_refused_write_leaves_the_cache_alone():
    rows, cache = zeros(2, 1, 16), nans(1, 4, 1, 16)
    for slots, scale, message in (
        (ints([0, 4]), None, "slots.1. is 4"),
        (ints([0]), None, "slots"),
        (ints([0, 1]), -1, "k_scale"),
    ):
        with pytest.raises(ValueError, match=message):
            weft_attn.write_cache(rows, rows, cache, cache, slots, scale)
    assert cache.isnan().all()


def test_combine_refusals():
    with pytest.raises(ValueError, match="lses must have shape"):
        weft_attn.combine(zeros(2, 3, 4, 8), zeros(2, 4, 3))
    with pytest.raises(ValueError, match="head size of outputs must be at least 1"):
        weft_attn.combine(zeros(2, 3, 4, 0), zeros(2, 3, 4))
    with pytest.raises(ValueError, match="the token axis of outputs is 3"):
        weft_attn.combine(zeros(2, 1, 3, 4, 8), zeros(2, 1, 3, 4), input_row_offsets=ints([0, 4]))


@pytest.mark.skipif(DEVICE == "cuda", reason="needs the interpreter")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(TypeError, match="bfloat16"):
        Batch("dense", [(1, 1)], dtype=torch.bfloat16).run()


def test_a_bad_setting_is_named_and_a_sloppy_one_understood(batch, monkeypatch):
    monkeypatch.setenv("WEFT_TIER", "fast")
    with pytest.raises(ValueError, match="WEFT_TIER must be one of auto, portable; got 'fast'"):
        batch.run()
    monkeypatch.setenv("WEFT_TIER", " Portable\r\n")
    batch.check()


@pytest.mark.parametrize("name", ["attention", "ragged_attention", "paged_attention", "plan_attention"])
def test_signatures_list_every_option(name):
    parameters = inspect.signature(getattr(weft_attn, name)).parameters
    assert [*Keywords.__annotations__.items()] == [*get_type_hints(Options).items()][:-2]  # but for the lengths
    for option in Keywords.__annotations__:
        assert parameters[option].kind is inspect.Parameter.KEYWORD_ONLY
        assert parameters[option].default == Options._field_defaults[option]


def test_an_interpreter_that_numpy_breaks_is_refused(monkeypatch):
    monkeypatch.setattr(chip, "_INTERPRETED", True)
    monkeypatch.setattr("triton.__version__", "3.6.0")
    monkeypatch.setattr("numpy.__version__", "2.4.0")
    with pytest.raises(RuntimeError, match=r"install 'numpy<2\.4'"):
        chip._describe.__wrapped__(torch.device("cpu"))
