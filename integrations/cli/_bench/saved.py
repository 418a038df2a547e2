"""A report as JSON, and back."""

import json
import math
from dataclasses import asdict, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench.report import TITLES, Report, Row

_DERIVED = ("best_peer", "speed_up", "share_of_limit")
_SHORTEST, _LONGEST = 1e-9, 1e12  # microseconds. No run comes near them, and their ratios stay finite


def to_json(report: Report) -> dict[str, object]:
    result = {"passed": report.passed, **asdict(report), "rows": list(map(_row, report.rows)), **_means(report)}
    suites = {name: _means(part) for name, part in report.suites.items()}
    return result | {"suites": suites} if suites else result


def _row(row: Row) -> dict[str, object]:
    fields = asdict(row) | {name: getattr(row, name) for name in _DERIVED}
    if row.suite is None:
        del fields["suite"]
    return fields


def _means(report: Report) -> dict[str, object]:
    return {"geometric_means": {name: asdict(mean) for name, mean in report.geometric_means.items()}}


def read_report(path: Path) -> Report:
    """What is derived from the times is worked out again."""
    try:
        report: Report = _parse(Report, json.loads(path.read_bytes()), "the result")
        _check(report)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, OverflowError, RecursionError) as error:
        raise CommandError(f"{path} is not what `weft-attn bench --json` prints: {error}") from error
    return report


def _check(report: Report) -> None:
    if not report.rows:
        raise ValueError("it has no rows")
    if report.suites and not all(row.suite for row in report.rows):
        raise ValueError("only some of its rows have a suite")
    for row in report.rows:
        if unknown := {*row.results, *report.absent} - TITLES.keys():
            raise ValueError(f"there is no implementation {min(unknown)}")
        if row.skipped and row.results:
            raise ValueError(f"{row.name} was skipped, but has results")
        if not (row.skipped or "weft" in row.results):
            raise ValueError(f"{row.name} has no result of Weft's")
        if not all(0 <= size < 2**63 for size in (row.requests, row.max_keys, row.page_size, row.flops, row.bytes)):
            raise ValueError(f"{row.name} has a size that is negative or too large")
        times = (row.limit_microseconds, *(result.microseconds for result in row.results.values()))
        if not all(time is None or _SHORTEST <= time <= _LONGEST for time in times):
            raise ValueError(f"{row.name} has a time that is not a positive number, or is too large")
        for result in row.results.values():
            if (result.status == "ok" and report.mode != "accuracy") != (result.microseconds is not None):
                raise ValueError(f"{row.name} has a time that does not go with its status, or lacks one")


def _parse(kind: Any, value: Any, name: str) -> Any:
    """`value` as the type that `kind` annotates."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):
        return None if value is None else _parse(parts[0], value, name)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(**{key: _parse(part, value.get(key), key) for key, part in get_type_hints(kind).items()})
    if origin is dict and isinstance(value, dict):
        return {key: _parse(parts[1], item, key) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_parse(parts[0], item, name) for item in value]
    if kind is float and (value is None or type(value) in (int, float)):
        return math.nan if value is None else float(value)  # JSON has no NaN
    if value in parts if origin is Literal else type(value) is kind:
        return value
    raise ValueError(f"{name} is missing, or of the wrong kind")
