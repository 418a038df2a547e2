"""HY V4 takes its fused hyper-connections on any GPU, but vLLM builds their kernels only from sm_90 on."""

from torch import Tensor, nn
from vllm.models.hy_v4.nvidia.hc import HYV4HCHeadLayer, HYV4HCLayer, IHCBoundary
from vllm.models.hy_v4.nvidia.triton_ihc import triton_ihc_post, triton_ihc_pre


class WeftBoundary(IHCBoundary):
    """As in the fused kernel, the channels' mix reaches the norm in float32.

    vLLM's unfused layers round it first, which changes the keys that the indexer lists.
    """

    def forward(
        self, residual: Tensor, x: Tensor | None = None, post_gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        gate, norm = self._pre, self._norm
        channels = residual if x is None else triton_ihc_post(x, residual, post_gates)
        mix, next_gates = triton_ihc_pre(
            channels.float(), gate.hc_fn.weight, gate.hc_scale, gate.hc_base, gate.magnitude, gate.hc_eps,
            gate.layernorm_epsilon,
        )  # fmt: skip
        power = mix.square().mean(1, keepdim=True) + norm.variance_epsilon  # torch's rms_norm may compile a kernel
        return channels, (mix * power.rsqrt() * norm.weight).to(channels.dtype), next_gates


def unfuse(module: nn.Module) -> None:
    if isinstance(module, IHCBoundary):
        module.__class__ = WeftBoundary
    elif isinstance(module, HYV4HCLayer):
        module.fused_post = False
    elif isinstance(module, HYV4HCHeadLayer):
        module.packed_gate = None  # here the fused kernel rounds as the unfused layers do
