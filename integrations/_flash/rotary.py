"""The rotary embedding of a cache's new keys and their queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from weft_attn.integrations._checks import check_axes, check_index, check_range
from weft_attn.integrations._flash.packing import Packing


class Rotary(NamedTuple):
    cos: Tensor  # [positions, rotary_dim / 2]
    sin: Tensor
    interleaved: bool  # neighbouring columns turn together, and not those half of rotary_dim apart
    starts: Tensor | None  # the position of each request's first new token, if it is not its place in the cache


def make_rotary(cos: Tensor | None, sin: Tensor | None, interleaved: bool, starts: Tensor | None) -> Rotary | None:
    if cos is None and sin is None and starts is None:
        return None
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin go together, and rotary_seqlens needs both")
    for name, table in ("rotary_cos", cos), ("rotary_sin", sin):
        check_axes(name, table, ("positions", "rotary_dim / 2"))
    if cos.shape != sin.shape:
        raise ValueError(f"rotary_cos {list(cos.shape)} and rotary_sin {list(sin.shape)} must have one shape")
    return Rotary(cos, sin, interleaved, starts)


def embed(
    rotary: Rotary, q: Tensor, queries: Packing, k: Tensor, keys: Packing, cached: Tensor, queries_advance: bool
) -> tuple[Tensor, Tensor]:
    """Rotated copies of packed q and k. Unless `queries_advance`, all of a request's are at its first new position."""
    if q.itemsize == 1 or k.itemsize == 1:
        raise NotImplementedError("rotary_cos and rotary_sin cannot turn 8-bit q or k: rotate before quantising")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k has a head size of {k.shape[-1]}, but q has one of {q.shape[-1]}")
    if 2 * rotary.cos.shape[1] > q.shape[-1]:
        raise ValueError(f"rotary_cos turns {2 * rotary.cos.shape[1]} columns, but the head size is {q.shape[-1]}")
    if rotary.starts is not None:
        check_index("rotary_seqlens", rotary.starts, ("batch",), q, cached.shape[0])
    starts = cached if rotary.starts is None else rotary.starts
    positions = keys.count_from(starts)
    if keys.each is not None and keys.each == queries.each and (queries_advance or keys.each == 1):
        both = _turn(torch.cat([q, k], 1), rotary, positions)  # in half the launches
        return both[:, : q.shape[1]], both[:, q.shape[1] :]
    query_positions = queries.count_from(starts) if queries_advance else queries.fill_unowned(queries.spread(starts), 0)
    return _turn(q.clone(), rotary, query_positions), _turn(k.clone(), rotary, positions)


def _turn(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    """In place, and in float32."""
    rows, pairs = rotary.cos.shape
    check_range("a new token's position", positions, rows - 1, "the last row of rotary_cos")
    cos, sin = (table.index_select(0, positions).float().unsqueeze(1) for table in (rotary.cos, rotary.sin))
    if rotary.interleaved:
        real, imaginary = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        real, imaginary = x[..., :pairs], x[..., pairs : 2 * pairs]
    turned = torch.addcmul(real * cos, imaginary, sin, value=-1), torch.addcmul(imaginary * cos, real, sin)
    real.copy_(turned[0])
    imaginary.copy_(turned[1])
    return x
