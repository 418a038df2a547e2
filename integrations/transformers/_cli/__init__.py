"""What the `weft-attn` command needs of transformers. A model loads none of it."""
