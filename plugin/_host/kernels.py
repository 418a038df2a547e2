"""Which kernels a layer gets."""

from typing import NamedTuple

import torch

from weft_attn._arguments.options import Options
from weft_attn._base.chip import Chip, chip_for
from weft_attn._base.shape import Shape, make_shape
from weft_attn._dispatch.attention import constraints_of
from weft_attn._heuristics import hopper_mla, hopper_prefill
from weft_attn._heuristics.chooser import choose_kernel

__all__ = ["MAX_MLA_QUERIES", "Shape", "explain", "explain_sparse", "make_shape", "runs_kernels", "takes_fp8_queries"]

MAX_MLA_QUERIES = hopper_mla.MAX_QUERIES


class Explanation(NamedTuple):
    tier: str
    reason: str | None  # of a fallback


def explain(
    shape: Shape, chip: Chip, *, decode: bool, batch_invariant: bool = False, bias: bool = False
) -> Explanation:
    """The kernel of a long prompt or of a one-token decode, under the present settings."""
    constraints = constraints_of(shape, chip, Options(batch_invariant=batch_invariant))
    if bias:
        constraints = constraints._replace(features=constraints.features | {"bias"})
    kernel, fallback = choose_kernel("decode" if decode else "prefill", shape, chip, constraints)
    return Explanation(kernel.tier, fallback and fallback.reason)


def explain_sparse(shape: Shape, chip: Chip) -> Explanation:
    """The kernel of `sparse_attention`. An `fp8_ds_mla` cache counts as float8_e4m3fn."""
    kernel, fallback = choose_kernel("sparse", shape, chip, constraints_of(shape, chip, Options()))
    return Explanation(kernel.tier, fallback and fallback.reason)


def takes_fp8_queries(head_dim: int) -> bool:
    """Whether the Hopper prefill multiplies FP8 queries with an FP8 cache as it is, which is faster."""
    return hopper_prefill.takes_head_size(head_dim, torch.float8_e4m3fn)


def runs_kernels(device: torch.device) -> bool:
    """If not, the reference serves the device."""
    return chip_for(device) is not None
