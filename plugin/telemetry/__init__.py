"""What Weft's kernels have done in this process, as running totals. `integrations.prometheus` exports them."""

from weft_attn.telemetry._peaks import Peaks
from weft_attn.telemetry._recorder import drain, enabled, flush, mark_ready, set_layers, snapshot
from weft_attn.telemetry._totals import BUCKETS, Activity, Compilations, Histogram, Layers, Measured, Series, Snapshot

__all__ = [
    "BUCKETS",
    "Activity",
    "Compilations",
    "Histogram",
    "Layers",
    "Measured",
    "Peaks",
    "Series",
    "Snapshot",
    "drain",
    "enabled",
    "flush",
    "mark_ready",
    "set_layers",
    "snapshot",
]
