"""`transformers serve` on Weft. Importing this module adapts that server, which takes no plugins.

It spawns a process for the model, and perhaps more for the API. Each gets the loader by pickle, and so imports this.
"""

import functools
from typing import Any

import typer
from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager, server

_build_server = server.build_server
_validate_args: Any = model_manager.ModelLoader._validate_args


class WeftLoader(model_manager.ModelLoader):
    def _validate_args(self) -> None:
        """transformers takes only the names of its own implementations."""
        self.attn_implementation = None
        _validate_args(self)
        self.attn_implementation = "weft"


@functools.wraps(_build_server)
def _build_with_metrics(*args: Any, **kwargs: Any) -> Any:
    """The model's process leaves its metrics in `PROMETHEUS_MULTIPROC_DIR`."""
    app, registry = _build_server(*args, **kwargs), CollectorRegistry()
    MultiProcessCollector(registry)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def serve(model: str, flags: list[str]) -> None:
    """It ends with `SystemExit`. Of two `flags` that disagree, the later holds."""
    command = typer.Typer(add_completion=False)
    command.command()(Serve)
    command(
        ["--attn-implementation", "weft", "--continuous-batching", *flags, "--", model], prog_name="weft-attn serve"
    )


model_manager.ModelLoader = WeftLoader  # type: ignore[misc]
server.build_server = _build_with_metrics
