"""How the commands speak to the user."""

import json
import textwrap
import unicodedata

from rich.console import Console


class CommandError(Exception):
    """A problem that the user can mend. It is shown as a message, with no traceback."""


def plain_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup into what it prints."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal spelled out."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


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
