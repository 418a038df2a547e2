"""Turns failures into messages, for the command line."""

from collections.abc import Iterator
from contextlib import contextmanager


class CommandError(Exception):
    """A problem that the user can mend. It is shown as a message, with no traceback."""


@contextmanager
def blamed_on(context: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Raise `errors` as a one-line message. Loading fails in many types: the hub's, the tokenizer's, the file's."""
    try:
        yield
    except errors as error:
        reason = str(error).strip().partition("\n")[0]
        raise CommandError(f"{context}: {type(error).__name__}: {reason}") from error
