"""Shows a report as text."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from weft_attn.integrations.cli._bench.report import TIE, TITLES, Error, Report, Result, Row, standing
from weft_attn.integrations.cli._output import figures_table, label, plain_console, plural

_WIDTH = 200  # a narrow terminal then wraps the lines, where rich would cut the figures short
_Notes = dict[str, int]  # the number of each


def show(report: Report) -> None:
    console = plain_console()
    console.width = _WIDTH
    notes: _Notes = {}
    for line in _heading(report):
        console.print(label(line))
    console.print(_table(report, notes))
    for line in (*(f"[{number}] {note}" for note, number in notes.items()), *_omissions(report)):
        console.print(label(line))
    if standings := Counter(standing(row.speed_up) for row in report.rows if row.speed_up):
        wins, ties, losses = plural(standings["win"], "row"), standings["tie"], standings["loss"]
        console.print(f"Beside the best peer, Weft wins {wins}, ties {ties} (within {TIE:.0%}) and loses {losses}.")
    if failed := [row.name for row in report.rows if not row.passed]:
        console.print(label(f"Weft was wrong or failed on: {', '.join(failed)}."), style="bold red")
    elif checked := sum(row.results["weft"].status == "ok" for row in report.rows if row.results):
        console.print(f"Weft passed the check on {plural(checked, 'row')}.", style="bold green")


def summary(row: Row) -> str:
    """One line, for the progress of a run."""
    ran = [(name, result) for name, result in reversed(row.results.items()) if result.status != "skipped"]
    unit = " µs" if row.times else ""
    figures = (f"{TITLES[name]} {_figure(result)}{unit * bool(result.microseconds)}" for name, result in ran)
    return row.skipped or ", ".join(figures)


def _heading(report: Report) -> Iterator[str]:
    yield f"{report.device}; " + ", ".join(f"{name} {value}" for name, value in report.software.items())
    if report.model:
        yield f"The shapes of {report.model}:"
        yield from (f"  {kind}" for kind in report.layers)
    if report.mode == "accuracy":
        yield "Error against float64: relative root mean square / largest in any element"
    else:
        pages = f" in pages of {report.page_size}" if report.page_size else ""
        yield f"Microseconds for each call{pages}, and Weft's speed-up over the best peer"


def _table(report: Report, notes: _Notes) -> Table:
    names, timed = report.implementations, report.mode != "accuracy"
    headers = [TITLES[name] for name in names] + (["Speed-up", "Of the limit"] if timed else ["Rounding alone"])
    table = figures_table(["Workload"], headers)
    for row in report.rows:
        if not row.skipped:
            cells = [_cell(name, row.results.get(name), notes) for name in names]
            table.add_row(Text(label(row.name)), *cells, *(_verdict(row) if timed else [_error(row.rounding)]))
    if report.geometric_means:
        table.add_row()
        _add_means(table, "Geometric mean speed-up", report, names)
    if len(report.suites) > 1:
        for suite, part in report.suites.items():
            _add_means(table, f"Of the {suite} suite", part, names)
    return table


def _add_means(table: Table, title: str, report: Report, names: list[str]) -> None:
    if means := report.geometric_means:
        columns = [means.get(name) for name in (*names, "best")]
        table.add_row(title, *(_speed_up(mean.speed_up) if mean else "" for mean in columns), style="bold")
        table.add_row("  over", *(plural(mean.rows, "row") if mean else "" for mean in columns))


def _cell(name: str, result: Result | None, notes: _Notes) -> Text:
    if result is None:
        return Text()
    words = [] if result.status == "skipped" else [_figure(result)]
    if result.reason:
        words.append(f"[{notes.setdefault(f'{TITLES[name]}: {result.reason}', len(notes) + 1)}]")
    return Text(" ".join(words), {"ok": "", "skipped": "dim"}.get(result.status, "red"))


def _figure(result: Result) -> str:
    if result.error:
        return _error(result.error) + " wrong" * (result.status == "wrong")
    return f"{result.microseconds:,.1f}" if result.microseconds else result.status


def _error(error: Error | None) -> str:
    return f"{error.relative:.2e} / {error.largest:.1e}" if error else ""


def _verdict(row: Row) -> list[Text]:
    speed_up, share = row.speed_up, row.share_of_limit
    return [
        Text(_speed_up(speed_up), "yellow" if standing(speed_up) == "loss" else "") if speed_up else Text(),
        Text(f"{share:.0%}" if share else ""),
    ]


def _speed_up(speed_up: float) -> str:
    return "tie " * (standing(speed_up) == "tie") + f"{speed_up:.2f}"


def _omissions(report: Report) -> Iterator[str]:
    for name, reason in report.absent.items():
        yield f"{TITLES[name]} did not run: {reason}"
    skipped = defaultdict(list)
    for row in report.rows:
        if row.skipped:
            skipped[row.skipped].append(row.name)
    for reason, names in skipped.items():
        yield f"Skipped what {reason}: {', '.join(names)}"
    if report.mode != "accuracy" and not any(row.limit_microseconds for row in report.rows):
        yield "Weft has no data-sheet figures for this GPU, so the share of its limit is unknown."
