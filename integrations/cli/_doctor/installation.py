"""What `doctor` finds in the environment: versions, settings, GPUs and frameworks."""

import importlib
import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

from weft_attn._host.settings import SETTINGS, unknown_settings
from weft_attn._host.versions import installed_version
from weft_attn.integrations.cli._doctor.finding import Finding
from weft_attn.integrations.vllm._cli.diagnosis import plugin_problem
from weft_attn.integrations.vllm._versions import refusal

_FRAMEWORKS = ("transformers", "vllm")
_VERSIONED = ("torch", "triton", *_FRAMEWORKS)


def versions() -> Iterator[Finding]:
    """The supported ranges are those that the package declares."""
    yield Finding("ok", "Python", platform.python_version())
    if (own := installed_version("weft-attn")) is None:
        yield Finding("problem", "weft-attn", "runs from sources that are not installed", "Install it with pip.")
        return
    yield Finding("ok", "weft-attn", own)
    declared = {wanted.name: wanted for wanted in map(Requirement, metadata.requires("weft-attn") or ())}
    yield from (_judge_version(declared[name]) for name in _VERSIONED)


def _judge_version(wanted: Requirement) -> Finding:
    name, install = wanted.name, f"pip install '{wanted.name}{wanted.specifier}'"
    if (version := installed_version(name)) is None:
        return Finding("note" if name in _FRAMEWORKS else "problem", name, "not installed", install)
    if wanted.specifier.contains(version, prereleases=True):
        return Finding("ok", name, f"{version}, supported")
    if name == "vllm" and refusal(version) is None:
        return Finding("note", name, f"{version} is untested, and WEFT_ALLOW_UNTESTED admits it")
    return Finding("problem", name, f"{version} is not supported", install)


def settings() -> Iterator[Finding]:
    for name, read in SETTINGS.items():
        try:
            read()
        except ValueError as error:
            yield Finding("problem", name, str(error).removeprefix(f"{name} "), "Correct it, or unset it.")
        else:
            if name in os.environ:
                yield Finding("ok", name, os.environ[name].strip())
    for name, nearest in unknown_settings().items():
        yield Finding("problem", repr(name), "is not a setting of Weft", f"Unset it, or did you mean {nearest}?")


def gpus() -> Iterator[Finding]:
    import torch

    if not torch.cuda.is_available():
        yield _no_gpu(torch.__version__)
    elif os.environ.get("TRITON_INTERPRET") == "1":
        yield Finding("problem", "GPU", "is idle: kernels run under Triton's interpreter", "Unset TRITON_INTERPRET.")
    else:
        yield from map(_judge_gpu, range(torch.cuda.device_count()))


def _no_gpu(torch_version: str) -> Finding:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return Finding("note", "GPU", f"none, since CUDA_VISIBLE_DEVICES={visible!r}")
    if shutil.which("nvidia-smi"):
        remedy = "Run nvidia-smi. If it lists a GPU, install a build of torch for the CUDA version that it shows."
        return Finding("problem", "GPU", f"NVIDIA's driver is installed, but torch {torch_version} finds none", remedy)
    return Finding("note", "GPU", "none, so Weft runs on its PyTorch reference, which is for trials only")


def _judge_gpu(index: int) -> Finding:
    import torch

    from weft_attn import Chip

    subject, gpu = f"GPU {index}", torch.cuda.get_device_properties(index)
    try:
        chip = Chip.of(torch.device("cuda", index))
    except ValueError as error:
        return Finding("problem", subject, str(error), "Use a newer GPU, or hide this one with CUDA_VISIBLE_DEVICES.")
    architecture = f"sm_{chip.capability}" if chip.backend == "cuda" else "ROCm"
    return Finding("ok", subject, f"{gpu.name}, {architecture}, {gpu.total_memory / 2**30:.0f} GiB")


def transformers_integration() -> Iterator[Finding]:
    if find_spec("transformers"):
        importlib.import_module("weft_attn.integrations.transformers")
        yield Finding("ok", "transformers", 'takes attn_implementation="weft", once the integration is imported')


def vllm_integration() -> Iterator[Finding]:
    if find_spec("vllm"):
        if problem := plugin_problem():
            detail, _, remedy = problem.partition(". ")
            yield Finding("problem", "vLLM", detail, remedy)
        else:
            yield Finding("ok", "vLLM", "takes --attention-backend WEFT")
