"""`weft-attn compare`: sets Weft against another backend, or a quantised cache against the model's own dtype."""
