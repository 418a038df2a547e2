"""A gather of keys with a deterministic backward pass, for hosts that bring their own trees."""

from weft_attn._api.gather import gather_rows

__all__ = ["gather_rows"]
