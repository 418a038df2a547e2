"""What every comparison does around its trials: the checks, the processes, and the proof that Weft ran."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._compare.prompts import read_prompts
from weft_attn.integrations.cli._compare.trial import Kernel, Trial
from weft_attn.integrations.cli._device import choose_device
from weft_attn.integrations.cli._isolation import run_isolated
from weft_attn.integrations.cli._preflight import check_model, check_settings

T = TypeVar("T")

_NEW_TOKENS = {"cuda": 64, "cpu": 4}  # the interpreter takes seconds for each token
_ATTENDING = ("prefill", "decode", "sparse", "reference")


def first_trial(arguments: argparse.Namespace, framework: Literal["transformers", "vLLM"], backend: str) -> Trial:
    check_settings()
    check_model(arguments.model)
    prompts = None if arguments.prompts is None else read_prompts(arguments.prompts)
    device = choose_device()
    if device == "cpu" and arguments.dtype == "bfloat16":
        raise CommandError("without a GPU the kernels run under Triton's interpreter, which has no --dtype bfloat16")
    return Trial(
        framework=framework,
        backend=backend,
        model=arguments.model,
        dtype="float32" if (device, arguments.dtype) == ("cpu", "auto") else arguments.dtype,
        device=device,
        flags=arguments.flags,
        prompts=prompts,
        new_tokens=arguments.max_tokens or _NEW_TOKENS[device],
    )


def run_trial(measure: Callable[[Trial], T], trial: Trial, title: str) -> T:
    """Telemetry says whether Weft ran. In float32, another backend's Triton kernels would multiply in TF32."""
    environment = {"WEFT_METRICS": "1"} | ({"TRITON_F32_DEFAULT": "ieee"} if trial.dtype == "float32" else {})
    return run_isolated(partial(measure, trial), title, **environment)


def check_weft_attended(trial: Trial, kernels: list[Kernel]) -> None:
    if not any(kernel.kernel in _ATTENDING for kernel in kernels):
        raise CommandError(
            f"Weft did not run: no layer of {trial.model} attended through it in {trial.framework}. "
            "`weft-attn doctor MODEL` shows what serves each layer"
        )
