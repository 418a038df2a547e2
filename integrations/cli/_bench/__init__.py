"""`weft-attn bench`: checks and times Weft's kernels beside those of its peers."""
