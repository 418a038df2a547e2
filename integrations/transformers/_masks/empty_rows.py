"""Queries that see no key, such as left padding in a decoder.

The kernels give them zero, and eager attention the mean of all values. Recurrent, convolution and pooling layers can
carry such rows into real tokens, so they get eager's mean unless the model is known to have no such layer.
"""

import torch
from torch import Tensor

# Only attention mixes these models' tokens, so they are saved a pass over each prefill's output.
ATTENTION_ONLY = (
    "deepseek_v3",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_oss",
    "llama",
    "llama4_text",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)


def fill_empty_rows(out: Tensor, v: Tensor, empty: Tensor) -> Tensor:
    """`out` is `[batch, queries, heads, dim]`, `empty` broadcasts to it, and `v` is `[batch, kv_heads, keys, dim]`."""
    means = v.mean(2, dtype=out.dtype).repeat_interleave(out.shape[2] // v.shape[1], 1)
    return torch.where(empty, means[:, None], out).contiguous()
