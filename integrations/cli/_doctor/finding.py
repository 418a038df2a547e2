"""One line of `doctor`'s report. The field names are those of `doctor --json`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "note", "problem"]
    subject: str
    detail: str
    remedy: str | None = None
