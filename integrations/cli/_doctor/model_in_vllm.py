"""`doctor MODEL` for vLLM: whether it would start on Weft, and the kernels that each kind of layer would get."""

import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from weft_attn import Chip
from weft_attn.integrations.cli._doctor.finding import Finding
from weft_attn.integrations.cli._doctor.model_kernels import assumed_chip, count_layers, name_kernels
from weft_attn.integrations.cli._isolation import run_isolated
from weft_attn.integrations.cli._output import CommandError, one_line

if TYPE_CHECKING:
    from weft_attn.integrations.vllm._cli.survey import Served, Survey

_HOST = "vLLM"
_OMIT = "Serve this model without --attention-backend WEFT."


def model_in_vllm(model: str, flags: list[str], device: str) -> list[Finding]:
    """The stand-in is one of NVIDIA's GPUs."""
    chip, where = assumed_chip(device)
    if chip.backend != "cuda":
        chip, where = assumed_chip("cpu")[0], "an H100"
    return run_isolated(partial(_on_a_stand_in, model, flags, chip, where), "vLLM without weights")


def _on_a_stand_in(model: str, flags: list[str], chip: Chip, where: str) -> list[Finding]:
    from weft_attn.integrations.vllm._cli.fake_gpu import install_gpu

    install_gpu(chip)
    return list(examine(model, flags, chip, where))


def examine(model: str, flags: list[str], chip: Chip, where: str) -> Iterator[Finding]:
    from weft_attn.integrations.vllm._cli.flags import FlagError
    from weft_attn.integrations.vllm._cli.survey import survey

    try:
        found = survey(model, flags)
    except FlagError as error:
        raise CommandError(str(error)) from error
    except Exception as error:  # vLLM's models and their configs fail with any type
        yield _failure(error)
        return
    others = ", ".join(f"{count} on {backend}" for backend, count in found.others.items())
    if not found.served:
        reason = f"the model picks its own backends ({others})" if others else "the model has no attention layer"
        yield Finding("problem", _HOST, f"never runs Weft: {reason}", _OMIT)
        return
    yield Finding("note", _HOST, f"assuming {str(found.dtype).removeprefix('torch.')} on {where}")
    for layer, count in found.served.items():
        yield Finding("ok", _HOST, f"{count_layers(count)}: {_describe(layer)}\n{_kernels(layer, found, chip)}")
    if others:
        yield Finding("note", _HOST, f"some layers bypass Weft, by the model's choice or yours: {others}")


def _failure(error: Exception) -> Finding:
    text = one_line(error)
    if re.search(r"\bWEFT\b", text):
        reasons = re.sub(r"""^Selected backend .* Reason: \[["'](.*)["']\]$""", r"\1", text)
        return Finding("problem", _HOST, f"refuses to start: {reasons}", f"{_OMIT} Or change a flag that is named.")
    remedy = (
        "Mend the name, your access or the flags, if the error is about them. "
        "If vLLM serves the model, `weft-attn compare MODEL --against auto` tries it on Weft."
    )
    return Finding("problem", _HOST, f"cannot build the model without weights: {type(error).__name__}: {text}", remedy)


def _describe(layer: "Served") -> str:
    cache = layer.cache
    traits = {
        f"values of {cache.value_dim}": cache.value_dim != cache.head_dim,
        f"window of {layer.window}": layer.window,
        f"cache in {layer.cache_dtype}": layer.cache_dtype != "auto",
    }
    heads = f"{cache.heads} heads of {cache.head_dim} on {cache.kv_heads} KV for each GPU"
    return ", ".join([heads, *(trait for trait, present in traits.items() if present)])


def _kernels(layer: "Served", found: "Survey", chip: Chip) -> str:
    prefill = name_kernels(layer.prefill, chip, found.batch_invariant)[0] if layer.prefill else "portable"
    decode = name_kernels(layer.decode, chip, found.batch_invariant)[1] if layer.decode else "portable"
    return f"prefill: {layer.other_prefill or prefill}; decode: {decode}"
