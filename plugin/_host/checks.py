"""The axes and rules of Weft's own argument checks, for integrations that check other libraries' arguments."""

from weft_attn._arguments.checks import DENSE, PACKED
from weft_attn._arguments.contents import should_check
from weft_attn._base.shape import INDICES

__all__ = ["DENSE", "INDICES", "PACKED", "should_check"]
