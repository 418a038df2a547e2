"""`weft-attn serve`: transformers' server on Weft, with its metrics."""
