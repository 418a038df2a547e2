"""`weft-attn demo`: a model answers on Weft's kernels, and eager attention checks the answer."""
