"""Weft's indexer for sparse models, where vLLM's own cannot run for want of DeepGEMM."""
