"""`weft-attn compare --kv-cache-dtype`: what a quantised KV cache loses, holds and gains on a model."""
