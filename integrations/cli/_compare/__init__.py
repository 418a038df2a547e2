"""`weft-attn compare`: runs a model on another backend and then on Weft, and says how they differ."""
