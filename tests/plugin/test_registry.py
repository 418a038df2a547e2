"""The registry decides what runs, and the docs say what it decides."""

import re
from pathlib import Path

import pytest
import torch
import triton
from batches import Batch
from packaging.version import Version

import weft_attn
from weft_attn import Chip, Workload, choose_config, telemetry
from weft_attn._arguments.options import Options, features
from weft_attn._base import chip
from weft_attn._dispatch.attention import Kernel
from weft_attn._heuristics import chooser, registry
from weft_attn._heuristics.registry import BACKWARD, COMMON, HOPPER_HEAD_512, HOPPER_MLA, HOPPER_PREFILL, PORTABLE
from weft_attn.kernels.runtime.launch import CompileError, Launcher
from weft_attn.telemetry import _recorder

H100 = Chip("cuda", 90, 132, 232448)
PAGE = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text(encoding="utf-8")
needs_triton_3_8 = pytest.mark.skipif(Version(triton.__version__).release < (3, 8), reason="needs Triton 3.8")
ONE = torch.ones(1)
HOPPER = [
    (HOPPER_PREFILL, "_prefill", (32, 64, 64)),
    (HOPPER_HEAD_512, "_prefill_512", (32, 512, 512)),
    (HOPPER_MLA, "_latent_decode", (1, 576, 512)),
]
EXAMPLES = {
    "scale <= 0": {"scale": -1.0},
    "softcap": {"softcap": 9.0},
    "alibi_slopes": {"alibi_slopes": ONE},
    "alibi_sqrt": {"alibi_slopes": ONE, "alibi_sqrt": True},
    "leading_keys": {"leading_keys": 2, "window": (9, 0)},
    "key_spans": {"key_spans": (ONE.int(), ONE.int())},
    "mask": {"mask": ONE.bool()},
    "packed_mask": {"packed_mask": ONE.int()},
    "bias": {"bias": ONE},
    "dropout_p": {"dropout_p": 0.5},
    "dropout_seed": {"dropout_p": 0.5, "dropout_seed": 1},
    "num_splits": {"num_splits": 2},
    **{f"{name}_scale by head": {f"{name}_scale": ONE} for name in ("q", "k", "v", "out")},
    **{f"{name}_scale by token": {f"{name}_scale": torch.ones(2, 16, 1)} for name in "kv"},
}


@pytest.fixture
def launched(monkeypatch):
    """The names of the attention kernels that calls would launch on an H100."""
    names = []
    monkeypatch.setattr(chip, "_describe", lambda device: H100)
    monkeypatch.setattr(Launcher, "__call__", lambda self, *_, **__: names.append(self._kernel.__name__))
    monkeypatch.setattr(_recorder, "_fallbacks", _recorder.Counter())
    return names


def paged(queries, dim, value_dim, dtype=torch.float16, **options):
    q, k = torch.zeros(queries, 16, dim, dtype=dtype), torch.zeros(2, 16, 1, dim, dtype=dtype)
    layout = torch.tensor([0, queries]), torch.tensor([32]), torch.tensor([[0, 1]])
    weft_attn.paged_attention(q, k, k[..., :value_dim], *layout, max_query_length=queries, **options)


def test_there_is_an_example_of_each_feature():
    planned_apart = {"batch_invariant", "query_lengths", "key_lengths"}
    assert EXAMPLES.keys() == PORTABLE["decode"].features - COMMON - planned_apart
    assert all(feature in features(Options(**options)) for feature, options in EXAMPLES.items())


@pytest.mark.parametrize("feature", EXAMPLES)
@pytest.mark.parametrize(("kernel", "name", "sizes"), HOPPER)
def test_a_hopper_kernel_gets_only_what_it_claims(kernel, name, sizes, feature, launched, caplog):
    paged(*sizes, **EXAMPLES[feature])
    reason = kernel.reason_prefix + ("num_splits" if feature == "num_splits" else "options")
    assert (name in launched) == (feature in kernel.features)
    assert telemetry.snapshot().fallbacks == ({} if feature in kernel.features else {reason: 1})
    assert (feature in caplog.text) == (feature not in kernel.features)


@pytest.mark.parametrize("queries", [1, 32])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"softcap": 9.0, "window": (127, 0)}, None),
        ({"window": (126, 0)}, "window"),
        ({"window": (500, 0), "causal": "top_left"}, "window"),
        (EXAMPLES["key_spans"], "options"),
        (EXAMPLES["q_scale by head"], "options"),
    ],
)
def test_batch_invariance_says_why_it_falls_back(queries, options, reason, launched):
    paged(queries, 64, 64, batch_invariant=True, **options)
    assert launched[-2:] == ["_attend" if reason else "_prefill", "_merge_segments"]
    assert telemetry.snapshot().fallbacks == ({reason: 1} if reason else {})


def test_options_with_no_effect_cause_no_fallback(launched):
    paged(32, 64, 64, leading_keys=2, dropout_p=0.0, dropout_seed=3, softcap=1e30)
    assert "_prefill" in launched


@pytest.mark.parametrize("layout", ["dense", "ragged", "paged"])
def test_an_option_that_no_kernel_claims_is_refused(layout, monkeypatch):
    without = {phase: each._replace(features=each.features - {"sinks"}) for phase, each in PORTABLE.items()}
    monkeypatch.setattr(chooser, "PORTABLE", without)
    monkeypatch.setattr(chooser, "KERNELS", ())
    monkeypatch.setattr("weft_attn._dispatch.planned.select", chooser.select.__wrapped__)
    batch = Batch(layout, [(1, 20)])
    with pytest.raises(NotImplementedError, match="portable kernel takes no sinks"):
        batch.run(sinks=batch.q.new_ones(batch.heads))


@pytest.mark.parametrize("queries", [1, 16, 17, 129])
@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"), [(64, 64, torch.half), (576, 512, torch.half), (64, 64, torch.float)]
)
def test_choose_config_tells_what_a_call_runs(queries, dim, value_dim, dtype, launched, monkeypatch):
    seen, launch = [], Kernel.first_launch
    monkeypatch.setattr(Kernel, "first_launch", lambda self, *rest: seen.append(self._choice) or launch(self, *rest))
    paged(queries, dim, value_dim, dtype)
    sizes = {"queries": queries, "head_dim": dim, "value_dim": value_dim, "dtype": dtype}
    config = choose_config(Workload(batch=1, keys=32, heads=16, kv_heads=1, page_size=16, **sizes), H100)
    kernel, ran, _ = seen[0]
    assert config.tier == kernel.tier
    if kernel.tier == "portable":
        assert (config.rows, config.keys, config.stages) == (ran.tiling.rows, ran.tiling.keys, ran.stages)


def backward_pass(dim=64, dtype=torch.float16, step=1, tokens=128, **options):
    q, k, v = (torch.zeros(2, n, 1, dim * step, dtype=dtype)[..., ::step].requires_grad_() for n in (tokens, 32, 32))
    weft_attn.attention(q, k, v, **options).sum().backward()
    return {reason: n for reason, n in telemetry.snapshot().fallbacks.items() if reason.startswith("backward")}


@needs_triton_3_8
@pytest.mark.parametrize("feature", sorted(EXAMPLES.keys() & BACKWARD))
def test_the_hopper_backward_gets_only_what_it_claims(feature, launched):
    claimed = feature in registry.HOPPER_BACKWARD.features
    assert backward_pass(**EXAMPLES[feature]) == ({} if claimed else {"backward_options": 1})
    assert ("_backward" in launched, "_backward_keys" in launched) == (claimed, not claimed)


@pytest.mark.parametrize(
    ("reason", "call"), [("dtype", {"dtype": torch.float32}), ("head_size", {"dim": 68}), ("layout", {"step": 2})]
)
def test_a_backward_pass_says_why_it_falls_back(reason, call, launched, caplog):
    assert backward_pass(**call) == {f"backward_{reason}": 1}
    assert "_backward_keys" in launched and "runs a backward pass on its slower portable kernel" in caplog.text


def test_a_backward_pass_of_the_portable_tier_is_no_fallback(launched, monkeypatch):
    monkeypatch.setenv("WEFT_TIER", "portable")
    assert backward_pass() == {} and "_backward_keys" in launched


@pytest.mark.parametrize("call", [{"dim": 32}, {"tokens": 8}])
def test_a_backward_pass_of_small_heads_or_short_requests_is_no_fallback(call, launched):
    assert backward_pass(**call) == {} and "_backward_keys" in launched


@needs_triton_3_8
def test_backward_passes_are_prepared_once_for_each_layout(launched, monkeypatch):
    prepared, select = [], chooser.select_backward
    monkeypatch.setattr("weft_attn._dispatch.backward.select_backward", lambda *x: prepared.append(x) or select(*x))
    for call in [{}, {"tokens": 129}, {"causal": True}, {"dtype": torch.bfloat16}] * 2:
        backward_pass(**call)
    assert (len(prepared), launched.count("_backward")) == (4, 8)


def test_a_backward_pass_that_does_not_compile_starts_again(launched, monkeypatch):
    deltas = []

    def launch(self, programs, *arguments, **options):
        if self._kernel.__name__ == "_backward":
            raise CompileError("no such name")
        if self._kernel.__name__ in ("_backward_statistics", "_backward_queries"):
            deltas.append(arguments[1].deltas.base.add_(1))

    monkeypatch.setattr(Launcher, "__call__", launch)
    monkeypatch.setattr("weft_attn._dispatch.attention._failures", {})
    assert backward_pass() == {"backward_compile_error": 1}
    assert (deltas[-1] == 1).all()


def rows(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| `")]


def test_the_docs_table_is_the_registrys():
    columns = PORTABLE["prefill"].features, *(kernel.features for kernel, *_ in HOPPER), BACKWARD
    columns = columns[0], columns[1] | registry.INVARIANT_PREFILL.features, *columns[2:]
    columns += (registry.HOPPER_BACKWARD.features,)
    listed = {feature: marks for names, *marks in rows("Options") for feature in re.findall(r"`([^`]+)`", names)}
    assert listed == {feature: ["yes" * (feature in column) for column in columns] for feature in columns[0]}


def test_the_docs_give_each_fallback_reason_in_the_registrys_words():
    listed = {reason.strip("`"): needs for reason, needs in rows("Fallback reasons")}
    kernels = *registry.KERNELS, *registry.INVARIANT_KERNELS
    needs = {each.reason_prefix + reason: text for each in kernels for reason, text in each.needs.items()}
    others = {"options", "compile_error", "mla_options", "mla_num_splits", "mla_compile_error"}
    others |= {"head512_options", "head512_compile_error"}
    others |= {"sparse_options", "sparse_compile_error", "backward_options", "backward_compile_error"}
    assert listed.keys() == needs.keys() | others
    assert all(listed[reason].replace("`", "").lower().startswith(text.lower()) for reason, text in needs.items())
