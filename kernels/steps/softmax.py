"""The online softmax. Scores, row maxes and partial log-sum-exps are in base 2."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
_HUGE, _LOWEST = tl.constexpr(2.0**100), tl.constexpr(2.0**104 - 2.0**128)
COARSE = tl.constexpr(2.0**26)  # past it, float32 rounds a score by 4 or more


class Softmax(NamedTuple):
    """Attention over the keys seen so far. A row that has seen none has a max of -inf and a sum of 0."""

    row_max: tl.tensor  # [rows], the largest score
    row_sum: tl.tensor  # [rows], the sum of 2 ** (score - row_max)
    acc: tl.tensor  # [rows, width], the sum of 2 ** (score - row_max) * value


class Partial(NamedTuple):
    """Normalised attention over one split of the keys. Its weight among the others is `row_sum * 2 ** lse`."""

    out: tl.tensor
    lse: tl.tensor
    row_sum: tl.tensor  # 1, unless `lse` is the row max alone: a huge bias leaves it no digits for the sum


@triton.jit
def to_base_2(logit: tl.tensor) -> tl.tensor:
    """Additive masks hold the lowest finite number, which has to stay finite. Huge logits need only their order."""
    logit = logit.to(tl.float32)
    return logit + tl.minimum(tl.maximum(logit, -_HUGE), _HUGE) * (LOG2_E - 1)


@triton.jit
def to_base_e(score: tl.tensor) -> tl.tensor:
    return score - tl.minimum(tl.maximum(score, -_HUGE * LOG2_E), _HUGE * LOG2_E) * (1 - 1 / LOG2_E)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Softmax:
    row_max, row_sum = tl.full([ROWS], -float("inf"), tl.float32), tl.full([ROWS], 0.0, tl.float32)
    return Softmax(row_max, row_sum, tl.full([ROWS, WIDTH], 0.0, tl.float32))


@triton.jit
def update_max(row_max: tl.tensor, other_max: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new row max, the finite base to subtract from new scores, and the factor that rescales older terms."""
    new_max = tl.maximum(row_max, other_max)
    base = tl.maximum(new_max, _LOWEST)
    return new_max, base, tl.exp2(row_max - base)


@triton.jit
def exponentiate(
    row_max: tl.tensor, scores: tl.tensor, unit: tl.tensor, SLACK: tl.constexpr = 0
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new row max, the weights of a tile of scores that `unit` puts in base 2, and the factor for older terms.

    A multiply-add takes the rounded max from each exact product, so a huge max's own weight would overflow or vanish.
    Its tile's unit is cut to a power of two, which rounds nothing, and moves a weight no more than rounding its score.

    A row max stays while no score is more than SLACK above it. Few tiles then need older terms rescaled, but a row's
    largest weight is rounded too, where it would have been 1.
    """
    top = tl.max(scores, 1)
    peak = tl.where(top * unit - row_max > SLACK, top * unit, row_max) if SLACK else top * unit
    row_max, base, rescale = update_max(row_max, peak)
    coarse = (tl.abs(top * unit) > COARSE) & (top * unit == base)
    unit = tl.where(coarse, (tl.cast(unit, tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), unit)
    return row_max, tl.exp2(tl.fma(scores, unit[:, None], -tl.where(coarse, top * unit, base)[:, None])), rescale


@triton.jit
def _weigh(weights: tl.tensor, values: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """acc + weights @ values, whose one, two or four tiles stand side by side."""
    if len(values) == 1:
        acc = tl.dot(weights, values[0], acc, input_precision="ieee")
    else:
        left, right = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        left = _weigh(weights, values[: len(values) // 2], left)
        right = _weigh(weights, values[len(values) // 2 :], right)
        acc = tl.join(left, right).permute(0, 2, 1).reshape(acc.shape)
    return acc


@triton.jit
def ordered_sum(tile: tl.tensor, RUN: tl.constexpr = 1) -> tl.tensor:
    """Each row's sum, two terms at a time, so that its bits do not depend on how the tile is spread over threads.

    Runs of so many columns are added to their neighbours. The order leaves a product's shuffles to the last four terms.
    """
    COLUMNS: tl.constexpr = tile.shape[1]
    if COLUMNS == 2:
        return tl.sum(tile, 1)
    else:
        pairs = tile.reshape(tile.shape[0], COLUMNS // (2 * RUN), 2, RUN)
        return ordered_sum(tl.sum(pairs, 2).reshape(tile.shape[0], COLUMNS // 2), 4 if COLUMNS > 8 else 1)


@triton.jit
def add_keys(
    softmax: Softmax, scores: tl.tensor, unit: tl.tensor, values: tl.tuple, kept: tl.tensor | None,
    ORDERED: tl.constexpr,
) -> Softmax:  # fmt: skip
    """Add [rows, keys] scores and the tiles of their values. A weight that is not kept counts in the row sum."""
    row_max, weights, rescale = exponentiate(softmax.row_max, scores, unit)
    survivors = weights if kept is None else tl.where(kept, weights, 0.0)
    acc = _weigh(survivors.to(values[0].dtype), values, softmax.acc * rescale[:, None])
    return Softmax(row_max, softmax.row_sum * rescale + (ordered_sum(weights) if ORDERED else tl.sum(weights, 1)), acc)


@triton.jit
def add_partials(softmax: Softmax, partials: Partial) -> Softmax:
    """Add partial results: [splits, rows] log-sum-exps, [splits, rows, width] outputs. Empty ones may hold NaN.

    With splits outermost, each thread sums its own elements, and none waits for another.
    """
    row_max, base, rescale = update_max(softmax.row_max, tl.max(partials.lse, 0))
    weights = tl.exp2(partials.lse - base[None, :]) * partials.row_sum
    outputs = tl.where((partials.lse == -float("inf"))[:, :, None], 0.0, partials.out)
    acc = softmax.acc * rescale[:, None] + tl.sum(weights[:, :, None] * outputs, 0)
    return Softmax(row_max, softmax.row_sum * rescale + tl.sum(weights, 0), acc)


@triton.jit
def add_partial(softmax: Softmax, partial: Partial) -> Softmax:
    """Add one partial result."""
    row_max, base, rescale = update_max(softmax.row_max, partial.lse)
    weight = tl.exp2(partial.lse - base) * partial.row_sum
    row_sum = softmax.row_sum * rescale + weight
    return Softmax(row_max, row_sum, softmax.acc * rescale[:, None] + partial.out * weight[:, None])


@triton.jit
def add_softmax(softmax: Softmax, other: Softmax) -> Softmax:
    """Add attention over other keys. If either is empty, the result has the bits of the other."""
    row_max, base, rescale = update_max(softmax.row_max, other.row_max)
    weight = tl.exp2(other.row_max - base)
    row_sum = softmax.row_sum * rescale + other.row_sum * weight
    return Softmax(row_max, row_sum, softmax.acc * rescale[:, None] + other.acc * weight[:, None])


@triton.jit
def add_sink(softmax: Softmax, sink: tl.tensor) -> Softmax:
    """Add one natural-log logit a row, which has no value."""
    score = to_base_2(sink)
    row_max, base, rescale = update_max(softmax.row_max, score)
    return Softmax(row_max, softmax.row_sum * rescale + tl.exp2(score - base), softmax.acc * rescale[:, None])


@triton.jit
def normalise(softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """The output and its log-sum-exp: 0 and -inf for a row that saw nothing."""
    row_sum = tl.where(softmax.row_sum == 0.0, 1.0, softmax.row_sum)
    return softmax.acc * (1.0 / row_sum)[:, None], softmax.row_max + tl.log2(row_sum)


@triton.jit
def as_partial(softmax: Softmax, KEEPS_ROW_SUMS: tl.constexpr) -> Partial:
    out, lse = normalise(softmax)
    return Partial(out, softmax.row_max, softmax.row_sum) if KEEPS_ROW_SUMS else Partial(out, lse, 1.0)
