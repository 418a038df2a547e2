"""Decode over a latent cache (MLA) on Hopper."""
