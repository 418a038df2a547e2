"""Parses the command line. A command's module is imported only to run it, so that --help does not wait for torch."""

import argparse
import importlib
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._output import print_error, print_json, printable

_MODEL = "its name on Hugging Face, or a folder"
_FLAGS_AFTER_DASHES = {"compare": "vLLM's", "doctor": "vLLM's", "serve": "transformers'"}
_LARGEST_PAGE = 2048  # batch-invariant peers split the keys at multiples of it, in whole pages


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check fails, and 2 if the command cannot run."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return importlib.import_module(f"{__package__}._{arguments.command}.command").run(arguments)
    except CommandError as error:
        print_error(error)
        if arguments.json:
            print_json({"passed": False, "message": str(error)})
        return 2
    except KeyboardInterrupt:
        return 130


def _parse(words: list[str]) -> argparse.Namespace:
    end = words.index("--") if "--" in words else len(words)
    parser = _parser()
    arguments, unknown = parser.parse_known_args(words[:end], argparse.Namespace(json=False, flags=words[end + 1 :]))
    whose_flags = _FLAGS_AFTER_DASHES.get(arguments.command)
    if not whose_flags:
        unknown += arguments.flags
    if unknown:
        hint = f". {whose_flags} flags go after --" if whose_flags else ""
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{hint}")
    if arguments.command == "compare" and not (arguments.against or arguments.kv_cache_dtype):
        parser.error("compare needs --against BACKEND, or --kv-cache-dtype NAMES before any --")
    if arguments.command == "compare" and arguments.against and arguments.kv_cache_dtype:
        parser.error(
            "--kv-cache-dtype compares caches on Weft, so it takes no --against. To compare backends over one cache, "
            "put --kv-cache-dtype after --"
        )
    return arguments


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON")
    parser = argparse.ArgumentParser(
        prog="weft-attn",
        description="Triton attention kernels for vLLM and transformers.",
        parents=[common],
        allow_abbrev=False,
    )
    version = next((found.version for found in distributions(name="weft-attn")), "(not installed)")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary, define in (
        ("demo", "answer a prompt on Weft's kernels and check the answer", _define_demo),
        ("doctor", "check the installation, and show which kernels a model would get", _define_doctor),
        ("compare", "compare Weft with another backend, or KV cache dtypes, on your own model", _define_compare),
        ("bench", "check and time the kernels beside their peers on this GPU", _define_bench),
        ("serve", "start transformers' server on Weft, with its metrics", _define_serve),
    ):
        define(commands.add_parser(name, help=summary, parents=[common], allow_abbrev=False))
    return parser


def _define_demo(demo: argparse.ArgumentParser) -> None:
    demo.description = (
        "Answer a prompt on Weft's kernels, compare the tokens with those of transformers' eager attention, and show "
        "each kernel's latency. Exits with 1 if the tokens differ."
    )
    demo.add_argument(
        "--model",
        type=_text,
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a causal language model: {_MODEL} (default: %(default)s)",
    )
    demo.add_argument("--prompt", type=_text, default="What is the capital of France?", help="(default: %(default)s)")


def _define_doctor(doctor: argparse.ArgumentParser) -> None:
    doctor.usage = "%(prog)s [MODEL] [options] [-- vLLM flags]"
    doctor.description = (
        "Check the versions, the settings, the GPU, the kernels and the frameworks, and give a remedy for each "
        "problem. Exits with 1 if there is one."
    )
    doctor.add_argument(
        "model", metavar="MODEL", type=_text, nargs="?", help=f"also show how each framework would serve it: {_MODEL}"
    )
    doctor.add_argument(
        "--host",
        type=lambda value: value.strip().lower(),
        choices=("vllm", "transformers"),
        help="answer for MODEL in this framework alone (default: in each that is installed)",
    )


def _define_compare(compare: argparse.ArgumentParser) -> None:
    compare.usage = "%(prog)s MODEL (--against BACKEND | --kv-cache-dtype NAMES) [options] [-- vLLM flags]"
    compare.description = (
        "Run a model on another backend and then on Weft, and compare log-probabilities, tokens, latency and cache "
        "capacity. Or run it on Weft with quantised KV caches, and compare each with a cache in the model's dtype. "
        "Exits with 1 if the log-probabilities differ by more than the tolerance."
    )
    compare.add_argument("model", metavar="MODEL", type=_text, help=f"a causal language model: {_MODEL}")
    compare.add_argument(
        "--against",
        metavar="BACKEND",
        type=_text,
        help="eager or sdpa to compare in transformers; otherwise a backend of vLLM, such as FLASH_ATTN or auto",
    )
    compare.add_argument(
        "--kv-cache-dtype",
        metavar="NAMES",
        type=_names,
        action="extend",
        help="the caches whose loss, capacity and speed to measure in vLLM, such as fp8,int4_per_token_head",
    )
    compare.add_argument(
        "--prompts",
        metavar="FILE",
        type=Path,
        help="one prompt a line: text, or in a .jsonl file a string or a list of token ids (default: built-in ones)",
    )
    compare.add_argument(
        "--max-tokens", metavar="N", type=_answer_length, help="each answer's length (default: 64, or 4 without a GPU)"
    )
    compare.add_argument(
        "--dtype",
        type=lambda value: value.strip().lower(),
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="(default: the model's own, or float32 without a GPU)",
    )
    compare.add_argument(
        "--tolerance",
        metavar="NATS",
        type=_tolerance,
        help="the largest mean error of log-probabilities that passes (default: from measured noise; none for caches)",
    )


def _define_bench(bench: argparse.ArgumentParser) -> None:
    bench.description = (
        "Check and time Weft's kernels beside the peers that are installed, by default on the workloads of Weft's "
        "published figures. Exits with 1 if a result of Weft's is wrong."
    )
    mode = bench.add_mutually_exclusive_group()
    mode.add_argument("--sweep", action="store_true", help="time decode over a grid of batch sizes and lengths")
    mode.add_argument("--accuracy", action="store_true", help="measure errors against float64, and no times")
    mode.add_argument(
        "--from", dest="saved", metavar="FILE", type=Path, help="show a result that --json printed; needs no GPU"
    )
    bench.add_argument(
        "--suite",
        type=lambda value: value.strip().lower().replace("-", ""),
        choices=("core", "wide", "sparse", "4bit"),
        help="run common shapes, a wider range of them, sparse attention or 4-bit caches (default: core and wide)",
    )
    bench.add_argument("--model", type=_text, help=f"use the shapes of this model's layers: {_MODEL}")
    bench.add_argument("--only", metavar="REGEX", type=_pattern, help="run the workloads in whose names this is found")
    bench.add_argument(
        "--peers",
        metavar="NAMES",
        type=_names,
        help="some of fa3,fa4,triton,turboquant,flashmla,flashinfer,cudnn, or weft for no peer (default: all)",
    )
    bench.add_argument(
        "--page-size", metavar="N", type=_page_size, help="the tokens in a page (default: 64, and 16 too in a sweep)"
    )
    bench.add_argument("--chart", metavar="FILE", type=Path, help="draw the speed-ups in a .svg or .png file")


def _define_serve(serve: argparse.ArgumentParser) -> None:
    serve.usage = "%(prog)s MODEL [-- flags of transformers serve]"
    serve.description = (
        "Start `transformers serve` with continuous batching on Weft's kernels, and show their metrics at /metrics. "
        "It runs until it is stopped."
    )
    serve.add_argument("model", metavar="MODEL", type=_text, help=f"the model to serve: {_MODEL}")


def _text(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("is not valid UTF-8") from None
    return value


def _names(value: str) -> list[str]:
    return _text(value.replace(",", " ")).lower().replace("-", "_").split()


def _answer_length(value: str) -> int:
    if not value.strip().isdecimal() or int(value) < 2:
        raise argparse.ArgumentTypeError("must be a whole number from 2 up, since the first token needs no decode")
    return int(value)


def _tolerance(value: str) -> float:
    with suppress(ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise argparse.ArgumentTypeError("must be a number from 0 up, such as 0.1")


def _pattern(value: str) -> re.Pattern[str]:
    try:
        return re.compile(value)
    except (re.error, OverflowError) as error:
        raise argparse.ArgumentTypeError(f"is not a regular expression: {error}") from None


def _page_size(value: str) -> int:
    if not value.strip().isdecimal() or not 1 <= int(value) <= _LARGEST_PAGE:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_LARGEST_PAGE}")
    return int(value)
