"""Times a vision encoder's attention beside vLLM's FlashAttention-3, over packed images, with Weft's planning."""

import statistics
from itertools import accumulate

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

import weft_attn
from weft_attn.integrations.cli._bench.timing import CAREFUL, microseconds

HEADS, LAYERS = 16, 8
IMAGES = [1024], [4096], [16384], [2500] * 4, [576] * 16, [64] * 128  # the patches of each


def measure(dim: int, lengths: list[int]) -> tuple[float, float]:
    q, k, v = torch.randn(sum(lengths), 3, HEADS, dim, dtype=torch.bfloat16, device="cuda").unbind(1)
    offsets, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda"), max(lengths)
    calls = (
        lambda layer: weft_attn.ragged_attention(q, k, v, offsets, offsets),
        lambda layer: flash_attn_varlen_func(q, k, v, longest, offsets, longest, offsets, fa_version=3),
    )
    torch.testing.assert_close(calls[0](0), calls[1](0), atol=0.02, rtol=0.02)
    ours, theirs = (microseconds(call, LAYERS, CAREFUL._replace(rest_seconds=0.05)) for call in calls)
    return ours, theirs


if __name__ == "__main__":
    for dim in 64, 72, 80:
        speed_ups = []
        for lengths in IMAGES:
            ours, theirs = measure(dim, lengths)
            speed_ups.append(theirs / ours)
            print(f"d{dim} {len(lengths)}x{lengths[0]}: Weft {ours:.1f} µs, FA3 {theirs:.1f} µs")
        print(f"d{dim}: {statistics.geometric_mean(speed_ups):.2f} times as fast, and at least {min(speed_ups):.2f}")
