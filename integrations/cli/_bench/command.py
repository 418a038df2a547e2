"""From the command line to a report, and from the report to the user."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench import implementations, suites
from weft_attn.integrations.cli._bench.machine import find_machine, software
from weft_attn.integrations.cli._bench.quantized import MULTIPLE
from weft_attn.integrations.cli._bench.report import Mode, Report, SuiteName
from weft_attn.integrations.cli._bench.runner import Runner
from weft_attn.integrations.cli._bench.saved import read_report, to_json
from weft_attn.integrations.cli._bench.table import show, summary
from weft_attn.integrations.cli._output import plain_console, print_error, print_json, printable
from weft_attn.integrations.cli._preflight import check_model, check_settings, require


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if each of Weft's results is right, and 1 if not. What was measured is shown whatever happens next."""
    if arguments.chart:
        _check_chart(arguments.chart, arguments.accuracy)
    with redirect_stdout(sys.stderr):  # where vLLM logs
        report = _read(arguments) if arguments.saved else _measure(arguments)
    if not arguments.json:
        show(report)
    status, outcome = 0 if report.passed else 1, {}
    try:
        if all(row.skipped or row.results["weft"].status == "skipped" for row in report.rows):
            raise CommandError("no workload fits in the GPU's free memory")
        if arguments.chart:
            from weft_attn.integrations.cli._bench.chart import draw

            draw(report, arguments.chart)
    except CommandError as error:
        print_error(error)
        status, outcome = status or 2, {"passed": False, "message": str(error)}
    if arguments.json:
        print_json(to_json(report) | outcome)
    return status


def _check_chart(path: Path, of_accuracy: bool) -> None:
    if of_accuracy:
        raise CommandError("--chart draws speed-ups, and --accuracy measures none")
    if path.suffix.lower() not in (".svg", ".png"):
        raise CommandError(f"--chart needs a name that ends in .svg or .png; got {path}")
    if not path.parent.is_dir():
        raise CommandError(f"there is no folder {path.parent}")
    require("matplotlib", "--chart", extra="bench")


def _read(arguments: argparse.Namespace) -> Report:
    for option in ("model", "suite", "only", "peers", "page_size"):
        if getattr(arguments, option) is not None:
            raise CommandError(f"--from shows a saved result as it is, so it takes no --{option.replace('_', '-')}")
    return read_report(arguments.saved)


def _measure(arguments: argparse.Namespace) -> Report:
    mode: Mode = "sweep" if arguments.sweep else "accuracy" if arguments.accuracy else "speed"
    standard = mode == "speed" and not arguments.model
    if arguments.suite and (arguments.model or mode == "sweep"):
        raise CommandError(f"--{'model' if arguments.model else mode} has workloads of its own, so it takes no --suite")
    if arguments.suite and mode == "accuracy" and arguments.suite not in ("sparse", "4bit"):
        raise CommandError("--accuracy has workloads of its own, so it takes no --suite but sparse or 4bit")
    if arguments.suite == "4bit" and arguments.page_size and arguments.page_size % MULTIPLE:
        raise CommandError(f"a 4-bit cache needs a --page-size that is a multiple of {MULTIPLE}")
    names = _choose_implementations(arguments.peers, arguments.suite)
    check_settings()
    suite, layers = _choose_suite(mode, arguments)
    report = measure(mode, suite, names, arguments.suite)
    rows = [replace(row, suite=suites.suite_of(row.name)) for row in report.rows] if standard else report.rows
    return replace(report, model=arguments.model, layers=layers, rows=rows)


def measure(mode: Mode, suite: suites.Suite, names: list[str], suite_name: SuiteName | None = None) -> Report:
    """Take the named implementations through a suite, and show the progress on stderr."""
    machine, console = find_machine(), plain_console(stderr=True)
    console.print(f"Loading {', '.join(names)}")
    present, absent = implementations.load(names, suite_name)
    if "flashinfer" in present:
        console.print("FlashInfer builds its kernels at their first use, which can take minutes")
    rows, measured = [], Runner(mode, machine, present).rows(suite)
    for number, name in enumerate(suite, 1):
        console.print(f"[{number}/{len(suite)}] {name}: ", end="")
        rows.append(next(measured))
        console.print(printable(summary(rows[-1])))
    return Report(mode, machine.name, software(), None, [], absent, rows)


def _choose_implementations(peers: list[str] | None, suite: SuiteName | None) -> list[str]:
    known = list(implementations.available(suite))
    wanted = set(known) if peers is None else {*peers, "weft"}
    if unknown := wanted.difference(known):
        where = f" in the {suite} suite" if suite else ""
        raise CommandError(f"there is no peer {min(unknown)!r}{where}: --peers takes {', '.join(known)}")
    return [name for name in known if name in wanted]


def _choose_suite(mode: Mode, arguments: argparse.Namespace) -> tuple[suites.Suite, list[str]]:
    """The workloads, and the kinds of the model's layers if there is one."""
    model, page_size = arguments.model, arguments.page_size
    if mode == "sweep":
        suite = suites.sweep((page_size,) if page_size else suites.SWEEP_PAGE_SIZES)
    else:
        if arguments.suite == "sparse":
            suite = suites.SPARSE
        elif arguments.suite == "4bit":
            suite = suites.FOUR_BIT
        elif mode == "accuracy":
            suite = suites.ACCURACY_FOR_A_MODEL if model else suites.ACCURACY
        else:
            suite = suites.FOR_A_MODEL if model else suites.STANDARD
        suite = {name: replace(work, page_size=page_size or work.page_size) for name, work in suite.items()}
    if arguments.suite:
        suite = {name: work for name, work in suite.items() if suites.suite_of(name) == arguments.suite}
    layers: list[str] = []
    if model:
        require("transformers", "reading a model")
        check_model(model)
        from weft_attn.integrations.cli._bench.model import reshape_for

        suite, layers = reshape_for(model, suite)
    chosen = {name: work for name, work in suite.items() if not arguments.only or arguments.only.search(name)}
    if not chosen:
        workload = f"{arguments.suite} workload" if arguments.suite else "workload"
        raise CommandError(f"--only {arguments.only.pattern!r} matches no {workload}. They are: {', '.join(suite)}")
    return chosen, layers
