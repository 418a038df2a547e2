"""A report as JSON, and back."""

import json
import math
from dataclasses import asdict, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from weft_attn.integrations.cli._bench._report import TITLES, Report
from weft_attn.integrations.cli._output import CommandError

_DERIVED = ("best_peer", "speed_up", "share_of_limit")


def to_json(report: Report) -> dict[str, object]:
    rows = [asdict(row) | {name: getattr(row, name) for name in _DERIVED} for row in report.rows]
    means = {name: asdict(mean) for name, mean in report.geometric_means.items()}
    return {"passed": report.passed, **asdict(report), "rows": rows, "geometric_means": means}


def read_report(path: Path) -> Report:
    """What is derived from the times is worked out again."""
    try:
        report: Report = _parse(Report, json.loads(path.read_bytes()), "the result")
        for row in report.rows:
            if unknown := {*row.results, *report.absent} - TITLES.keys():
                raise ValueError(f"there is no implementation {min(unknown)}")
            if not (row.skipped or "weft" in row.results):
                raise ValueError(f"{row.name} has no result of Weft's")
            if not all(0 < time < math.inf for time in row.times.values()):
                raise ValueError(f"{row.name} has a time that is not a positive number")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"{path} is not what `weft-attn bench --json` prints: {error}") from error
    return report


def _parse(kind: Any, value: Any, name: str) -> Any:
    """`value` as the type that `kind` annotates."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _parse(parts[0], value, name)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(**{key: _parse(part, value.get(key), key) for key, part in get_type_hints(kind).items()})
    if origin is dict and isinstance(value, dict):
        return {key: _parse(parts[1], item, key) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_parse(parts[0], item, name) for item in value]
    if kind is float and isinstance(value, int | float | None):
        return math.nan if value is None else float(value)  # JSON has no NaN
    if value in parts if origin is Literal else type(value) is kind:
        return value
    raise ValueError(f"{name} is missing, or of the wrong kind")
