"""Turns a model's failures into messages, for the command line."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """The model cannot be loaded, or cannot answer the prompt."""


@contextmanager
def blamed_on(context: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Raise `errors` as a one-line ModelError. Loading fails in many types: the hub's, the tokenizer's, the file's."""
    try:
        yield
    except errors as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{context}: {type(error).__name__}: {reason}") from error
