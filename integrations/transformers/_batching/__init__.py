"""Continuous batching: `generate_batch`, and the engine of `transformers serve`."""
