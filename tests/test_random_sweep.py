"""The points of `benchmarks/random_sweep.py`, and what it prints from a scripted clock."""

import importlib.util
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from batches import DEVICE

from weft_attn.integrations.cli._bench import command, timing
from weft_attn.integrations.cli._bench.implementations import IMPLEMENTATIONS, Implementation, Unsupported
from weft_attn.integrations.cli._bench.machine import Machine
from weft_attn.integrations.cli._bench.reference import every_token
from weft_attn.integrations.cli._bench.saved import read_report
from weft_attn.integrations.cli._bench.workload import Workload

spec = importlib.util.spec_from_file_location("random_sweep", Path(__file__).parents[1] / "benchmarks/random_sweep.py")
script = importlib.util.module_from_spec(spec)
spec.loader.exec_module(script)


def test_a_point_follows_from_its_seed_and_number():
    assert script.point(1, 7) == script.point(1, 7)
    assert script.point(2, 7)[1] != script.point(1, 7)[1] != script.point(1, 8)[1]


def test_points_are_possible_and_reach_every_choice():
    names, works = zip(*(script.point(0, number) for number in range(200)), strict=True)
    for work in works:
        assert all(1 <= queries <= keys for queries, keys in work.lengths)
        assert work.bytes <= 3e9 and work.flops <= 3e12 and work.heads <= 128 and work.heads % work.kv_heads == 0
    assert {(work.head_dim, work.value_dim) for work in works} == set(script.HEAD_SIZES)
    assert {work.page_size for work in works} == set(script.PAGE_SIZES)
    assert {work.input_dtype for work in works} == {torch.bfloat16, torch.float16, torch.float8_e4m3fn}
    assert {name.split()[1] for name in names} == {f"{mix.__name__}:" for mix in script.MIXES}


@pytest.fixture
def tiny(monkeypatch):
    """Point N has N + 1 requests. The peer takes up to three, in 10, 30 and 5 µs, and Weft always needs 10."""
    shape = Workload(heads=2, kv_heads=1, head_dim=32, value_dim=32, dtype=torch.float16)
    readings = iter([10.0, 10.0, 30.0, 10.0, 5.0, 10.0, 10.0])

    def peer(_, batch):
        if len(batch.work.lengths) > 3:
            raise Unsupported("takes three requests")
        yield lambda layer: every_token(batch).values

    monkeypatch.setattr(script, "point", lambda _, n: (f"#{n}", replace(shape, lengths=[(1, 20)] * (n + 1))))
    monkeypatch.setattr(command, "find_machine", lambda: Machine(DEVICE, "Some GPU", 4 << 20, None, False))
    monkeypatch.setattr(timing, "microseconds", lambda *_: next(readings))
    monkeypatch.setitem(IMPLEMENTATIONS, "fa3", Implementation(lambda: None, peer))


def test_the_worst_points_come_first_and_none_is_lost(tiny, capsys, tmp_path):
    assert script.main(["--points=4", "--worst=2", "--peers", "FA3", f"--json={tmp_path / 'all.json'}"]) == 0
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| #2 | 10.0 | FA3 | 5.0 | 0.50 |",
        "| #0 | 10.0 | FA3 | 10.0 | 1.00 |",
        "",
        "The geometric mean is 1.14, over 3 of 4 points.",
        "No speed-up for #3: no peer ran",
    ]
    assert [row.speed_up for row in read_report(tmp_path / "all.json").rows] == [1, 3, 0.5, None]


def test_a_wrong_result_fails_the_sweep(tiny, monkeypatch, capsys):
    zeros = Implementation(lambda: None, lambda _, batch: iter([lambda layer: batch.out.zero_()]))
    monkeypatch.setitem(IMPLEMENTATIONS, "weft", zeros)
    assert script.main(["--only", "1", "--peers", "fa3"]) == 1
    assert "No speed-up for #1: Weft's result is 'wrong': a token's relative error is 1" in capsys.readouterr().out
