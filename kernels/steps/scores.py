"""From products of q and k to the scores that enter the softmax: scale, softcap, then biases."""

import inspect
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weft_attn.kernels.steps.softmax import LOG2_E
from weft_attn.kernels.tiles.band import Band, diagonal
from weft_attn.kernels.tiles.items import Item, Rows, row_entries
from weft_attn.kernels.tiles.views import Table, constant, load_head_scale, table


class Scoring(NamedTuple):
    """What changes a score. An option that is None is compiled out."""

    scale: float  # with those of q and k that the host knows
    unit: float  # that puts scores in base 2. Even 1 is no constant, lest the exponent fuse with a product before it
    softcap: float | None
    q_scale: Table | None  # by head
    slopes: Table | None  # by request and head
    root: tl.constexpr  # the slopes multiply the square root of the distance
    linear: tl.constexpr  # no softcap or bias, and a positive scale, which the exponent's multiply-add applies for free


def make_scoring(
    scale: float, q_scale: Table | None, has_bias: bool, *,
    softcap: float | None, alibi_slopes: torch.Tensor | None, alibi_sqrt: bool,
) -> Scoring:  # fmt: skip
    linear = scale > 0 and softcap is None and alibi_slopes is None and not has_bias
    unit = scale * LOG2_E.value if linear else 1.0
    return Scoring(scale, unit, softcap, q_scale, table(alibi_slopes, 2), constant(alibi_sqrt), constant(linear))


OPTIONS = inspect.getfullargspec(make_scoring).kwonlyargs  # which the portable kernel claims, as it has this step


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and the softcap would magnify that; there the series is exact."""
    xx = x * x
    series = x * (1.0 + xx * (-1 / 3 + xx * (2 / 15 + xx * (-17 / 315 + xx * (62 / 2835)))))
    return tl.where(xx < 0.09, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def score(products: tl.tensor, scoring: Scoring, band: Band, item: Item, rows: Rows, key: tl.tensor) -> tl.tensor:
    """A tile's scores. Times `scoring.unit`, they are in base 2."""
    if scoring.q_scale is not None:
        products *= load_head_scale(scoring.q_scale, rows.head, rows.live)[:, None]
    if scoring.linear:
        scores = products
    elif scoring.softcap is None:
        scores = products * (scoring.scale * LOG2_E)
    else:
        scores = _tanh(products * (scoring.scale / scoring.softcap)) * (scoring.softcap * LOG2_E)
    if scoring.slopes is not None:
        slope = tl.load(row_entries(scoring.slopes, rows), rows.live, 0).to(tl.float32) * LOG2_E
        distance = tl.abs(diagonal(band, rows.token, item.queries, item.keys)[:, None] - key[None, :])
        scores -= slope[:, None] * (tl.sqrt(distance.to(tl.float32)) if scoring.root else distance.to(tl.float32))
    return scores


@triton.jit
def head_scales(
    scoring: Scoring, k_scale: Table | None, head: tl.tensor, live: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """For each row, the product of those scales of q and k that come in tensors by head."""
    scales = (head * 0 + 1).to(tl.float32)
    if scoring.q_scale is not None:
        scales *= load_head_scale(scoring.q_scale, head, live)
    if k_scale is not None:
        scales *= load_head_scale(k_scale, head // GROUP, live)
    return scales


@triton.jit
def softcap_slope(products: tl.tensor, scoring: Scoring) -> tl.tensor:
    """The softcap's derivative."""
    capped = _tanh(products * (scoring.scale / scoring.softcap))  # type: ignore[operator]
    return 1.0 - capped * capped
