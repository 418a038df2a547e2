"""The two products over an FP8 cache.

Only a product's left operand can come from registers, where FP8 becomes float16 without a store. So keys and values
stand on the left, and the products come out transposed. That also spares few heads the padding to 64 rows.
"""

from weft_attn.kernels.hopper.gluon import (
    Shared,
    constexpr_function,
    fence_async_shared,
    gl,
    jit,
    product_layout,
    reinterpret,
    swizzle,
    sync_warps,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.mla.pipeline import HALF, KEYS, ROTARY, Pipeline, Query, stage, wait_stage

_SIXTEENS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_HALVES = "mov.b32 {a, b}, x; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;"
_BY_HALF = gl.constexpr(f"{{.reg .b32 x; .reg .b16 a, b; mov.b32 x, $2; {_HALVES}}}")
_BY_BYTE = gl.constexpr(f"{{.reg .b32 x; .reg .b16 a, b; prmt.b32 x, $2, 0, 0x3120; {_HALVES}}}")


@constexpr_function
def sums_layout(rows: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, rows, 16])


@jit
def _as_pairs(tile: Shared) -> Shared:
    """Tiles load quickly, and transpose, only in elements of 16 bits."""
    return reinterpret(tile, gl.int16, [KEYS, tile.shape[1] // 2], swizzle(tile.layout.swizzle_byte_width // 2, 16))


@jit
def _convert(pairs: gl.tensor, PTX: gl.constexpr) -> gl.tuple:
    return gl.inline_asm_elementwise(PTX, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2)


@jit
def multiply_pairs(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Float16, two elements an instruction."""
    return gl.inline_asm_elementwise("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [tile, factors], gl.float16, True, 2)


@jit
def _as_float16(tile: Shared) -> Shared:
    return reinterpret(tile, gl.float16, tile.shape, tile.layout)


@jit
def _largest(box: Shared, ROWS: gl.constexpr) -> gl.tensor:
    return gl.max(gl.abs(box.slice(0, ROWS).load(_SIXTEENS).to(gl.float32)), 1)


@jit
def _rewrite(box: Shared, gain: gl.tensor) -> None:
    ROWS: gl.constexpr = gain.shape[0]
    q = (box.slice(0, ROWS).load(_SIXTEENS).to(gl.float32) * gain[:, None]).to(gl.float16)
    _as_float16(box).slice(0, ROWS).store(q.reshape([ROWS, 4, 4, 2, 2]).permute(0, 1, 3, 2, 4).reshape(q.shape))


@jit
def adapt_query(query: Query, unit: gl.tensor, CONVERTS_ROTARY: gl.constexpr = True) -> gl.tensor:
    """Rewrite 16-bit q in float16, with its columns in the order of converted keys. Returns each row's new `unit`.

    A power of two brings the row's largest element to the top of float16's range.
    """
    ROWS: gl.constexpr = unit.shape[0]
    boxes = reinterpret(query.latent, query.latent.dtype, [8, query.latent.shape[1], ROTARY], swizzle(ROTARY, 16))
    largest = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, _SIXTEENS))
    if query.rotary is not None:
        largest = _largest(query.rotary, ROWS)
    for box in range(8):
        largest = gl.maximum(largest, _largest(boxes.index(box), ROWS))
    exponent = gl.maximum(largest.to(gl.int32, bitcast=True) >> 23, 15)
    gain = (268 - exponent << 23).to(gl.float32, bitcast=True)
    if query.rotary is not None and CONVERTS_ROTARY:
        _rewrite(query.rotary, gain)
    elif query.rotary is not None:
        query.rotary.store((query.rotary.load(_SIXTEENS).to(gl.float32) * gain[:, None]).to(query.rotary.dtype))
    for box in range(8):
        _rewrite(boxes.index(box), gain)
    scale = gl.convert_layout((exponent - 14 << 23).to(gl.float32, bitcast=True), unit.type.layout)
    fence_async_shared()
    sync_warps()
    return gl.maximum(unit * scale, 2.0**-126)


@jit
def convert_box(tile: Shared, COLUMN: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Each thread gets four neighbouring bytes, and leaves them where the product wants two and two, eight apart."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    low, high = _convert(_as_pairs(tile).slice(COLUMN // 2, ROTARY // 2, 1).load(OPERAND), _BY_HALF)
    keys = gl.join(low, high).reshape([KEYS, ROTARY // 16, 8, 2]).permute(0, 1, 3, 2).reshape([KEYS, ROTARY])
    return gl.convert_layout(keys, OPERAND, assert_trivial=True)


@jit
def add_box(
    products: gl.tensor, keys: gl.tensor, q: Shared, COLUMN: gl.constexpr, held: gl.tensor | None, ADDS: gl.constexpr
) -> gl.tensor:
    """Start the product of a box of keys, and end that of the `held` one before it."""
    ROWS: gl.constexpr = keys.type.layout.parent.instr_shape[1]
    q = _as_float16(q).slice(0, ROWS).slice(COLUMN, ROTARY, 1).permute((1, 0))
    products = warpgroup_mma(keys, q, products, use_acc=ADDS, is_async=True)
    if held is not None:
        warpgroup_mma_wait(1, deps=[held])
    return products


@jit
def multiply_converted(query: Query, pipe: Pipeline, n: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """[KEYS, ROWS] products with 16-bit q. Each box of columns is converted while the one before is multiplied."""
    LAYOUT: gl.constexpr = product_layout(ROWS)
    products, zero = gl.zeros([KEYS, ROWS], gl.float32, LAYOUT), n >> 31
    queries = query.latent.index(zero), query.latent.index(zero + 1), query.rotary
    tiles = (
        pipe.latent.index(stage(pipe, n, 0)),
        pipe.latent.index(stage(pipe, n, 1)),
        pipe.rotary.index(stage(pipe, n)),
    )
    held: gl.tensor = None
    for i in gl.static_range(2 if query.rotary is None else 3):
        if i < 2:
            wait_stage(pipe, pipe.full, n, i)
        for column in gl.static_range(0, HALF if i < 2 else ROTARY, ROTARY):
            keys = convert_box(tiles[i], column, LAYOUT)
            products, held = add_box(products, keys, queries[i], column, held, i + column > 0), keys
    return warpgroup_mma_wait(0, deps=[products, held])[0]


@jit
def _load_ratios(ratios: Shared, values: gl.tensor) -> gl.tensor:
    """[2, keys] factors, spread over the two blocks of columns in the rows of `values`."""
    blocks = values.reshape([2, values.shape[0] // 2, values.shape[1]])
    spread = ratios.load(gl.SliceLayout(1, blocks.type.layout))[:, None, :].broadcast_to(blocks.shape)
    return gl.convert_layout(spread.reshape(values.shape), values.type.layout, assert_trivial=True)


@jit
def add_values(
    pipe: Pipeline, ratios: Shared | None, n: gl.tensor, sums: gl.tuple, rescale: gl.tensor, HALF_INDEX: gl.constexpr
) -> gl.tuple:
    """`sums` holds the [HALF // 2, rows] sums of the even columns, and those of the odd ones.

    `ratios`, [stages, 4, KEYS], multiply the four blocks of each key's columns.
    """
    even, odd = sums[0] * rescale, sums[1] * rescale
    ROWS: gl.constexpr = even.shape[1]
    STEP: gl.constexpr = KEYS if ROWS < 64 else KEYS // 2 if ratios is None else KEYS // 4  # as registers allow
    pairs, weights = _as_pairs(pipe.latent.index(stage(pipe, n, HALF_INDEX))), pipe.weights.index(stage(pipe, n))
    for key in gl.static_range(0, KEYS, STEP):
        values = pairs.slice(key, STEP).permute((1, 0)).load(gl.DotOperandLayout(0, even.type.layout, 2))
        low, high = _convert(values, _BY_BYTE)
        if ratios is not None:
            factors = _load_ratios(ratios.index(stage(pipe, n)).slice(2 * HALF_INDEX, 2).slice(key, STEP, 1), values)
            low, high = multiply_pairs(low, factors), multiply_pairs(high, factors)
        p = weights.slice(0, ROWS).slice(key, STEP, 1).permute((1, 0))
        even, odd = warpgroup_mma(low, p, even, is_async=True), warpgroup_mma(high, p, odd, is_async=True)
        even, odd, low, high = warpgroup_mma_wait(0, deps=[even, odd, low, high])
    return even, odd


@jit
def interleave(sums: gl.tuple) -> gl.tensor:
    """The [rows, HALF] sums. No value leaves its thread."""
    return gl.join(sums[0], sums[1]).permute(1, 0, 2).reshape([sums[0].shape[1], HALF])
