"""What the `weft-attn` command needs of vLLM. A server loads none of it."""
