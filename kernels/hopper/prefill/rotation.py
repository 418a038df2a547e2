"""The Hadamard rotation of q and of the sums, on the tensor cores. Butterflies alone would take as long as four tiles.

Each 64 columns are multiplied by a matrix of their own, which holds their signs. Butterflies join wider blocks.
"""

from weft_attn.kernels.hopper.gluon import (
    Shared,
    fence_async_shared,
    gl,
    jit,
    product_layout,
    swizzle,
    sync_warps,
    warpgroup_mma,
)
from weft_attn.kernels.hopper.prefill.pipeline import WG_ROWS, ItemPipeline, q_stage
from weft_attn.kernels.hopper.prefill.tiles import as_dtype, concatenate, for_rows_of, halves
from weft_attn.kernels.steps.rotation import half_range, normalisers, signs
from weft_attn.kernels.tiles.formats import rotation_block
from weft_attn.kernels.tiles.views import View

_SIDE = gl.constexpr(64)
_ENTRY = gl.constexpr(2.0)  # float16 and bfloat16 give it the same bits


@jit
def make_matrices(view: View, COLUMNS: gl.constexpr) -> gl.tuple:
    BLOCK: gl.constexpr = min(rotation_block(view.encoding, view.width), _SIDE)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = gl.arange(0, _SIDE, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, _SIDE, gl.SliceLayout(0, LAYOUT))[None, :]
    common = row & column & (BLOCK - 1)
    is_odd = 0x96 >> ((common ^ common >> 3) & 7) & 1
    hadamard = gl.where(row // BLOCK == column // BLOCK, _ENTRY - 2 * _ENTRY * is_odd, 0.0)
    matrices: gl.tuple = ()
    for first in gl.static_range(0, COLUMNS, _SIDE):
        matrix = (hadamard * signs(view, row + first)).to(gl.float16)
        matrices += (gl.allocate_shared_memory(gl.float16, [_SIDE, _SIDE], swizzle(_SIDE, 16), matrix),)
    fence_async_shared()
    return matrices


@jit
def _butterflies(view: View, parts: gl.tuple) -> gl.tuple:
    """Those between tiles of 64 columns."""
    if rotation_block(view.encoding, view.width) < len(parts) * _SIDE or len(parts) == 1:
        return parts
    else:
        low, high = _butterflies(view, parts[: len(parts) // 2]), _butterflies(view, parts[len(parts) // 2 :])
        sums: gl.tuple = ()
        differences: gl.tuple = ()
        for i in gl.static_range(len(low)):
            sums, differences = sums + (low[i] + high[i],), differences + (low[i] - high[i],)
        return sums + differences


@jit
def _multiply(tile: Shared | gl.tensor, matrix: Shared) -> gl.tensor:
    return warpgroup_mma(tile, matrix, gl.zeros([WG_ROWS, _SIDE], gl.float32, product_layout(_SIDE)), use_acc=False)


@jit
def _gain(view: View) -> gl.tensor:
    return rotation_block(view.encoding, view.width) ** -0.5 / _ENTRY


@jit
def _whole(parts: gl.tuple) -> gl.tensor:
    return (
        parts[0] if len(parts) == 1 else concatenate(_whole(parts[: len(parts) // 2]), _whole(parts[len(parts) // 2 :]))
    )


@jit
def _parts(tile: gl.tensor) -> gl.tuple:
    if tile.shape[1] == _SIDE:
        return (tile,)
    else:
        left, right = halves(tile)
        return _parts(left) + _parts(right)


@jit
def _put_back(items: ItemPipeline, ordinal: gl.tensor, rest: gl.tensor, WG: gl.constexpr) -> None:
    """The columns of q that are not held."""
    as_dtype(items.q[1].index(q_stage(ordinal, WG, 1)), gl.float16).store(rest.to(gl.float16))
    fence_async_shared()
    sync_warps()


@jit
def rotate_q(
    items: ItemPipeline, ordinal: gl.tensor, k: View, matrices: gl.tuple, WG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The held columns in float16, and each row's factor."""
    parts: gl.tuple = ()
    for i in gl.static_range(len(items.q)):
        tile = items.q[i].index(q_stage(ordinal, WG, i))
        for first in gl.static_range(0, gl.constexpr(tile.shape[1]), _SIDE):
            parts += (_multiply(tile.slice(first, _SIDE, 1), as_dtype(matrices[len(parts)], tile.dtype)),)
    held, factors = half_range(_whole(_butterflies(k, parts)))
    if len(items.q) == 2:
        held, rest = halves(held)
        _put_back(items, ordinal, rest, WG)
    return held.to(gl.float16), factors * _gain(k)


@jit
def convert_q(items: ItemPipeline, ordinal: gl.tensor, WG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Likewise, for keys in float16 that are not rotated."""
    held = items.q[0].index(WG).load(product_layout(items.q[0].shape[2]))
    largest = gl.max(gl.abs(held), 1)
    if len(items.q) == 2:
        rest = items.q[1].index(q_stage(ordinal, WG, 1)).load(product_layout(items.q[1].shape[2]))
        largest = gl.maximum(largest, for_rows_of(gl.max(gl.abs(rest), 1), held))
    down, factors = normalisers(largest)
    if len(items.q) == 2:
        _put_back(items, ordinal, rest * for_rows_of(down, rest)[:, None], WG)
    return (held * down[:, None]).to(gl.float16), factors


@jit
def rotate_back(acc: gl.tensor, v: View, matrices: gl.tuple) -> gl.tensor:
    scaled, factors = half_range(acc)
    parts: gl.tuple = ()
    mixed = _butterflies(v, _parts(scaled))
    for i in gl.static_range(len(mixed)):
        operand = gl.convert_layout(mixed[i].to(gl.float16), gl.DotOperandLayout(0, product_layout(_SIDE), 2), True)
        parts += (_multiply(operand, matrices[i].permute((1, 0))),)
    return gl.convert_layout(_whole(parts), acc.type.layout, True) * (factors * _gain(v))[:, None]
