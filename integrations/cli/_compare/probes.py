"""What `compare` does in each process that holds the model, or a part of it. Results are plain, to cross vLLM's RPC."""

import torch

from weft_attn import telemetry

_BITS = {torch.bfloat16: torch.int16, torch.float16: torch.int16, torch.float32: torch.int32}
_NUDGED_ONE_IN = 64


@torch.inference_mode()
def nudge(model: torch.nn.Module, column: int) -> None:
    """Flip the last bit of a few weights, in place for the sake of CUDA graphs. A second call undoes it.

    That is less than the weights lost when they were rounded. But it makes later roundings fall differently, as
    another right attention kernel does, and the model amplifies both alike.
    """
    for weight in (parameter.data for parameter in model.parameters()):
        if type(weight) is torch.Tensor and weight.dtype in _BITS and weight.ndim:
            weight.view(_BITS[weight.dtype])[..., column::_NUDGED_ONE_IN].bitwise_xor_(1)


def activity(_: torch.nn.Module) -> list[tuple[str, str, int, int]]:
    """The fields of a `Kernel`, for all that ran so far."""
    telemetry.flush()
    totals = telemetry.snapshot().activity.items()
    return [(series.kernel, series.tier, int(total.launches), int(total.saved_bytes)) for series, total in totals]
