"""`doctor MODEL` for transformers: the kernels that each kind of layer would get."""

from collections.abc import Iterator

from weft_attn._host.kernels import make_shape
from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._doctor.finding import Finding
from weft_attn.integrations.cli._doctor.model_kernels import assumed_chip, name_kernel
from weft_attn.integrations.cli._output import describe_layers
from weft_attn.integrations.transformers._cli.layers import find_layers

_SUBJECT = "transformers"
_OR_VLLM = "To ask about vLLM alone, give --host vllm."
_OTHER = f"Use another attn_implementation for this model. {_OR_VLLM}"
_COMPARE = f"If transformers runs the model, `weft-attn compare MODEL --against eager` tries it on Weft. {_OR_VLLM}"


def model_in_transformers(model: str) -> Iterator[Finding]:
    try:
        dtype, layers = find_layers(model)
    except CommandError as error:
        remedy = "Check the name, and your access to it." if isinstance(error.__cause__, OSError) else _COMPARE
        yield Finding("problem", _SUBJECT, str(error), remedy)
        return
    if not layers:
        yield Finding("problem", _SUBJECT, "never runs Weft: no layer attends through its AttentionInterface", _OTHER)
        return
    chip, where = assumed_chip()
    yield Finding("note", _SUBJECT, f"assuming {str(dtype).removeprefix('torch.')} on {where}")
    for layer, count in layers.items():
        heading = describe_layers(count, layer, layer.window, layer.traits)
        try:
            shape = make_shape(layer.heads, layer.kv_heads, layer.head_dim, layer.value_dim, dtype, None, None)
            bias = layer.bias or layer.indexed  # the kernels that take a bias are those that take a mask
            prefill = name_kernel(shape, chip, "prefill", bias=bias)
            decode = name_kernel(shape, chip, "decode", bias=bias)
            if layer.listed:
                decode += f"; sparse decode: {name_kernel(shape, chip, 'sparse')}"
            yield Finding("ok", _SUBJECT, f"{heading}\nprefill: {prefill}; decode: {decode}")
        except (ValueError, TypeError) as error:
            yield Finding("problem", _SUBJECT, f"{heading}\n{error}", _OTHER)
