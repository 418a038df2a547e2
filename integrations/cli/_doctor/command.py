"""Runs the command, and shows its result."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._doctor import installation
from weft_attn.integrations.cli._doctor.finding import Finding
from weft_attn.integrations.cli._output import one_line, plain_console, plural, print_json, printable
from weft_attn.integrations.cli._preflight import check_model, require

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if there is no problem, and 1 if there is."""
    frameworks = _choose_frameworks(arguments)
    console, report = plain_console(), {}
    for section, findings in _examine(arguments.model, frameworks, arguments.flags):
        report[section] = findings
        if findings and not arguments.json:
            _show(console, section, findings)

    problems = sum(map(_count_problems, report.values()))
    if arguments.json:
        sections = {section.lower(): list(map(asdict, findings)) for section, findings in report.items()}
        print_json({"passed": not problems, **sections})
    elif problems:
        console.print(f"Found {plural(problems, 'problem')}.", style="bold red")
    else:
        console.print("Found no problem.", style="bold green")
    return 1 if problems else 0


def _choose_frameworks(arguments: argparse.Namespace) -> list[str]:
    """Those to ask about the model."""
    if arguments.model is None:
        if arguments.host or arguments.flags:
            raise CommandError("--host and vLLM's flags say how a model is served, so they need a MODEL")
        return []
    check_model(arguments.model)
    if arguments.flags and arguments.host == "transformers":
        raise CommandError("the flags after -- are for vLLM, but --host is transformers")
    if arguments.host:
        require(arguments.host, f"--host {arguments.host}")
        return [arguments.host]
    require(*(("vllm", "reading vLLM's flags") if arguments.flags else ("transformers", "reading a model")))
    return [framework for framework in ("transformers", "vllm") if find_spec(framework)]


def _examine(model: str | None, frameworks: list[str], flags: list[str]) -> Iterator[tuple[str, list[Finding]]]:
    """Kernels come before frameworks, which import Triton: by then its interpreter must be on, if it is needed."""
    yield "Versions", _collect("Versions", installation.versions)
    yield "Settings", (settings := _collect("Settings", installation.settings))
    yield "Devices", _collect("GPU", installation.gpus)
    if _count_problems(settings):
        yield "Kernels", [Finding("note", "Not checked", "nor are the frameworks, until the settings are right")]
        return
    yield "Kernels", _collect("Self-check", _self_check)
    in_transformers = _collect("transformers", installation.transformers_integration)
    yield "Hosts", in_transformers + _collect("vLLM", installation.vllm_integration)
    if model is not None:
        yield "Model", [found for name in frameworks for found in _collect(name, partial(_model, model, name, flags))]


def _self_check() -> Iterable[Finding]:
    from weft_attn.integrations.cli._device import choose_device

    try:
        device = choose_device()
    except CommandError as error:
        detail, _, remedy = str(error).partition(": ")
        return [Finding("note", "Not checked", detail, remedy)]
    from weft_attn.integrations.cli._doctor.self_check import self_check

    return self_check(device)


def _model(model: str, framework: str, flags: list[str]) -> Iterable[Finding]:
    if framework == "vllm":
        from weft_attn.integrations.cli._doctor.model_in_vllm import model_in_vllm

        return model_in_vllm(model, flags)
    from weft_attn.integrations.cli._doctor.model_in_transformers import model_in_transformers

    return model_in_transformers(model)


def _collect(subject: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A broken installation can fail anywhere and with any error, and that is a finding too."""
    findings: list[Finding] = []
    try:
        with redirect_stdout(sys.stderr):  # where vLLM logs
            findings.extend(check())
    except CommandError:
        raise
    except Exception as error:
        remedy = "Mend any problem above, and install the package that failed again. Triton also needs a C compiler."
        findings.append(Finding("problem", subject, f"{type(error).__name__}: {one_line(error)}", remedy))
    return findings


def _count_problems(findings: list[Finding]) -> int:
    return sum(finding.status == "problem" for finding in findings)


def _show(console: Console, section: str, findings: list[Finding]) -> None:
    table = Table.grid(Column(width=7), Column(min_width=12, no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for finding in findings:
        text = finding.detail + (f"\nRemedy: {finding.remedy}" if finding.remedy else "")
        table.add_row(Text(finding.status, _STYLES[finding.status]), printable(finding.subject), printable(text))
    console.print(section, style="bold")
    console.print(table, "", soft_wrap=False)
