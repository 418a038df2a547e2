"""transformers' engine, with what `compare` needs of an engine that lives in its own process."""

from collections.abc import Callable
from typing import Any

from weft_attn.integrations.transformers._cli.engine import Engine


class LocalEngine(Engine):
    shares_prefixes = False

    def apply(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        return [function(self._model, *arguments)]
