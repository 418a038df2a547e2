"""Runs the unquantised cache and then each of the others, and gives the result."""

import argparse
import difflib
from dataclasses import asdict, replace
from functools import partial

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._compare.caches.outcome import Outcome, Work
from weft_attn.integrations.cli._compare.caches.result import Cache, describe, losses
from weft_attn.integrations.cli._compare.caches.table import show
from weft_attn.integrations.cli._compare.caches.worker import measure
from weft_attn.integrations.cli._compare.running import check_weft_attended, first_trial, run_trial
from weft_attn.integrations.cli._compare.trial import Trial
from weft_attn.integrations.cli._output import print_error, print_json
from weft_attn.integrations.cli._preflight import require

_UNQUANTIZED = ("auto", "bfloat16", "bf16", "float16", "fp16", "half", "float32", "fp32")
# A test holds these to the backend's, which cannot be read without loading vLLM.
_QUANTIZED = (
    *("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head", "int8_per_token_head", "fp8_ds_mla"),
    *("int4_per_token_head", "turboquant_4bit_nc", "turboquant_k8v4", "nvfp4"),
)


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if a cache is past the tolerance, or else 2 if one could not run. The others are shown all the same."""
    names = list(dict.fromkeys(map(_check_name, arguments.kv_cache_dtype)))
    require("vllm", "--kv-cache-dtype")
    trial = first_trial(arguments, "vLLM", "WEFT")
    first = _run(replace(trial, kv_cache_dtype="auto", runs=2), None)
    baseline, noise = describe(first.dtype, first, first), losses(*first.runs)
    if not baseline.passes(None):
        raise CommandError(
            f"even with a {first.dtype} cache, {trial.model} gives log-probabilities that are not finite"
        )
    caches: list[Cache] = []
    failures = []
    for name in names:
        try:
            caches.append(describe(name, _run(replace(trial, kv_cache_dtype=name), first.work), first))
        except CommandError as error:
            failures.append(f"{name} did not run: {error}")

    within = all(cache.passes(arguments.tolerance) for cache in caches)
    if arguments.json:
        report = {
            "passed": within and not failures,
            **{"model": trial.model, "host": "vllm", "device": trial.device, "dtype": first.dtype},
            **{"max_tokens": trial.new_tokens, "tolerance": arguments.tolerance, "load": asdict(first.work.load)},
            "baseline": asdict(baseline),
            "noise": {name: asdict(loss) for name, loss in noise.items()},
            "caches": list(map(asdict, caches)),
        }
        print_json(report | {"message": "\n".join(failures)} if failures else report)
    else:
        show(trial, first.work.load, baseline, noise, caches, arguments.tolerance)
    for failure in failures:
        print_error(CommandError(failure))
    return 1 if not within else 2 if failures else 0


def _check_name(name: str) -> str:
    if name in _UNQUANTIZED:
        raise CommandError(f"a cache in the model's dtype always runs, as the baseline: leave out {name}")
    if name not in _QUANTIZED:
        near = [known for known in _QUANTIZED if name in known] or difflib.get_close_matches(name, _QUANTIZED, 1, 0.8)
        guess = f" Did you mean {' or '.join(near)}?" if near else ""
        raise CommandError(f"Weft has no KV cache dtype {name}.{guess} It takes {', '.join(_QUANTIZED)}")
    return name


def _run(trial: Trial, work: Work | None) -> Outcome:
    cache = "the unquantised cache" if trial.kv_cache_dtype == "auto" else f"the cache in {trial.kv_cache_dtype}"
    outcome = run_trial(partial(measure, work=work), trial, f"vLLM with {cache}")
    check_weft_attended(trial, outcome.kernels)
    return outcome
