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

_BOXES = gl.constexpr(HALF.value // ROTARY.value)  # of a half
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
def _multiply_pairs(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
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
def _box(tiles: gl.tuple, INDEX: gl.constexpr, WIDTH: gl.constexpr) -> Shared:
    """Of the two halves and the rotary part, side by side."""
    return tiles[INDEX // _BOXES].slice(INDEX % _BOXES * WIDTH, WIDTH, 1)


@jit
def _convert_keys(pairs: gl.tensor) -> gl.tensor:
    """Each thread gets four neighbouring bytes, and leaves them where the product wants two and two, eight apart."""
    low, high = _convert(pairs, _BY_HALF)
    keys = gl.join(low, high).reshape([KEYS, ROTARY // 16, 8, 2]).permute(0, 1, 3, 2).reshape([KEYS, ROTARY])
    return gl.convert_layout(keys, pairs.type.layout, assert_trivial=True)


@jit
def start_converted(
    query: Query, pipe: Pipeline, n: gl.tensor, ratios: gl.tuple | None, ROWS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Start the [KEYS, ROWS] products of 16-bit q with the FP8 columns. Also returns the registers that they still use.

    Each box of columns is converted while the one before is multiplied, and is loaded a few boxes before that.
    Each key's `ratios` multiply the four blocks of its columns.
    """
    COUNT: gl.constexpr = 2 * _BOXES + (query.rotary is not None and pipe.rotary.dtype.is_fp8())
    LEAD: gl.constexpr = 3 if ROWS < 64 else 0  # as registers allow
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(ROWS), 2)
    products, zero = gl.zeros([KEYS, ROWS], gl.float32, product_layout(ROWS)), n >> 31
    queries: gl.tuple = [_as_float16(query.latent.index(zero + half)).slice(0, ROWS) for half in (0, 1)]
    tiles: gl.tuple = [_as_pairs(pipe.latent.index(stage(pipe, n, half))) for half in (0, 1)]
    if COUNT > 2 * _BOXES:
        queries += (_as_float16(query.rotary).slice(0, ROWS),)
        tiles += (_as_pairs(pipe.rotary.index(stage(pipe, n))),)
    loaded: gl.tuple = ()
    held: gl.tensor = None
    for box in gl.static_range(-LEAD, COUNT):
        if box + LEAD == _BOXES or (box + LEAD == 0 and ratios is None):  # ratios have come with the first half
            wait_stage(pipe, pipe.full, n, (box + LEAD) // _BOXES)
        if box + LEAD < COUNT:
            loaded += (_box(tiles, box + LEAD, ROTARY // 2).load(OPERAND),)
        if box >= 0:
            keys = _convert_keys(loaded[box])
            if ratios is not None:
                ratio = gl.convert_layout(ratios[box // 2], gl.SliceLayout(1, OPERAND), assert_trivial=True)
                keys = _multiply_pairs(keys, ratio[:, None])
            q = _box(queries, box, ROTARY).permute((1, 0))
            products = warpgroup_mma(keys, q, products, use_acc=box > 0, is_async=True)
            if box > 0:
                warpgroup_mma_wait(1, deps=[held])
            held = keys
    return products, held


@jit
def multiply_converted(query: Query, pipe: Pipeline, n: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    products, held = start_converted(query, pipe, n, None, ROWS)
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
            low, high = _multiply_pairs(low, factors), _multiply_pairs(high, factors)
        p = weights.slice(0, ROWS).slice(key, STEP, 1).permute((1, 0))
        even, odd = warpgroup_mma(low, p, even, is_async=True), warpgroup_mma(high, p, odd, is_async=True)
        even, odd, low, high = warpgroup_mma_wait(0, deps=[even, odd, low, high])
    return even, odd


@jit
def interleave(sums: gl.tuple) -> gl.tensor:
    """The [rows, HALF] sums. No value leaves its thread."""
    return gl.join(sums[0], sums[1]).permute(1, 0, 2).reshape([sums[0].shape[1], HALF])
