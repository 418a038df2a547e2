"""Runs the command, and shows its result."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import NamedTuple

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table

from weft_attn import telemetry
from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._device import choose_device
from weft_attn.integrations.cli._output import duration, figures_table, plain_console, print_json, printable
from weft_attn.integrations.cli._preflight import check_model, check_settings, require

_NEW_TOKENS = {"cuda": 64, "cpu": 8}  # the interpreter takes seconds for each token
_ON_THE_CPU = (
    "the CPU. With no GPU in use, the real kernels run under Triton's interpreter. "
    f"That is slow, so the answer stops at {_NEW_TOKENS['cpu']} tokens."
)


class Latency(NamedTuple):
    kernel: str
    tier: str
    launches: int
    seconds: float  # of all launches together


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if Weft and eager attention give the same tokens, and 1 if not."""
    model, text = arguments.model, arguments.prompt
    require("transformers", "the demo")
    check_model(model)
    device = choose_device()
    check_settings()
    from weft_attn.integrations.transformers._cli.generation import Prompt  # imports Triton

    console = plain_console(stderr=arguments.json)
    console.print(f"Model:  {printable(model)}, in float32")
    console.print(f"Device: {torch.cuda.get_device_name() if device == 'cuda' else _ON_THE_CPU}")
    console.print(f"Prompt: {printable(text)}")
    prompt = Prompt(model, text, _NEW_TOKENS[device])
    expected = prompt.answer(prompt.load("eager", device))
    on_weft = prompt.load("weft", device)
    with _progress(_NEW_TOKENS[device]) as advance:
        tokens = prompt.answer(on_weft, advance)

    console.print(f"Answer: {printable(prompt.decode(tokens))}\n")
    if rows := _latencies(model):
        console.print(_latency_table(rows, "Kernel latency" + " under the interpreter" * (device == "cpu")))
    else:
        console.print("Kernel latency is not recorded: WEFT_METRICS=0.")
    pairs = enumerate(zip_longest(tokens, expected), 1)
    if first := next((number for number, (ours, theirs) in pairs if ours != theirs), None):
        console.print(f"Token {first} differs from eager attention's, whose answer is:", style="bold red")
        console.print(printable(prompt.decode(expected)))
    else:
        console.print(f"All {len(tokens)} tokens equal eager attention's.", style="bold green")
    if arguments.json:
        answers = {"answer": prompt.decode(tokens), "eager_answer": prompt.decode(expected)}
        kernels = [row._asdict() for row in rows]
        print_json({"passed": not first, **answers, "first_differing_token": first, "kernels": kernels})
    return 1 if first else 0


@contextmanager
def _progress(tokens: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each token. A terminal shows a bar, and a log gets a line for each."""
    console = plain_console(stderr=True)
    columns = SpinnerColumn(), "Generating on Weft", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as progress:
        task = progress.add_task("tokens", total=tokens)

        def advance() -> None:
            progress.advance(task)
            if progress.disable:
                console.print(f"token {progress.tasks[0].completed:.0f} of at most {tokens}")

        yield advance


def _latencies(model: str) -> list[Latency]:
    """One for each kernel and tier that ran, the costliest first. Empty only if they are not recorded."""
    if not telemetry.enabled():
        return []
    telemetry.flush()
    histograms = telemetry.snapshot().latencies.items()
    if not (rows := [Latency(*series, histogram.count, histogram.seconds) for series, histogram in histograms]):
        raise CommandError(f"no Weft kernel ran: {model} does not attend through transformers' AttentionInterface")
    return sorted(rows, key=lambda row: -row.seconds)


def _latency_table(rows: list[Latency], title: str) -> Table:
    table = figures_table(["Kernel", "Tier"], ["Launches", "Mean", "Total"], title)
    for kernel, tier, launches, seconds in rows:
        table.add_row(kernel, tier, f"{launches:,}", duration(seconds / launches), duration(seconds))
    return table
