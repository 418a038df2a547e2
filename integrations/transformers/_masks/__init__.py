"""Which keys each query sees: from transformers' masks, positions and offsets to Weft's options."""
