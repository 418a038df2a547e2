"""`weft-attn bench`. Unless a test needs a GPU, its workloads are tiny and its clock is scripted."""

import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from batches import DEVICE

from weft_attn.integrations.cli import _preflight
from weft_attn.integrations.cli._bench import command, implementations, machine, suites, timing
from weft_attn.integrations.cli._bench.implementations import IMPLEMENTATIONS, Implementation, Unsupported
from weft_attn.integrations.cli._bench.quantized import INT4, NVFP4, TURBOQUANT, QuantizedWorkload
from weft_attn.integrations.cli._bench.reference import every_token
from weft_attn.integrations.cli._bench.sparse import SparseWorkload
from weft_attn.integrations.cli._bench.workload import Workload
from weft_attn.integrations.cli._main import main
from weft_attn.telemetry._peaks import Peaks

from .helpers import break_kernels

TINY = Workload(heads=2, kv_heads=1, head_dim=32, value_dim=32, dtype=torch.float16)
SUITE = {
    "prefill": replace(TINY, lengths=[(20, 20)] * 2),
    "decode": replace(TINY, lengths=[(1, 70), (1, 9)], window=40, sinks=True, softcap=2.0),
}
needs_matplotlib = pytest.mark.skipif(not find_spec("matplotlib"), reason="needs matplotlib")


@pytest.fixture
def bench(capsys):
    def run(*words, status=0):
        assert main(["bench", *map(str, words)]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return run


@pytest.fixture
def tiny(monkeypatch):
    """Returns a function that puts stand-ins in the place of implementations, and sets the clock's readings."""
    gpu = machine.Machine(DEVICE, "Some GPU", 4 << 20, Peaks(1e9, 1e12), multiplies_fp8=False)
    monkeypatch.setattr(command, "find_machine", lambda: gpu)
    for suite in ("STANDARD", "ACCURACY"):
        monkeypatch.setattr(suites, suite, SUITE)

    def script(*times, **stand_ins):
        readings = cycle(times)
        monkeypatch.setattr(timing, "microseconds", lambda *_: next(readings))
        for name, variants in stand_ins.items():
            monkeypatch.setitem(IMPLEMENTATIONS, name, Implementation(lambda: None, variants))

    script(10.0)
    return script


def exact(_, batch):
    yield lambda layer: batch.out.copy_(every_token(batch).values)


def twice(_, batch):
    yield from (*exact(_, batch), *exact(_, batch))


def prefill_only(_, batch):
    if batch.work.max_queries == 1:
        raise Unsupported("has no decode")
    yield from exact(_, batch)


def skewed(_, batch):
    yield lambda layer: batch.out.copy_(every_token(batch).values * 1.02)


def raising(error):
    def variants(_, batch):
        raise error
        yield

    return variants


@pytest.fixture
def saved(tiny, bench, tmp_path):
    """Weft wins the prefill by 2 and loses the decode by half."""
    tiny(50.0, 40.0, 20.0, 10.0, 5.0, 7.0, 10.0, fa3=twice, cudnn=prefill_only, weft=exact)
    path = tmp_path / "result.json"
    path.write_text(json.dumps(bench("--peers", "fa3,cudnn", "--json")))
    return path


def test_weft_passes_and_a_broken_kernel_does_not(tiny, bench, monkeypatch):
    assert "Weft passed the check on 2 rows" in bench("--peers", "weft")
    break_kernels(monkeypatch, lambda problem: problem.scoring.softcap is not None)
    report = bench("--peers", "weft", "--json", status=1)
    prefill, decode = (row["results"]["weft"] for row in report["rows"])
    assert (report["passed"], prefill["microseconds"], decode["microseconds"]) == (False, 10, None)
    assert decode["status"] == "wrong" and "relative error" in decode["reason"]


def test_accuracy_is_near_that_of_rounding_and_a_broken_kernel_fails(tiny, bench, monkeypatch):
    for row in bench("--accuracy", "--peers", "weft", "--json")["rows"]:
        assert 1e-4 < row["rounding"]["relative"] <= row["results"]["weft"]["error"]["relative"] < 1e-3
    break_kernels(monkeypatch, lambda problem: True)
    text = bench("--accuracy", "--peers", "weft", "--only", "decode", status=1)
    assert "Rounding alone" in text and "Weft was wrong or failed on: decode." in text


@pytest.mark.parametrize("ds_mla", [False, True])
def test_the_sparse_suite_is_checked_timed_and_saved(ds_mla, tiny, bench, monkeypatch, tmp_path):
    work = SparseWorkload([(2, 128)], heads=2, top_k=16, ds_mla=ds_mla, dtype=torch.float16)
    monkeypatch.setattr(suites, "SPARSE", {"lists": work})
    words = "--suite", "sparse", "--peers", "weft"
    (row,) = (report := bench(*words, "--json"))["rows"]
    assert (row["suite"], row["share_of_limit"]) == ("sparse", pytest.approx(work.bytes / 1e9 / 10e-6))
    (path := tmp_path / "result.json").write_text(json.dumps(report))
    assert bench("--from", path, "--json") == report
    (row,) = bench(*words, "--accuracy", "--json")["rows"]
    assert 1e-4 < row["rounding"]["relative"] <= row["results"]["weft"]["error"]["relative"] < 1e-3
    break_kernels(monkeypatch, lambda problem: True)
    assert "Weft was wrong or failed on: lists." in bench(*words, status=1)


@pytest.mark.parametrize("kv_dtype", [INT4, TURBOQUANT, NVFP4])
def test_the_4bit_suite_is_checked_against_the_dequantised_cache(kv_dtype, tiny, bench, monkeypatch, tmp_path):
    work = QuantizedWorkload([(1, 40)], 2, 1, 64, 64, dtype=torch.float16, kv_dtype=kv_dtype)
    monkeypatch.setattr(suites, "FOUR_BIT", {"codes": work})
    words = "--suite", "4-Bit", "--peers", "weft", "--page-size", 16
    (row,) = (report := bench(*words, "--json"))["rows"]
    assert (row["suite"], row["share_of_limit"]) == ("4bit", pytest.approx(work.bytes / 1e9 / 10e-6))
    (path := tmp_path / "result.json").write_text(json.dumps(report))
    assert bench("--from", path, "--json") == report
    (row,) = bench(*words, "--accuracy", "--json")["rows"]
    assert 1e-4 < row["results"]["weft"]["error"]["relative"] < 2e-3
    break_kernels(monkeypatch, lambda problem: True)
    assert "Weft was wrong or failed on: codes." in bench(*words, status=1)


def test_a_token_left_unwritten_fails_even_where_a_peer_wrote_it(tiny, bench):
    def lazy(_, batch):
        def call(layer):
            batch.out[1:] = every_token(batch).values[1:]
            return batch.out

        yield call

    tiny(10.0, fa3=exact, weft=lazy)
    assert "not all written" in bench("--peers", "fa3", "--only", "prefill", status=1)


@pytest.mark.parametrize("row", [0, 9, 20])
def test_a_wrong_token_fails_in_any_part_of_a_request(row, tiny, bench):
    def careless(_, batch):
        def call(layer):
            batch.out.copy_(every_token(batch).values)[row] *= 1.1
            return batch.out

        yield call

    tiny(10.0, weft=careless)
    assert "relative error is 0.1" in bench("--peers", "weft", "--only", "prefill", status=1)


@pytest.mark.vllm
def test_vllms_triton_kernel_is_called_rightly(tiny, bench):
    tiny(10.0, weft=exact)
    rows = bench("--peers", "triton", "--json")["rows"]
    assert [row["results"]["triton"]["status"] for row in rows] == ["ok", "ok"]


def test_speed_ups_are_over_the_best_setting_of_the_best_peer(saved):
    report = json.loads(saved.read_text())
    figures = [(row["results"]["fa3"]["microseconds"], row["best_peer"], row["speed_up"]) for row in report["rows"]]
    assert figures == [(40, "cudnn", 2), (5, "fa3", 0.5)]
    assert report["rows"][0]["share_of_limit"] == pytest.approx(SUITE["prefill"].bytes / 1e9 / 10e-6)
    means = {name: (round(mean["speed_up"], 2), mean["rows"]) for name, mean in report["geometric_means"].items()}
    assert means == {"fa3": (1.41, 2), "cudnn": (2, 1), "best": (1, 2)}


def test_a_saved_result_reads_back_and_shows_as_a_table(saved, bench):
    assert bench("--from", saved, "--json") == json.loads(saved.read_text())
    lines = [" ".join(line.split()) for line in bench("--from", saved).splitlines()]
    assert {
        "Workload Weft FA3 cuDNN Speed-up Of the limit",
        "prefill 10.0 40.0 20.0 2.00 51%",
        "decode 10.0 5.0 [1] 0.50 63%",
        "Geometric mean speed-up 1.41 2.00 tie 1.00",
        "Beside the best peer, Weft wins 1 row, ties 0 (within 3%) and loses 1.",
        "[1] cuDNN: has no decode",
    } <= set(lines)


@pytest.mark.parametrize(("time", "shown"), [(10.3, "tie 1.03"), (9.7, "tie 0.97"), (10.4, "1.04"), (9.6, "0.96")])
def test_a_speed_up_within_three_percent_is_a_tie(time, shown, tiny, bench):
    tiny(time, 10.0, fa3=exact, weft=exact)
    assert f"decode 10.0 {time} {shown} " in " ".join(bench("--peers", "fa3", "--only", "decode").split())


@pytest.fixture
def two_suites(tiny, monkeypatch):
    """Weft wins both core rows, by 2 and 8, and loses the wide one by half."""
    wide = {"encoder": replace(SUITE["prefill"], causal=False)}
    monkeypatch.setattr(suites, "WIDE", wide)
    monkeypatch.setattr(suites, "STANDARD", SUITE | wide)
    tiny(20.0, 10.0, 80.0, 10.0, 5.0, 10.0, fa3=exact, weft=exact)


def test_each_suite_has_its_mean_beside_that_of_all(two_suites, bench, tmp_path):
    report = bench("--peers", "fa3", "--json")
    means = {name: part["geometric_means"]["best"] for name, part in ({"all": report} | report["suites"]).items()}
    figures = {name: (round(mean["speed_up"], 2), mean["rows"]) for name, mean in means.items()}
    assert figures == {"all": (2, 3), "core": (4, 2), "wide": (0.5, 1)}
    (path := tmp_path / "result.json").write_text(json.dumps(report))
    assert bench("--from", path, "--json") == report
    assert (
        "Geometric mean speed-up 2.00 2.00 over 3 rows 3 rows Of the core suite 4.00 4.00 over 2 rows 2 rows "
        "Of the wide suite 0.50 0.50 over 1 row 1 row"
    ) in " ".join(bench("--from", path).split())


@needs_matplotlib
def test_the_chart_has_a_panel_for_each_suite(two_suites, bench, tmp_path):
    bench("--peers", "fa3", "--page-size", 16, "--chart", tmp_path / "chart.svg")
    words = {"Core: geometric mean 4.00", "Wide: geometric mean 0.50", "encoder", "0.50", "Some GPU, pages of 16"}
    assert words <= set(texts(tmp_path / "chart.svg"))


@pytest.mark.parametrize(("suite", "names"), [("core", ["prefill", "decode"]), (" Wide", ["encoder"])])
def test_one_suite_runs_alone_in_any_page_size(suite, names, two_suites, bench):
    rows = bench("--suite", suite, "--page-size", 16, "--peers", "weft", "--json")["rows"]
    expected = [(name, suite.strip().lower(), 16) for name in names]
    assert [(row["name"], row["suite"], row["page_size"]) for row in rows] == expected


def test_a_result_of_the_first_release_opens_whole(bench):
    path = Path(__file__).with_name("bench-0.1.0.json")
    assert bench("--from", path, "--json") == json.loads(path.read_text())
    assert "Weft passed the check on 2 rows" in bench("--from", path)


@needs_matplotlib
@pytest.mark.parametrize("mode", ["speed", "sweep"])
def test_text_from_a_file_stays_text(mode, saved, bench, tmp_path):
    text, spelled = "\x1b\0\n\ud800\uffff\u202e [red] $^$ <a&", r"\x1b\x00\n\ud800\uffff\u202e [red] $^$ <a&"
    report = json.loads(saved.read_text()) | {"mode": mode, "device": text, "model": text, "layers": [text]}
    report["rows"][0]["name"] = report["rows"][1]["results"]["cudnn"]["reason"] = report["absent"]["triton"] = text
    saved.write_text(json.dumps(report))
    assert bench("--from", saved, "--chart", tmp_path / "chart.svg").count(spelled) == 6
    assert "".join(texts(tmp_path / "chart.svg")).count(spelled) == 4


def test_each_peer_without_a_time_is_named_with_the_reason(tiny, bench, monkeypatch):
    def half_right(_, batch):
        yield from (*skewed(_, batch), *exact(_, batch))

    tiny(10.0, 1.0, fa3=skewed, triton=raising(KeyError("[red]")), flashmla=half_right, weft=exact)
    tiny(10.0, cudnn=raising(torch.OutOfMemoryError()))
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    text = bench()
    for words in (
        "FA3: a token's relative error is 0.02, past 0.01",
        "vLLM Triton: KeyError: '[red]'",
        "FlashMLA: in another of its settings, a token's",
        "FlashInfer did not run: flashinfer is not installed",
        "cuDNN: does not fit",
    ):
        assert words in text


def test_a_peer_that_is_not_for_this_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: False)
    assert implementations.load(["cudnn"]) == ({}, {"cudnn": "this build of torch has no cuDNN"})


def test_weft_must_be_right_in_each_of_its_settings(tiny, bench):
    tiny(10.0, weft=lambda _, batch: (*exact(_, batch), *skewed(_, batch)))
    assert "Weft was wrong or failed on: prefill, decode." in bench("--peers", "weft", status=1)


def test_an_error_in_weft_fails_the_run(tiny, bench):
    tiny(10.0, weft=raising(ValueError("no such tile")))
    assert "Weft: ValueError: no such tile" in bench("--peers", "weft", status=1)


@needs_matplotlib
def test_a_sweep_skips_what_does_not_fit_and_draws_a_grid(tiny, bench, tmp_path):
    tiny(15.0, 10.0, fa3=exact, weft=exact)
    chart = tmp_path / "sweep.svg"
    text = bench("--sweep", "--peers", "fa3", "--only", "decode 1x256", status=2)
    assert "no workload fits" in text
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "QUICK", timing.QUICK._replace(replay_bytes=1))
        report = bench("--sweep", "--peers", "fa3", "--only", "decode (1|4)x256", "--chart", chart, "--json")
    cells = [(row["requests"], row["page_size"], row["speed_up"], bool(row["skipped"])) for row in report["rows"]]
    assert cells == [(1, 16, 1.5, False), (4, 16, None, True), (1, 64, 1.5, False), (4, 64, None, True)]
    assert {"Pages of 16", "Pages of 64", "1.50"} <= set(texts(chart))


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


@needs_matplotlib
def test_a_chart_of_a_saved_result_shows_the_loss_too(saved, bench, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "find_machine", None)
    for name in ("chart.svg", "chart.PNG"):
        bench("--from", saved, "--chart", tmp_path / name)
    assert {"prefill", "2.00", "decode", "0.50", "Peers: FA3, cuDNN"} <= set(texts(tmp_path / "chart.svg"))
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


@needs_matplotlib
def test_a_chart_that_fails_does_not_lose_the_result(saved, bench, tmp_path):
    (folder := tmp_path / "taken.svg").mkdir()
    assert "cannot write" in bench("--from", saved, "--chart", folder, status=2)
    report = bench("--peers", "weft", "--chart", tmp_path / "chart.svg", "--json", status=2)
    assert (report["passed"], len(report["rows"])) == (False, 2) and "no speed-up to draw" in report["message"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "bench needs a GPU"),
        (["--peers", "fa3,fa9"], "there is no peer 'fa9'"),
        (["--only", "nothing"], "matches no workload. They are: prefill 16x1k, "),
        (["--suite", "core", "--only", "encoder"], "matches no core workload"),
        (["--suite", "wide", "--sweep"], "--sweep has workloads of its own, so it takes no --suite"),
        (["--suite", "wide", "--accuracy"], "--accuracy has workloads of its own"),
        (["--suite", "sparse", "--peers", "cudnn"], "no peer 'cudnn' in the sparse suite: --peers takes fa3, flashmla"),
        (["--suite", "4bit", "--peers", "fa3"], "no peer 'fa3' in the 4bit suite: --peers takes triton, turboquant"),
        (["--suite", "4bit", "--page-size", "24"], "needs a --page-size that is a multiple of 16"),
        (["--suite", "sparse", "--accuracy", "--model", "."], "--model has workloads of its own"),
        (["--suite", "wide", "--model", "."], "--model has workloads of its own"),
        (["--from", "nothing.json", "--suite", "wide"], "takes no --suite"),
        (["--model", "./nowhere"], "there is no folder ./nowhere"),
        (["--model", "."], "cannot load ."),
        (["--chart", "chart.pdf"], "ends in .svg or .png"),
        (["--chart", "nowhere/chart.svg"], "there is no folder nowhere"),
        (["--chart", "chart.svg"], "needs matplotlib: install Weft with its extra, pip install '.[bench]'"),
        (["--chart", "chart.svg", "--accuracy"], "--accuracy measures none"),
        (["--from", "nothing.json"], "cannot read nothing.json"),
        (["--from", "nothing.json", "--page-size", "16"], "takes no --page-size"),
    ],
)
def test_mistakes(words, message, bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "has_gpu", lambda: False)
    monkeypatch.setattr(_preflight, "find_spec", lambda name: None if name == "matplotlib" else find_spec(name))
    assert message in bench(*words, "--json", status=2)["message"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"passed"', "Workload", "Expecting value"),
        ('"mode"', '"mood"', "mode is missing"),
        ('"microseconds": 5.0', '"microseconds": "5"', "microseconds is missing, or of the wrong kind"),
        ('"microseconds": 5.0', '"microseconds": -5', "not a positive number"),
        ('"microseconds": 5.0', '"microseconds": 0', "not a positive number"),
        ('"microseconds": 5.0', '"microseconds": NaN', "not a positive number"),
        ('"microseconds": 5.0', '"microseconds": 5e-324', "not a positive number"),
        ('"microseconds": 5.0', '"microseconds": 1e308', "too large"),
        ('"microseconds": 5.0', '"microseconds": true', "of the wrong kind"),
        ('"microseconds": 5.0', '"microseconds": null', "lacks one"),
        pytest.param('"microseconds": 5.0', f'"microseconds": {10**400}', "too large", id="huge time"),
        pytest.param('"max_keys": 70', f'"max_keys": {10**400}', "too large", id="huge size"),
        pytest.param('{"passed"', "[" * 200_000, "recursion", id="nested"),
        ('"limit_microseconds": ', '"limit_microseconds": -', "not a positive number"),
        ('"status": "ok"', '"status": "wrong"', "does not go with its status"),
        ('"skipped": null', '"skipped": "is big"', "was skipped, but has results"),
        ('"rows": [', '"rows": [], "others": [', "has no rows"),
        ('"suite": "core"', '"suite": "deep"', "suite is missing, or of the wrong kind"),
        ('"suite": "core", "best_peer": "fa3"', '"best_peer": "fa3"', "only some of its rows have a suite"),
        ('"weft": {', '"triton": {', "no result of Weft's"),
        ('"fa3": {', '"fa9": {', "no implementation fa9"),
    ],
)
def test_a_file_that_is_no_result(old, new, message, saved, bench):
    saved.write_text(saved.read_text().replace(old, new))
    assert message in bench("--from", saved, status=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "words", [("--only", "prefill 16x1k|decode 1x1k"), ("--sweep", "--only", "decode 12x3000 page 64")]
)
def test_times_on_a_gpu_are_within_its_limit(words, bench):
    for row in bench(*words, "--peers", "cudnn", "--json")["rows"]:
        assert row["results"]["weft"]["microseconds"] > (row["limit_microseconds"] or 1)
        assert row["results"]["cudnn"]["status"] == ("ok" if "prefill" in row["name"] else "skipped")


@pytest.mark.gpu
def test_errors_on_a_gpu_are_near_that_of_rounding(bench):
    for row in bench("--accuracy", "--only", "(prefill 4x1k|decode ragged 32)$", "--peers", "weft", "--json")["rows"]:
        assert 1 <= row["results"]["weft"]["error"]["relative"] / row["rounding"]["relative"] < 2
