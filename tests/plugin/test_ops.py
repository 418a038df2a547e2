"""The public functions under `torch.compile` and autograd."""

from dataclasses import replace

import pytest
import torch
from batches import DEVICE, LAYOUTS, Batch, ints
from torch.utils._python_dispatch import TorchDispatchMode

import weft_attn
from weft_attn._api import flat, ops
from weft_attn._arguments.options import Keywords, Options
from weft_attn._base import chip
from weft_attn._dispatch import backward


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | settings)


def small(layout, trainable=False):
    batch = Batch(layout, [(3, 9)] * 2, 2, 1, 16)
    batch.q, batch.k, batch.v = (x.nan_to_num(0).requires_grad_(trainable) for x in (batch.q, batch.k, batch.v))
    return batch


def test_every_option_survives_the_schema():
    table = torch.ones(1, device=DEVICE)
    sizes = {"batch": 1, "queries": 3, "keys": 1, "heads": 2, "kv_heads": 1, "head_dim": 16, "value_dim": 16}
    workload = weft_attn.Workload(**sizes, dtype=torch.float16, kv_dtype=torch.float16)
    config = replace(weft_attn.choose_config(workload, chip.INTERPRETER), keys=32, partial_dtype=torch.float16)
    given = dict.fromkeys(Options._fields, table) | {
        "causal": "top_left", "window": (None, 3), "key_spans": (table, table), "k_scale": 0.5, "config": config,
    }  # fmt: skip
    restored = flat.restore(flat.flatten(Options(**given)))
    assert restored == {name: value for name, value in given.items() if name not in ("out", "return_lse")}
    assert restored.keys() >= Keywords.__annotations__.keys() - {"out", "return_lse"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck(layout):
    trainable = layout != "paged"
    batch = small(layout, trainable)
    sinks, bias = (torch.randn(shape, device=DEVICE, requires_grad=trainable) for shape in (2, (3, 9)))
    options = Options(causal=True, sinks=sinks, bias=bias, out_dtype=torch.float16)
    report = torch.library.opcheck(getattr(ops, batch.function), (*batch.arguments, *flat.flatten(options)))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_graph_gives_the_same_bits(layout):
    batch = small(layout)

    def call(*arguments):
        return getattr(weft_attn, batch.function)(*arguments, causal=True, window=(4, 0), scale=0.3, return_lse=True)

    assert all(map(torch.equal, compiled(call)(*batch.arguments), call(*batch.arguments)))


def test_a_compiled_call_fills_out():
    batch, out = small("ragged"), torch.zeros(6, 2, 16, device=DEVICE)
    compiled(weft_attn.ragged_attention)(*batch.arguments, out=out)
    assert torch.equal(out, weft_attn.ragged_attention(*batch.arguments, out_dtype=torch.float32))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (4, {}, "key_row_offsets is needed"),
        (5, {"out": torch.zeros(3, 6, 2, 16, device=DEVICE)}, "out must have shape"),
        (5, {"out": torch.zeros(6, 2, 16, device=DEVICE), "out_dtype": torch.float16}, "must have dtype"),
        (5, {"window": (-1, 0)}, "window must be at least 0"),
        (5, {"window": 0}, "window must be a pair"),
        (5, {"key_spans": ()}, "key_spans must be a pair"),
    ],
)
def test_a_compiled_call_is_checked_too(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compiled(weft_attn.ragged_attention, fullgraph=False)(*small("ragged").arguments[:arguments], **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"kv_heads": 1, "head_dim": 576, "value_dim": 512},
        {"queries": 5},
        {"dtype": torch.float8_e4m3fn, "keys": 700},
        {"dtype": torch.float8_e4m3fn, "head_dim": 256},
        {"head_dim": 192},
        {"dtype": torch.float8_e4m3fn, "kv_heads": 1, "heads": 64, "head_dim": 576, "value_dim": 512, "keys": 900},
        {"batch_invariant": True},
        {"batch_invariant": True, "queries": 5},
    ],
)
def test_a_hopper_decodes_config_passes_through_an_op(changes):
    sizes = {"batch": 64, "queries": 1, "keys": 9000, "heads": 16, "kv_heads": 4, "head_dim": 128, "page_size": 64}
    workload = weft_attn.Workload(**sizes | {"dtype": torch.float16} | changes)
    config = weft_attn.choose_config(workload, weft_attn.Chip("cuda", 90, 132, 232448))
    assert flat.restore(flat.flatten(Options(config=config)))["config"].tier == "hopper"


def test_a_config_is_checked_under_autograd_and_compile():
    def config(head_dim):
        sizes = {"batch": 2, "queries": 3, "keys": 9, "heads": 2, "kv_heads": 1, "head_dim": head_dim}
        return weft_attn.choose_config(weft_attn.Workload(**sizes, dtype=torch.float16), chip.INTERPRETER)

    arguments = small("dense", trainable=True).arguments
    for function in weft_attn.attention, compiled(weft_attn.attention):
        assert torch.equal(function(*arguments, config=config(16)), weft_attn.attention(*arguments))
        with pytest.raises(ValueError, match="config was chosen for"):
            function(*arguments, config=config(32))


def test_compiled_gradients_with_lengths_that_vary():
    def loss(q):
        return weft_attn.attention(q, q, q, causal=True, dropout_p=0.2, dropout_seed=3).float().square().sum()

    traced = compiled(loss, dynamic=True)
    for tokens in 5, 7:
        q = torch.randn(1, tokens, 2, 16, device=DEVICE, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(function(q), q) for function in (traced, loss)))


def test_writing_and_combining_compile():
    def step(rows, cache, lses):
        weft_attn.write_cache(rows, rows, cache[0], cache[1], ints([3, -1]), v_scale=0.5)
        return weft_attn.combine(cache[:, 0, 3], lses)

    rows, caches = torch.randn(2, 1, 16, device=DEVICE), torch.zeros(2, 2, 1, 4, 1, 16, device=DEVICE)
    lses = torch.zeros(2, 1, device=DEVICE)
    out, _ = compiled(step)(rows, caches[0].clone(), lses)
    torch.testing.assert_close(out, rows[0] * 1.5)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_updates_and_uses_any_plan_in_order(backend):
    def steps(plan, q, k, v, offsets, lengths, table):
        outs = []
        for own in lengths - 4, lengths:
            plan.update(offsets, own, table)
            outs += [weft_attn.paged_attention(q, k, v, offsets, own, table, plan, scale=x) for x in (0.1, 0.2)]
        return outs

    batch, traced = small("paged"), compiled(steps, backend=backend)
    sizes = {"heads": 2, "kv_heads": 1, "head_dim": 16, "page_size": 16, "max_requests": 2, "max_tokens": 6}
    for _ in range(2):
        plan = weft_attn.Plan(**sizes, dtype=batch.dtype, device=DEVICE, window=(2, 0), auto_update=False)
        assert all(map(torch.equal, traced(plan, *batch.arguments), steps(plan, *batch.arguments)))
    batch.check(batch.run(plan=plan), window=(2, 0))


def test_compiled_code_may_make_a_plan():
    def step(*arguments):
        plan = weft_attn.plan_attention(*arguments, causal=True)
        return weft_attn.paged_attention(*arguments, plan, return_lse=True), plan

    batch = small("paged")
    result, plan = compiled(step)(*batch.arguments)
    batch.check(result, causal=True)
    batch.check(batch.run(plan=plan), causal=True)
    with pytest.raises(ValueError, match="causal=False disagrees with the plan"):
        compiled(weft_attn.paged_attention, fullgraph=False)(*batch.arguments, plan, causal=False)


@pytest.mark.parametrize(("planned", "given"), [((2, 0), [2, 0]), (None, (None, None))])
def test_a_compiled_call_may_spell_its_plans_options_differently(planned, given):
    batch = small("paged")
    sizes = {"batch": 2, "queries": 3, "keys": 9, "heads": 2, "kv_heads": 1, "head_dim": 16, "page_size": 16}
    config = weft_attn.choose_config(weft_attn.Workload(**sizes, dtype=batch.dtype), chip.INTERPRETER)
    plan = weft_attn.plan_attention(*batch.arguments, window=planned, config=config)
    out = compiled(weft_attn.paged_attention)(*batch.arguments, plan, window=given)
    assert torch.equal(out, weft_attn.paged_attention(*batch.arguments, plan))


def test_checkpointing_replays_dropout():
    def gradient(wrap):
        torch.manual_seed(0)
        return torch.autograd.grad(wrap(lambda q: weft_attn.attention(q, q, q, dropout_p=0.5), q).sum(), q)[0]

    q = torch.randn(1, 5, 2, 16, device=DEVICE, requires_grad=True)
    checkpointed = gradient(lambda *call: torch.utils.checkpoint.checkpoint(*call, use_reentrant=False))
    assert torch.equal(checkpointed, gradient(lambda function, x: function(x)))


def test_a_dispatch_mode_sees_both_ops_and_changes_no_gradient():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.append(op.name())
            return op(*args, **kwargs or {})

    def gradient():
        return torch.autograd.grad(weft_attn.attention(q, q, q, causal=True).square().sum(), q)[0]

    seen, q = [], torch.randn(1, 5, 2, 16, device=DEVICE, requires_grad=True)
    with Watch():
        watched = gradient()
    assert [name for name in seen if name.startswith("weft")] == ["weft::_attention", "weft::_attention_backward"]
    assert torch.equal(watched, gradient())


def test_a_negated_view_may_be_the_outputs_gradient():
    q, upstream = torch.randn(2, 1, 5, 2, 16, device=DEVICE)
    out = weft_attn.attention(q.requires_grad_(), q, q)
    negated, plain = (torch.autograd.grad(out, q, x, retain_graph=True)[0] for x in (upstream._neg_view(), -upstream))
    assert torch.equal(negated, plain)


def test_compiled_gradients_of_the_reference(monkeypatch):
    def loss(q, sinks, bias):
        return weft_attn.attention(q, q, q, sinks=sinks, bias=bias).square().sum()

    monkeypatch.setattr(chip, "_describe", lambda device: None)
    monkeypatch.delattr(backward, "_from_kernels")
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((1, 5, 2, 16), 2, (5, 5))]
    torch.testing.assert_close(*(torch.autograd.grad(function(*inputs), inputs) for function in (compiled(loss), loss)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alibi_slopes": torch.ones(2, device=DEVICE, requires_grad=True)}, "no gradient of alibi_slopes"),
        ({"k_scale": torch.ones(1, device=DEVICE)}, "takes no k_scale by head"),
        ({"out_dtype": torch.float8_e5m2}, "8-bit"),
    ],
)
def test_gradients_that_are_not_computed_raise(options, message):
    out = weft_attn.attention(*small("dense", trainable=True).arguments, **options)
    with pytest.raises(NotImplementedError, match=message):
        out.float().sum().backward()
