"""What an exporter needs beside `telemetry`."""

from weft_attn.telemetry._contained import contained
from weft_attn.telemetry._peaks import PEAKS
from weft_attn.telemetry._recorder import at_first_call, catch_up
from weft_attn.telemetry._totals import Outcome

__all__ = ["PEAKS", "Outcome", "at_first_call", "catch_up", "contained"]
