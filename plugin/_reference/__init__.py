"""Attention in plain PyTorch, which defines every option."""
