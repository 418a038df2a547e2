"""Checking results against the reference."""

from weft_attn._arguments.options import Keywords, parse_options
from weft_attn._reference.attention import paged_attention, ragged_attention, read_cache
from weft_attn._reference.verify import enabled, find_fault, layer

__all__ = [
    "Keywords", "enabled", "find_fault", "layer", "paged_attention", "parse_options", "ragged_attention", "read_cache",
]  # fmt: skip
