"""The matrix product, and its operands q and k, which come in one or two column tiles, as their gradients do."""

import triton
import triton.language as tl

from weft_attn.kernels.tiles.views import View, column_tiles, load_columns, store_rows

_MAX_SUM_LENGTH = tl.constexpr(128)
_CHUNK = tl.constexpr(64)


@triton.jit
def multiply_by_chunks(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A float32 product is summed in sequence, and its error grows with the length."""
    CHUNKS: tl.constexpr = a.shape[1] // _CHUNK
    a, b = a.reshape(a.shape[0], CHUNKS, _CHUNK).permute(1, 0, 2), b.reshape(CHUNKS, _CHUNK, b.shape[1])
    return tl.sum(tl.dot(a, b, input_precision="ieee"), 0)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, addend: tl.tensor | None, SWAPPED: tl.constexpr) -> tl.tensor:
    """a @ b + addend. SWAPPED computes its transpose, which can then be a left operand without leaving registers."""
    if addend is None and a.dtype == tl.float32 and a.shape[1] > _MAX_SUM_LENGTH:
        product = multiply_by_chunks(a, b)
    elif SWAPPED:
        flipped = None if addend is None else tl.trans(addend)
        product = tl.trans(tl.dot(tl.trans(b), tl.trans(a), flipped, input_precision="ieee"))
    else:
        product = tl.dot(a, b, addend, input_precision="ieee")
    return product


@triton.jit
def load_operand(view: View, starts: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Rows of q or k, as one or two column tiles."""
    WIDTHS: tl.constexpr = column_tiles(view.width, view.padded)
    tiles: tl.tuple = (load_columns(view, starts, live, 0, WIDTHS[0]).to(DTYPE),)
    if WIDTHS[1] != 0:
        tiles += (load_columns(view, starts, live, WIDTHS[0], WIDTHS[1]).to(DTYPE),)
    return tiles


@triton.jit
def zero_operand(view: View, ROWS: tl.constexpr) -> tl.tuple:
    """A gradient of q or k, in the column tiles of `load_operand`."""
    WIDTHS: tl.constexpr = column_tiles(view.width, view.padded)
    tiles: tl.tuple = (tl.full([ROWS, WIDTHS[0]], 0.0, tl.float32),)
    if WIDTHS[1] != 0:
        tiles += (tl.full([ROWS, WIDTHS[1]], 0.0, tl.float32),)
    return tiles


@triton.jit
def add_to_operand(gradient: tl.tuple, factors: tl.tensor, other: tl.tuple) -> tl.tuple:
    """gradient + factors @ other."""
    sums: tl.tuple = ()
    for i in tl.static_range(len(other)):
        sums += (multiply(factors.to(other[i].dtype), other[i], gradient[i], False),)
    return sums


@triton.jit
def store_operand(view: View, starts: tl.tensor, gradient: tl.tuple, scale: tl.tensor, live: tl.tensor) -> None:
    for i in tl.static_range(len(gradient)):
        column = tl.arange(0, gradient[i].shape[1]) + i * gradient[0].shape[1]
        store_rows(view, starts, column, gradient[i] * scale, live)
