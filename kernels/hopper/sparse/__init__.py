"""Sparse attention over a latent on Hopper. It feeds the MLA decode's pipeline with gathered rows."""
