"""The matrix product, in either order of its operands."""

import triton
import triton.language as tl

_MAX_SUM_LENGTH = tl.constexpr(128)
_CHUNK = tl.constexpr(64)


@triton.jit
def _multiply_by_chunks(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A float32 product is summed in sequence, and its error grows with the length."""
    CHUNKS: tl.constexpr = a.shape[1] // _CHUNK
    a, b = a.reshape(a.shape[0], CHUNKS, _CHUNK).permute(1, 0, 2), b.reshape(CHUNKS, _CHUNK, b.shape[1])
    return tl.sum(tl.dot(a, b, input_precision="ieee"), 0)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, addend: tl.tensor | None, SWAPPED: tl.constexpr) -> tl.tensor:
    """a @ b + addend. SWAPPED computes its transpose, which can then be a left operand without leaving registers."""
    if addend is None and a.dtype == tl.float32 and a.shape[1] > _MAX_SUM_LENGTH:
        product = _multiply_by_chunks(a, b)
    elif SWAPPED:
        flipped = None if addend is None else tl.trans(addend)
        product = tl.trans(tl.dot(tl.trans(b), tl.trans(a), flipped, input_precision="ieee"))
    else:
        product = tl.dot(a, b, addend, input_precision="ieee")
    return product
