"""How the commands speak to the user."""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from weft_attn.integrations._errors import CommandError

# Controls but for tab and line feed, separators, changes of direction, surrogates, and two that are no characters.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def plain_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup into what it prints."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with the characters spelled out that would steer a terminal, or that UTF-8 or XML cannot hold."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def label(text: str) -> str:
    """`text` for one line of a table or a chart."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe_layers(count: int, layer: Any, window: int | None, traits: dict[str, Any], where: str = "") -> str:
    """`layer` has the sizes of its heads. Only the `traits` that hold are named."""
    traits = {f"values of {layer.value_dim}": layer.value_dim != layer.head_dim, f"window of {window}": window} | traits
    heads = f"{plural(count, 'layer')}: {layer.heads} heads of {layer.head_dim} on {layer.kv_heads} KV{where}"
    return ", ".join([heads, *(trait for trait, holds in traits.items() if holds)])


def figures_table(names: Sequence[str], figures: Iterable[str], title: str | None = None) -> Table:
    columns = (Column(header, justify="right") for header in figures)
    return Table(*names, *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)


def print_error(error: CommandError) -> None:
    plain_console(stderr=True).print(f"weft-attn: error: {printable(str(error))}")


def one_line(error: BaseException) -> str:
    return textwrap.shorten(str(error), 500, placeholder=" ...")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def print_json(report: dict[str, object]) -> None:
    """Numbers that are not finite, which JSON lacks, become null."""
    print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))
