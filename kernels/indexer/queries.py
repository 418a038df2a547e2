"""Quantises the indexer's queries. A head's scale passes through its relu, and so joins its weight."""

import torch
import triton
import triton.language as tl

from weft_attn.kernels.indexer.quantization import DIM, hadamard, quantize
from weft_attn.kernels.runtime.launch import Launcher

_ROWS = tl.constexpr(16)  # a program's. A row is one head of one token


@Launcher
@triton.jit(do_not_specialize=["weights", "weights_stride", "tokens"])
def _quantize_index_queries(
    q: tl.tensor, weights: tl.tensor, weights_stride: tl.tensor, codes: tl.tensor, scaled_weights: tl.tensor,
    tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    live, element = row // HEADS < tokens, row[:, None] * DIM + tl.arange(0, DIM)[None, :]
    heads = tl.load(q + element, live[:, None], 0.0)
    quantized, scales = quantize(hadamard(heads) if ROTATED else heads)
    weight = tl.load(weights + row // HEADS * weights_stride + row % HEADS, live, 0.0).to(tl.float32)
    tl.store(codes + element, quantized, live[:, None])
    tl.store(scaled_weights + row, weight * scales * scale, live)


def quantize_queries(
    q: torch.Tensor, weights: torch.Tensor, codes: torch.Tensor, scaled_weights: torch.Tensor, scale: float,
    rotated: bool,
) -> None:  # fmt: skip
    tokens, heads = weights.shape
    programs = triton.cdiv(tokens * heads, _ROWS.value)
    _quantize_index_queries(
        programs, q, weights, weights.stride(0), codes, scaled_weights, tokens, scale, heads, rotated
    )
