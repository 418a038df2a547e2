"""The online softmax. Scores, peaks and partial log-sum-exps are in base 2."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
_HUGE = tl.constexpr(2.0**100)


class Softmax(NamedTuple):
    """Attention over the keys seen so far. A row that has seen none has a peak of -inf and a total of 0."""

    peak: tl.tensor  # [rows], the largest score
    total: tl.tensor  # [rows], the sum of 2 ** (score - peak)
    acc: tl.tensor  # [rows, width], the sum of 2 ** (score - peak) * value


class Part(NamedTuple):
    """Finished attention over some of the keys. Its weight among other parts is `total * 2 ** lse`."""

    out: tl.tensor
    lse: tl.tensor
    total: tl.tensor  # 1, unless `lse` is the peak alone: beside a huge bias, it has no digits left for the total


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
    return Softmax(
        tl.full([ROWS], -float("inf"), tl.float32),
        tl.full([ROWS], 0.0, tl.float32),
        tl.full([ROWS, WIDTH], 0.0, tl.float32),
    )


@triton.jit
def raise_peak(peak: tl.tensor, challenger: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new peak, the finite base to subtract from new scores, and the factor by which older terms fade."""
    new_peak = tl.maximum(peak, challenger)
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    return new_peak, base, tl.exp2(peak - base)


@triton.jit
def _weigh(weights: tl.tensor, values: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """acc + weights @ values, whose one or two tiles stand side by side."""
    if len(values) == 1:
        acc = tl.dot(weights, values[0], acc, input_precision="ieee")
    else:
        left, right = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        left = tl.dot(weights, values[0], left, input_precision="ieee")
        right = tl.dot(weights, values[1], right, input_precision="ieee")
        acc = tl.join(left, right).permute(0, 2, 1).reshape(acc.shape)
    return acc


@triton.jit
def _ordered_sum(tile: tl.tensor) -> tl.tensor:
    """Each row's sum, by halves, so that its bits do not depend on how the tile is spread over threads."""
    if tile.shape[1] == 2:
        return tl.sum(tile, 1)
    else:
        return _ordered_sum(tl.sum(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2), 1))


@triton.jit
def add_keys(
    softmax: Softmax, scores: tl.tensor, unit: tl.tensor, values: tl.tuple, kept: tl.tensor | None,
    ORDERED: tl.constexpr,
) -> Softmax:  # fmt: skip
    """Take in [rows, keys] scores and the tiles of their values. A weight that is not kept counts in the total."""
    peak, base, fade = raise_peak(softmax.peak, tl.max(scores, 1) * unit)
    weights = tl.exp2(scores * unit - base[:, None])
    survivors = weights if kept is None else tl.where(kept, weights, 0.0)
    acc = _weigh(survivors.to(values[0].dtype), values, softmax.acc * fade[:, None])
    return Softmax(peak, softmax.total * fade + (_ordered_sum(weights) if ORDERED else tl.sum(weights, 1)), acc)


@triton.jit
def add_parts(softmax: Softmax, parts: Part) -> Softmax:
    """Take in finished parts: [parts, rows] log-sum-exps, [parts, rows, width] outputs. Empty ones may hold NaN.

    With parts outermost, each thread sums its own elements, and none waits for another.
    """
    peak, base, fade = raise_peak(softmax.peak, tl.max(parts.lse, 0))
    weights = tl.exp2(parts.lse - base[None, :]) * parts.total
    outputs = tl.where((parts.lse == -float("inf"))[:, :, None], 0.0, parts.out)
    acc = softmax.acc * fade[:, None] + tl.sum(weights[:, :, None] * outputs, 0)
    return Softmax(peak, softmax.total * fade + tl.sum(weights, 0), acc)


@triton.jit
def fold_part(softmax: Softmax, part: Part) -> Softmax:
    """Take in one finished part. With no reduction, the bits are the same in any layout; an empty part changes none."""
    peak, base, fade = raise_peak(softmax.peak, part.lse)
    weight = tl.exp2(part.lse - base) * part.total
    return Softmax(peak, softmax.total * fade + weight, softmax.acc * fade[:, None] + part.out * weight[:, None])


@triton.jit
def add_sink(softmax: Softmax, sink: tl.tensor) -> Softmax:
    """Take in one natural-log logit a row, which has no value."""
    score = to_base_2(sink)
    peak, base, fade = raise_peak(softmax.peak, score)
    return Softmax(peak, softmax.total * fade + tl.exp2(score - base), softmax.acc * fade[:, None])


@triton.jit
def normalise(softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """The output and its log-sum-exp: 0 and -inf for a row that saw nothing."""
    total = tl.where(softmax.total == 0.0, 1.0, softmax.total)
    return softmax.acc * (1.0 / total)[:, None], softmax.peak + tl.log2(total)


@triton.jit
def as_part(softmax: Softmax, KEEPS_TOTAL: tl.constexpr) -> Part:
    out, lse = normalise(softmax)
    return Part(out, softmax.peak, softmax.total) if KEEPS_TOTAL else Part(out, lse, 1.0)
