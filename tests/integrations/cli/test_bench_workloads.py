"""What `weft-attn bench` runs: its workloads, their tensors, and the hardware's limit for them."""

from dataclasses import replace

import pytest
import torch

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench import suites
from weft_attn.integrations.cli._bench.batch import Batch
from weft_attn.integrations.cli._bench.machine import Machine
from weft_attn.integrations.cli._bench.model import reshape_for
from weft_attn.integrations.cli._bench.reference import every_token, some_tokens
from weft_attn.integrations.cli._bench.timing import CAREFUL, QUICK
from weft_attn.integrations.cli._bench.workload import Branches, Workload
from weft_attn.telemetry._peaks import Peaks

from .helpers import save_config

SMALL = Workload(heads=4, kv_heads=2, head_dim=16, value_dim=16, page_size=16)


@pytest.mark.parametrize(
    ("suite", "expected"),
    [("core", (28, 6251030155264, 11516802048, 140)), ("wide", (22, 3230254658560, 12359216000, 80))],
)
def test_the_published_workloads_stay_as_they_are(suite, expected):
    works = [work for name, work in suites.STANDARD.items() if suites.suite_of(name) == suite]
    totals = len(works), sum(work.flops for work in works), sum(work.bytes for work in works)
    assert (*totals, sum(map(CAREFUL.layers, works))) == expected


@pytest.mark.parametrize(
    ("changes", "pairs", "keys", "row_bytes"),
    [
        ({"lengths": [(3, 10), (1, 7)]}, 8 + 9 + 10 + 7, 17, 64),
        ({"lengths": [(3, 10)], "window": 4}, 12, 6, 64),
        ({"lengths": [(1, 40)] * 3, "shared_prefix": 32}, 120, 32 + 3 * 8, 64),
        ({"lengths": [(1, 40)] * 3, "shared_prefix": 16, "branches": Branches(2, 16)}, 120, 16 + 2 * 16 + 3 * 8, 64),
        ({"lengths": [(3, 10), (7, 7)], "causal": False}, 30 + 49, 17, 64),
        ({"lengths": [(1, 10)], "fp8": True}, 10, 10, 32),
        ({"lengths": [(1, 10)], "head_dim": 24, "value_dim": 8, "mla": True}, 10, 10, 48),
    ],
)
def test_the_least_work(changes, pairs, keys, row_bytes):
    work = replace(SMALL, **changes)
    assert (work.flops, work.bytes) == (2 * pairs * 4 * 32, keys * 2 * row_bytes)


def test_the_limit_is_that_of_the_busier_unit():
    machine = Machine("cuda", "X", 0, Peaks(1e12, 1e14), multiplies_fp8=True)
    decode, prefill, fp8 = (suites.STANDARD[name] for name in ("decode 1x1k", "prefill 4x4k", "prefill fp8 4x4k"))
    limits = [machine.limit_microseconds(work) for work in (decode, prefill, fp8)]
    assert limits == pytest.approx([decode.bytes / 1e6, prefill.flops / 1e8, prefill.flops / 2e8])
    assert machine._replace(multiplies_fp8=False).limit_microseconds(fp8) == limits[1]
    assert machine._replace(peaks=None).limit_microseconds(decode) is None


def test_a_sweep_reads_past_the_l2_cache_at_every_size():
    works = suites.sweep(suites.SWEEP_PAGE_SIZES).values()
    assert {(1, 256, 16), (512, 128 * 1024, 64)} <= {(len(w.lengths), w.max_keys, w.page_size) for w in works}
    assert all(QUICK.layers(work) == 32 or QUICK.layers(work) * work.bytes >= 400e6 for work in works)


def test_requests_share_their_prefix_and_no_other_page():
    first, second = Batch(replace(SMALL, lengths=[(1, 64)] * 2, shared_prefix=32), 1, "cpu").table.tolist()
    assert first[:2] == second[:2]
    assert sorted(first + second[2:]) == list(range(6))


@pytest.mark.parametrize(("prefix", "branch"), [(16, 32), (24, 24)])
def test_a_branch_is_shared_by_its_group_alone(prefix, branch):
    work = replace(SMALL, lengths=[(1, 60)] * 3, shared_prefix=prefix, branches=Branches(2, branch))
    first, second, third = Batch(work, 1, "cpu").table.tolist()
    assert first[:3] == second[:3] and first[0] == third[0]
    assert sorted(first + second[3:] + third[1:]) == list(range(work.cache_shape[0]))


def test_an_encoders_tokens_see_every_key():
    batch = Batch(replace(SMALL, lengths=[(9, 9)], kv_heads=4, causal=False), 1, "cpu")
    q, k, v = (x.double().transpose(0, 1) for x in (batch.q, *(cache[0, :9] for cache in batch.caches[0])))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(0, 1)
    assert max(expected(batch).error(out).relative for expected in (some_tokens, every_token)) < 1e-5


def test_layers_are_cut_from_the_pool_without_overlap():
    pool = torch.zeros(10_000, dtype=torch.bfloat16)
    for pair in Batch(replace(SMALL, lengths=[(1, 20)]), 3, "cpu", pool).caches:
        for cache in pair:
            cache += 1
    assert (pool.max(), pool.count_nonzero()) == (1, 3 * 32 * 2 * 32)


def test_each_kind_of_layer_gets_the_suite(tmp_path):
    suite, kinds = reshape_for(save_config(tmp_path, "gpt_oss", num_hidden_layers=3), suites.FOR_A_MODEL)
    assert kinds == [
        "#1 2 layers: 64 heads of 64 on 8 KV, window of 128, sinks",
        "#2 1 layer: 64 heads of 64 on 8 KV, sinks",
    ]
    full = Workload([(1, 1024)], heads=64, head_dim=64, value_dim=64, sinks=True)
    assert (suite["#1 decode 1x1k"], suite["#2 decode 1x1k"]) == (replace(full, window=128), full)


def test_mla_decodes_on_the_latent_and_prefills_on_its_heads(tmp_path):
    suite, _ = reshape_for(save_config(tmp_path, "deepseek_v3", num_hidden_layers=1), suites.FOR_A_MODEL)
    shapes = {name.split()[0]: (w.kv_heads, w.head_dim, w.value_dim, w.mla) for name, w in suite.items()}
    latent = 1, 576, 512, True
    assert shapes == {"prefill": (128, 192, 128, False), "decode": latent, "speculative": latent}


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("bloom", "no layer of"),
        ("gpt_neo", "no layer of"),
        ("t5", "position bias"),
        ("dots3_note_text", "use --suite sparse"),  # its layers have latents of several sizes
    ],
)
def test_a_model_that_has_no_workload(family, message, tmp_path):
    with pytest.raises(CommandError, match=message):
        reshape_for(save_config(tmp_path, family), suites.FOR_A_MODEL)
