"""The settings and limits, for checks at start-up."""

from weft_attn._base.interpreter import check_interpreter
from weft_attn._base.limits import MAX_VALUE_DIM
from weft_attn._base.settings import (
    SETTINGS,
    batch_invariant,
    check_settings,
    flag,
    metrics_host,
    metrics_ports,
    unknown_settings,
)

__all__ = [
    "MAX_VALUE_DIM",
    "SETTINGS",
    "batch_invariant",
    "check_interpreter",
    "check_settings",
    "flag",
    "metrics_host",
    "metrics_ports",
    "unknown_settings",
]
