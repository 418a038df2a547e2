"""Shows the telemetry's latencies as a table."""

from typing import NamedTuple

from rich import box
from rich.table import Column, Table

from weft_attn.integrations.cli._output import duration
from weft_attn.telemetry import Snapshot


class Latency(NamedTuple):
    kernel: str
    tier: str
    launches: int
    seconds: float  # of all launches together


def latencies(snapshot: Snapshot) -> list[Latency]:
    """One for each kernel and tier that ran, the costliest first."""
    rows = (Latency(*series, histogram.count, histogram.seconds) for series, histogram in snapshot.latencies.items())
    return sorted(rows, key=lambda row: -row.seconds)


def latency_table(rows: list[Latency], title: str) -> Table:
    figures = (Column(name, justify="right") for name in ("Launches", "Mean", "Total"))
    table = Table("Kernel", "Tier", *figures, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for kernel, tier, launches, seconds in rows:
        table.add_row(kernel, tier, f"{launches:,}", duration(seconds / launches), duration(seconds))
    return table
