"""Turns each of vLLM's steps into plans, for dense and MLA layers alike."""
