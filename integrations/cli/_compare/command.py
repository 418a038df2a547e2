"""Runs the command, and shows its result."""

import argparse
from dataclasses import asdict, replace

from rich.table import Table

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._compare.caches import command as caches
from weft_attn.integrations.cli._compare.comparison import Comparison, compare
from weft_attn.integrations.cli._compare.prompts import Prompt
from weft_attn.integrations.cli._compare.running import check_weft_attended, first_trial, run_trial
from weft_attn.integrations.cli._compare.tolerance import Error, judge
from weft_attn.integrations.cli._compare.trial import Outcome, Trial
from weft_attn.integrations.cli._compare.worker import measure
from weft_attn.integrations.cli._output import duration, figures_table, plain_console, print_json, printable
from weft_attn.integrations.cli._preflight import require

_IN_TRANSFORMERS = ("eager", "sdpa")
_RUNS = {"cuda": 8, "cpu": 2}
_WIDTH = 120  # a narrow terminal then wraps the lines, where rich would cut the figures short


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if Weft's log-probabilities are within the tolerance, and 1 if not."""
    if arguments.kv_cache_dtype:
        return caches.run(arguments)
    baseline = _baseline(arguments)
    theirs = _run(baseline)
    if theirs.kernels:
        raise CommandError(f"Weft's kernels ran under {baseline.backend} too, so Weft would be compared with itself")
    prompts: list[Prompt] = [reply.prompt for reply in theirs.replies]
    name = "WEFT" if baseline.framework == "vLLM" else "weft"
    ours = _run(replace(baseline, backend=name, prompts=prompts, with_control=False))
    result = compare((baseline.backend, name), theirs, ours, arguments.tolerance)
    _check_conclusive(baseline, theirs, result)
    if arguments.json:
        setup = {"model": baseline.model, "host": baseline.framework.lower(), "device": baseline.device}
        print_json({**setup, "max_tokens": baseline.new_tokens, **asdict(result)})
    else:
        _show(baseline, result)
    return 0 if result.passed else 1


def _run(trial: Trial) -> Outcome:
    return run_trial(measure, trial, f"{trial.framework} with {trial.backend}")


def _check_conclusive(trial: Trial, theirs: Outcome, result: Comparison) -> None:
    check_weft_attended(trial, result.kernels)
    if result.passed and theirs.control and all(error.share <= 1 for error in judge(theirs.runs, [theirs.control])):
        raise CommandError(
            f"{trial.model} cannot show wrong attention: with other prompts, its log-probabilities change no more "
            "than by rounding. Use trained weights, longer --prompts or a finer --dtype"
        )


def _baseline(arguments: argparse.Namespace) -> Trial:
    against = arguments.against.strip().lower()
    in_vllm = against not in _IN_TRANSFORMERS
    if against == "weft":
        raise CommandError("--against names the backend to compare Weft with, such as FLASH_ATTN or sdpa")
    if arguments.flags and not in_vllm:
        raise CommandError(f"the flags after -- are for vLLM, but --against {against} runs in transformers")
    require("vllm" if in_vllm else "transformers", f"--against {arguments.against}")
    trial = first_trial(arguments, "vLLM" if in_vllm else "transformers", against.upper() if in_vllm else against)
    return trial if arguments.tolerance is not None else replace(trial, runs=_RUNS[trial.device], with_control=True)


def _show(trial: Trial, result: Comparison) -> None:
    console = plain_console()
    console.width = max(console.width, _WIDTH)
    console.print(
        f"{printable(trial.model)} in {trial.framework}, {result.dtype}, answers of {trial.new_tokens} tokens"
    )
    console.print(_agreement_table(result))
    console.print(_kernel_table(result))
    console.print(_performance_table(result))
    if trial.device == "cpu":
        console.print("With no GPU in use, Weft ran under Triton's interpreter: its times say nothing of a GPU's.")
    verdict, colour = ("agrees with", "green") if result.passed else ("differs from", "red")
    console.print(
        f"Weft {verdict} {trial.backend}: the worst error is {result.share_of_tolerance:.0%} of its tolerance.",
        style=f"bold {colour}",
    )


def _agreement_table(result: Comparison) -> Table:
    headers = "Noise", "Mean error\n/ tolerance", "Largest error\n/ tolerance", "Share of\ntolerance"
    table = figures_table(["Log-probabilities"], [*headers, "First token\nthat differs"])

    def add(name: str, error: Error, last: str = "") -> None:
        noise = "" if error.noise is None else f"{error.noise:.2g}"
        errors = f"{error.mean:.2g} / {error.tolerance:.2g}", f"{error.max:.2g} / {error.max_tolerance:.2g}"
        table.add_row(name, noise, *errors, f"{error.share:.0%}", last, style="red" if error.share > 1 else None)

    for number, prompt in enumerate(result.prompts, 1):
        add(f"{number}: prefill of {prompt.prompt_tokens:,}", prompt.prefill_error)
        add(f"{number}: decode", prompt.decode_error, str(prompt.first_differing_token or "none"))
    if result.shared_prefix_error:
        add("Shared prefix", result.shared_prefix_error)
    return table


def _kernel_table(result: Comparison) -> Table:
    table = figures_table(["Weft's kernels"], ["Tier", "Launches", "Saved by shared prefixes"])
    for kernel in result.kernels:
        saved = f"{kernel.shared_prefix_saved_bytes / 1e6:,.0f} MB" if kernel.kernel == "decode" else ""
        table.add_row(kernel.kernel, kernel.tier, f"{kernel.launches:,}", saved)
    return table


def _performance_table(result: Comparison) -> Table:
    theirs, ours = result.against, result.weft
    table = figures_table([""], [theirs.backend, ours.backend, "Ratio"])
    for name, old, new, spell in (
        ("Time to first token", theirs.time_to_first_token_seconds, ours.time_to_first_token_seconds, duration),
        ("Time between tokens", theirs.time_between_tokens_seconds, ours.time_between_tokens_seconds, duration),
        ("Cache capacity", theirs.cache_tokens, ours.cache_tokens, "{:,} tokens".format),
    ):
        if old and new:
            table.add_row(name, spell(old), spell(new), f"{new / old:.2f}")
    return table
