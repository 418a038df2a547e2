"""`doctor MODEL` for vLLM: whether it would start on Weft, and the kernels that each kind of layer would get."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from weft_attn import Chip
from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._doctor.finding import Finding
from weft_attn.integrations.cli._doctor.model_kernels import H100, assumed_chip, name_kernel
from weft_attn.integrations.cli._isolation import run_isolated
from weft_attn.integrations.cli._output import describe_layers, one_line

_SUBJECT = "vLLM"
_OMIT = "Serve this model without --attention-backend WEFT."


def model_in_vllm(model: str, flags: list[str]) -> list[Finding]:
    """The fake GPU is one of NVIDIA's."""
    chip, where = assumed_chip()
    if chip.backend != "cuda":
        chip, where = H100, "an H100"
    return run_isolated(partial(_on_a_fake_gpu, model, flags, chip, where), "vLLM without weights")


def _on_a_fake_gpu(model: str, flags: list[str], chip: Chip, where: str) -> list[Finding]:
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
        yield Finding("problem", _SUBJECT, f"never runs Weft: {reason}", _OMIT)
        return
    yield Finding("note", _SUBJECT, f"assuming {str(found.dtype).removeprefix('torch.')} on {where}")
    for layer, count in found.served.items():
        traits = {f"cache in {layer.cache_dtype}": layer.cache_dtype != "auto"}
        heading = describe_layers(count, layer.cache, layer.window, traits, " for each GPU")
        yield Finding("ok", _SUBJECT, f"{heading}\n{_kernels(layer, chip, found.batch_invariant)}")
    if found.indexer:
        yield Finding("note", _SUBJECT, f"Weft's indexer takes the place of vLLM's: {found.indexer}")
    if others:
        yield Finding("note", _SUBJECT, f"some layers bypass Weft, by the model's choice or yours: {others}")


def _kernels(layer: Any, chip: Chip, batch_invariant: bool) -> str:
    prefill = layer.other_prefill or name_kernel(layer.prefill, chip, "prefill", batch_invariant=batch_invariant)
    if layer.sparse:
        sparse = f"sparse attention: {name_kernel(layer.decode, chip, 'sparse')}"
        return sparse if layer.prefill is None else f"{sparse}; dense prefill: {prefill}"
    return f"prefill: {prefill}; decode: {name_kernel(layer.decode, chip, 'decode', batch_invariant=batch_invariant)}"


def _failure(error: Exception) -> Finding:
    text = one_line(error)
    if re.search(r"\bWEFT\b", text):
        reasons = re.sub(r"""^Selected backend .* Reason: \[["'](.*)["']\]$""", r"\1", text)
        return Finding("problem", _SUBJECT, f"refuses to start: {reasons}", f"{_OMIT} Or change a flag that is named.")
    remedy = (
        "Mend the name, your access or the flags, if the error is about them. "
        "If vLLM serves the model, `weft-attn compare MODEL --against auto` tries it on Weft."
    )
    detail = f"cannot build the model without weights: {type(error).__name__}: {text}"
    return Finding("problem", _SUBJECT, detail, remedy)
