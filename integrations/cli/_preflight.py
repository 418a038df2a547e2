"""Mistakes that a command can name before it loads anything."""

from importlib.util import find_spec
from pathlib import Path

from weft_attn._host import settings
from weft_attn.integrations._errors import CommandError


def require(module: str, purpose: str, extra: str | None = None) -> None:
    if find_spec(module) is None:
        raise CommandError(f"{purpose} needs {module}: install Weft with its extra, pip install '.[{extra or module}]'")


def check_model(model: str) -> None:
    if model.startswith((".", "/", "~")) and not Path(model).is_dir():
        raise CommandError(f"there is no folder {model}")


def check_settings() -> None:
    try:
        settings.check_settings()
    except ValueError as error:
        raise CommandError(error) from error
