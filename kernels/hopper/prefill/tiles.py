"""Other views of a consumer's tiles. None moves a value from its thread, or from its place in shared memory."""

from weft_attn.kernels.hopper.gluon import Shared, gl, jit, product_layout, reinterpret


@jit
def for_rows_of(values: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout))


@jit
def concatenate(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """A narrower `right` is repeated, in columns that are never stored."""
    if right.shape[1] < left.shape[1]:
        return concatenate(left, concatenate(right, right))
    else:
        both = gl.join(left, right).permute(0, 2, 1).reshape([left.shape[0], 2 * left.shape[1]])
        return gl.convert_layout(both, product_layout(both.shape[1]), assert_trivial=True)


@jit
def halves(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    HALF: gl.constexpr = product_layout(tile.shape[1] // 2)
    left, right = tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1).split()
    return gl.convert_layout(left, HALF, assert_trivial=True), gl.convert_layout(right, HALF, assert_trivial=True)


@jit
def as_dtype(tile: Shared, DTYPE: gl.constexpr) -> Shared:
    return tile if tile.dtype == DTYPE else reinterpret(tile, DTYPE, tile.shape, tile.layout)
