"""The stand-alone combine. No server calls it at each step, so nothing of a call is kept."""

from torch import Tensor
from torch.autograd.graph import increment_version

from weft_attn._dispatch import problems
from weft_attn._dispatch.prepared import PreparedCall
from weft_attn.kernels.portable.combine import combine
from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.tiles.views import view
from weft_attn.telemetry import _recorder


class Combine(PreparedCall):
    def launch(
        self, outputs: Tensor, lses: Tensor, sinks: Tensor | None, offsets: Tensor | None, out: Tensor, lse: Tensor
    ) -> None:
        increment_version(out)
        while outputs.ndim < 5:
            outputs, lses, out, lse = outputs[:, None], lses[:, None], out[None], lse[None]
        result = Result(view(out), view(lse[..., None]), problems.contiguous(sinks))
        combine(outputs, lses, result, problems.contiguous(offsets), _recorder.timer(out.device, "combine"))
