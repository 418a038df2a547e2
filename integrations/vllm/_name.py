"""The name by which users and vLLM know the backend."""

NAME = "WEFT"
