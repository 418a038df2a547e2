"""Draws a report's speed-ups. The ground is transparent and the colours are mid-tones, for light and dark pages."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench.report import TITLES, Report, Row, standing
from weft_attn.integrations.cli._bench.suites import spell_length
from weft_attn.integrations.cli._output import label

_INK = "#757d87"
_COLOURS = {"win": "#2f81f7", "tie": _INK, "loss": "#e0702b"}
_FULL_COLOUR = 1.5  # the speed-up, or its inverse, from which a sweep's cell is as strong as it gets
_FINE_TICKS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4)
_COARSE_TICKS = (1 / 16, 1 / 8, 0.25, 0.5, 1, 2, 4, 8, 16)
_STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "weft",  # the same report gives the same file
    "text.parse_math": False,
    "text.usetex": False,
    "axes.titlesize": 9,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
    **dict.fromkeys((f"axes.spines.{side}" for side in ("left", "right", "top", "bottom")), False),
}


def draw(report: Report, path: Path) -> None:
    means = report.geometric_means
    if "best" not in means:
        raise CommandError("there is no speed-up to draw: no row has a time of both Weft and a peer")
    best = means.pop("best")
    rival = TITLES[next(iter(means))] if len(means) == 1 else "the best peer"
    pages = f"pages of {report.page_size}" if report.page_size else None
    title = [
        f"Weft's speed-up over {rival}: geometric mean {best.speed_up:.2f}",
        ", ".join(filter(None, (report.device, report.model, pages))),
        *report.layers,
    ]
    if len(means) > 1:
        title.insert(2, "Peers: " + ", ".join(TITLES[name] for name in means))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(layout="constrained")
        (_grids if report.mode == "sweep" else _bar_charts)(figure, report)
        figure.set_figheight(figure.get_figheight() + 0.18 * len(title))
        figure.suptitle("\n".join(map(label, title)), fontsize=10)
        try:
            metadata = {"Date": None} if path.suffix.lower() == ".svg" else None
            figure.savefig(path, transparent=True, dpi=160, metadata=metadata)
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror}") from error
        except (ValueError, MemoryError) as error:  # a picture has a largest size
            raise CommandError(f"cannot draw {path}: {error}") from error


def _tint(speed_up: float) -> list[float]:
    """Opaque and pale, so that black figures show on it whatever the page's colour."""
    strength = 0.15 + 0.6 * min(1, abs(math.log(speed_up, _FULL_COLOUR)))
    return [1 - strength * (1 - channel) for channel in to_rgb(_COLOURS[standing(speed_up)])]


def _bar_charts(figure: Figure, report: Report) -> None:
    """The suites side by side on one scale. It is logarithmic, so half the speed is as long a bar as twice."""
    panels = {_suite_title(name, part): part.rows for name, part in report.suites.items()}
    if len(panels) < 2:
        panels = {"": report.rows}
    lines = max(map(len, panels.values()))
    figure.set_size_inches(4 + 3 * len(panels), 0.4 + 0.2 * (lines + len(panels)))
    ends = [math.log2(row.speed_up or 1) for row in report.rows]
    low, high = min(0, *ends), max(0, *ends)
    margin = (0.08 + 0.06 * len(panels)) * max(high - low, 0.5)  # room for the figures at the bars' ends
    ticks = _COARSE_TICKS if (high - low) * len(panels) > 2.5 else _FINE_TICKS
    for place, (title, rows) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place, title=title)
        _bars(axes, rows)
        axes.set_xticks([math.log2(tick) for tick in ticks], [f"{tick:g}" for tick in ticks])
        axes.set(xlim=(low - margin, high + margin), ylim=(lines - 0.4, -0.6))
    figure.supxlabel("The peer's time over Weft's: above 1, Weft is faster. Grey is a tie", fontsize=9)


def _suite_title(name: str, suite: Report) -> str:
    best = suite.geometric_means.get("best")
    return name.capitalize() + (f": geometric mean {best.speed_up:.2f}" if best else "")


def _bars(axes: Axes, rows: list[Row]) -> None:
    for place, row in enumerate(rows):
        end = math.log2(row.speed_up or 1)
        if row.speed_up:
            axes.barh(place, end, height=0.68, color=_COLOURS[standing(row.speed_up)])
        figures = f"{row.speed_up:.2f}" if row.speed_up else _why_none(row)
        offset, side = (-3, "right") if end < 0 else (3, "left")
        text = axes.annotate(figures, (end, place), (offset, 0), textcoords="offset points")
        text.set(ha=side, va="center_baseline")
        if standing(row.speed_up or 1) == "loss":  # the bar of a small one is too short to show its colour
            text.set_color(_COLOURS["loss"])
    axes.set_yticks(range(len(rows)), [label(row.name) for row in rows])
    axes.set_axisbelow(True)
    axes.grid(axis="x", color=_INK, alpha=0.18)
    axes.axvline(0, color=_INK, linewidth=0.8)


def _why_none(row: Row) -> str:
    status = "skipped" if row.skipped else row.results["weft"].status
    return {"ok": "no peer", "skipped": "too big"}.get(status, status)


def _grids(figure: Figure, report: Report) -> None:
    """A grid of requests by keys for each page size, and for each kind of a model's layers."""
    panels = defaultdict(list)
    for row in report.rows:
        kind, _, _ = row.name.partition("decode")
        panels[label(f"{kind}Pages of {row.page_size}")].append(row)
    columns = min(2, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure.set_size_inches(max(6, 4.4 * columns), 3 * lines)
    for place, (title, cells) in enumerate(panels.items(), 1):
        _grid(figure.add_subplot(lines, columns, place, title=title, xlabel="Keys", ylabel="Requests"), cells)


def _grid(axes: Axes, rows: list[Row]) -> None:
    requests, keys = sorted({row.requests for row in rows}), sorted({row.max_keys for row in rows})
    for row in rows:
        x, y = keys.index(row.max_keys), requests.index(row.requests)
        if row.speed_up:
            axes.add_patch(Rectangle((x - 0.47, y - 0.45), 0.94, 0.9, facecolor=_tint(row.speed_up)))
            axes.text(x, y, f"{row.speed_up:.2f}", ha="center", va="center_baseline", fontsize=8, color="black")
        else:
            axes.text(x, y, _why_none(row), ha="center", va="center_baseline", fontsize=7)
    axes.set_xticks(range(len(keys)), list(map(spell_length, keys)), fontsize=8)
    axes.set_yticks(range(len(requests)), list(map(str, requests)), fontsize=8)
    axes.set(xlim=(-0.5, len(keys) - 0.5), ylim=(len(requests) - 0.5, -0.5))
