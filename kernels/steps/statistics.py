"""The row statistics from which the backward pass recomputes the weights and their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.steps.softmax import to_base_2
from weft_attn.kernels.tiles.items import Rows, at_rows
from weft_attn.kernels.tiles.views import Table, View, load_columns

# Huge scores and their log-sum-exp come back a few ulps off. Lowered by that, it still gives a row's best key weight 1.
_HUGE_SCORE, _ROUNDING = tl.constexpr(2.0**12), tl.constexpr(2.0**-20)


class Upstream(NamedTuple):
    """The output's gradient, and the float32 row statistics that the first kernel leaves for the others."""

    d_out: View
    deltas: Table  # the mean of the weights' gradients, less the gradient of the log-sum-exp
    bases: Table  # a weight is 2 ** (score - base)
    norms: Table | None  # times this, under a bias: a huge one leaves a log-sum-exp no digits for the row sum
    huge: tl.tensor  # for each request, whether a row's scores are huge
    seal: None = None  # as in `Result`


class RowStats(NamedTuple):
    """A tile of rows of `Upstream`."""

    d_out: tl.tensor
    delta: tl.tensor
    base: tl.tensor
    norm: tl.tensor


@triton.jit
def _load_rows(view: View, rows: Rows) -> tl.tensor:
    return load_columns(view, at_rows(view, rows), rows.live, 0, view.padded)


@triton.jit
def base_from_lse(result: Result, rows: Rows) -> tl.tensor:
    base = to_base_2(tl.load(at_rows(result.lse, rows), rows.live, 0.0))
    return base - tl.where(tl.abs(base) > _HUGE_SCORE, tl.abs(base) * _ROUNDING, 0.0)


@triton.jit
def has_huge_scores(stats: RowStats, rows: Rows) -> tl.tensor:
    return tl.max(((tl.abs(stats.base) > _HUGE_SCORE) & rows.live).to(tl.int32)) != 0


@triton.jit
def store_stats(upstream: Upstream, result: Result, rows: Rows, base: tl.tensor, norm: tl.tensor) -> RowStats:
    """Complete the rows' statistics. `upstream.deltas` comes in with the negated gradient of the log-sum-exp."""
    d_out, deltas = _load_rows(upstream.d_out, rows), at_rows(upstream.deltas, rows)
    delta = tl.load(deltas, rows.live, 0.0) + tl.sum(d_out.to(tl.float32) * _load_rows(result.out, rows), 1)
    stats = RowStats(d_out, delta, tl.where(base == -float("inf"), 0.0, base), norm)
    tl.store(at_rows(upstream.bases, rows), stats.base, rows.live)
    if upstream.norms is not None:
        tl.store(at_rows(upstream.norms, rows), norm, rows.live)
    tl.store(upstream.huge + rows.request, True, has_huge_scores(stats, rows))
    tl.debug_barrier()  # several threads read each delta
    tl.store(deltas, delta, rows.live)
    return stats


@triton.jit
def load_stats(upstream: Upstream, rows: Rows) -> RowStats:
    """A row that is not live has a zero q, output gradient and delta, and so adds nothing."""
    delta = tl.load(at_rows(upstream.deltas, rows), rows.live, 0.0)
    base = tl.load(at_rows(upstream.bases, rows), rows.live, 0.0)
    norm = base if upstream.norms is None else tl.load(at_rows(upstream.norms, rows), rows.live, 0.0)
    return RowStats(_load_rows(upstream.d_out, rows), delta, base, norm)
