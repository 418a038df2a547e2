"""`weft-attn bench`: checks and times Weft's kernels beside those of its peers."""

from weft_attn.integrations.cli._bench._command import run

__all__ = ["run"]
