"""Prefill with heads of 512."""
