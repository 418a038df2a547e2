"""Reads a user's flags as `vllm serve` does, for `weft-attn compare` and `doctor`."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

AS_A_SERVER = UsageContext.OPENAI_API_SERVER  # the default batch sizes, and so the cache's, depend on it


class FlagError(ValueError):
    """`vllm serve` would not take these flags."""


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FlagError(f"in vLLM's flags, {message}")


def parse_flags(model: str, flags: Sequence[str]) -> argparse.Namespace:
    """Those of the HTTP server have no effect."""
    parsed = make_arg_parser(_Parser(add_help=False)).parse_args(list(flags))
    if parsed.model_tag is not None:
        raise FlagError(f"{parsed.model_tag!r} is not one of vLLM's flags")
    parsed.model = model
    return parsed


def inspect_models_here() -> None:
    """vLLM would import a model's class in a new process, which is slow, and which lacks a platform of our making."""
    registry._run_in_subprocess = lambda function: function()


def configure(parsed: argparse.Namespace) -> Any:
    return EngineArgs.from_cli_args(parsed).create_engine_config(AS_A_SERVER)
