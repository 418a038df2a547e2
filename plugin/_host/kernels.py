"""Which kernels a layer gets."""

from typing import NamedTuple

import torch

from weft_attn._arguments.options import Options
from weft_attn._base.chip import Chip, chip_for
from weft_attn._base.shape import Shape, make_shape, row_bytes
from weft_attn._dispatch.attention import constraints_of
from weft_attn._heuristics import hopper_mla, hopper_prefill
from weft_attn._heuristics.chooser import as_decode, choose_kernel
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn._heuristics.registry import Phase

__all__ = [
    "DECODE_QUERIES", "MAX_MLA_QUERIES", "Phase", "Shape", "explain", "make_shape", "row_bytes", "runs_kernels",
    "takes_fp8_queries",
]  # fmt: skip

MAX_MLA_QUERIES = hopper_mla.MAX_QUERIES


class Explanation(NamedTuple):
    tier: str
    reason: str | None  # of a fallback


def explain(
    shape: Shape, chip: Chip, phase: Phase, *, batch_invariant: bool = False, bias: bool = False
) -> Explanation:
    """The kernel of a long prompt, a long one-token decode or `sparse_attention`, under the present settings.

    An `fp8_ds_mla` cache counts as float8_e4m3fn.
    """
    constraints = constraints_of(shape, chip, Options(batch_invariant=batch_invariant))
    if bias:
        constraints = constraints._replace(features=constraints.features | {"bias"})
    kernel, fallback = choose_kernel(phase, shape, chip, constraints)
    if phase == "decode" and shape.page_size is not None:
        prefill, _ = choose_kernel("prefill", shape, chip, constraints)
        kernel = as_decode(prefill, shape, constraints._replace(max_query_length=1)) or kernel
    return Explanation(kernel.tier, fallback and fallback.reason)


def takes_fp8_queries(head_dim: int) -> bool:
    """Whether the Hopper prefill multiplies FP8 queries with an FP8 cache as it is, which is faster."""
    return hopper_prefill.takes_head_size(head_dim, bits=8)


def runs_kernels(device: torch.device) -> bool:
    """If not, the reference serves the device."""
    return chip_for(device) is not None
