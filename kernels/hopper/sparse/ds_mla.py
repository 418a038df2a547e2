"""The scores of `fp8_ds_mla` keys, each of which has a float32 scale for each block of its columns.

Codes become float16 in registers, whose range the scales could leave. So a key's scales are cut in two: a power of two
for the key, and for each block a ratio below 2, which multiplies its codes. The power multiplies the key's products,
and joins its weights through their exponent. The weights that matter most to the output are then the largest.
"""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, gl, jit, product_layout, warpgroup_mma, warpgroup_mma_wait
from weft_attn.kernels.hopper.mla.fp8 import add_box, convert_box, multiply_pairs
from weft_attn.kernels.hopper.mla.pipeline import HALF, KEYS, LATENT, ROTARY, Pipeline, Query, stage, wait_stage
from weft_attn.kernels.steps.softmax import update_max
from weft_attn.kernels.tiles.formats import DS_MLA_BLOCK

_BLOCKS = gl.constexpr(LATENT.value // DS_MLA_BLOCK.value)
_MAX_EXPONENT = gl.constexpr(60)  # of a key's power of two, either way. Ratios make up the rest, as far as they can
_ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# A thread has all scales of the two keys that it has in a product.
_BY_KEY = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0]],
        lane_bases=[[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[KEYS.value, _BLOCKS.value],
    )
)


class BlockScales(NamedTuple):
    stored: Shared  # [stages, KEYS, blocks], as the cache has them
    ratios: Shared  # [stages, blocks, KEYS] in float16, for the accumulator
    exponents: Shared  # [KEYS], of the tile that is being scored


@jit
def make_block_scales(STAGES: gl.constexpr) -> BlockScales:
    return BlockScales(
        gl.allocate_shared_memory(gl.float32, [STAGES, KEYS, _BLOCKS], _ROW_MAJOR),
        gl.allocate_shared_memory(gl.float16, [STAGES, _BLOCKS, KEYS], _ROW_MAJOR),
        gl.allocate_shared_memory(gl.float32, [KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@jit
def _power_of_two(exponent: gl.tensor) -> gl.tensor:
    return (exponent + 127 << 23).to(gl.float32, bitcast=True)


@jit
def _by_key(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]


@jit
def _cut_scales(scales: BlockScales, at: gl.tensor) -> tuple[gl.tensor, gl.tuple]:
    """Each key's exponent, and the ratios of each block."""
    stored = scales.stored.index(at).load(_BY_KEY)
    exponent = (gl.max(gl.abs(stored), 1).to(gl.int32, bitcast=True) >> 23) - 127
    exponent = gl.minimum(gl.maximum(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
    ratios = (stored * _power_of_two(-exponent)[:, None]).to(gl.float16)
    scales.exponents.store(exponent.to(gl.float32))
    scales.ratios.index(at).permute((1, 0)).store(ratios)
    even, odd = ratios.reshape([KEYS, 2, 2]).split()
    first, third = even.split()
    second, fourth = odd.split()
    return exponent, (first, second, third, fourth)


@jit
def multiply_scaled(query: Query, pipe: Pipeline, scales: BlockScales, n: gl.tensor) -> gl.tensor:
    """[KEYS, rows] products. The rotary part has no scale, so it goes first, and is divided by the key's power."""
    ROWS: gl.constexpr = query.latent.shape[1]
    LAYOUT: gl.constexpr = product_layout(ROWS)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    products, zero = gl.zeros([KEYS, ROWS], gl.float32, LAYOUT), n >> 31
    wait_stage(pipe, pipe.full, n, 0)
    if query.rotary is not None:
        rotary = pipe.rotary.index(stage(pipe, n))
        rotary = rotary if query.rotary.dtype == rotary.dtype else rotary.load(OPERAND).to(gl.float32).to(gl.float16)
        products = warpgroup_mma(rotary, query.rotary.permute((1, 0)), products, use_acc=False, is_async=True)
    exponent, ratios = _cut_scales(scales, stage(pipe, n))
    if query.rotary is not None:
        products = warpgroup_mma_wait(0, deps=[products, rotary])[0] * _by_key(_power_of_two(-exponent), LAYOUT)
    held: gl.tensor = None
    for column in gl.static_range(0, LATENT, ROTARY):
        if column == HALF:
            wait_stage(pipe, pipe.full, n, 1)
        keys = convert_box(pipe.latent.index(stage(pipe, n, column // HALF)), column % HALF, LAYOUT)
        keys = multiply_pairs(keys, _by_key(ratios[column // DS_MLA_BLOCK], OPERAND))
        products = add_box(products, keys, query.latent.index(zero + column // HALF), column % HALF, held, True)
        held = keys
    return warpgroup_mma_wait(0, deps=[products, held])[0] * _by_key(_power_of_two(exponent), LAYOUT)


@jit
def exponentiate_scaled(scales: BlockScales, row_max: gl.tensor, products: gl.tensor, unit: gl.tensor) -> gl.tuple:
    """As `exponentiate`, with each key's power of two in its weights. Also returns each row's sum without those."""
    exponent = scales.exponents.load(gl.SliceLayout(0, products.type.layout))[None, :]
    scores = products * unit[:, None] + exponent
    row_max, base, rescale = update_max(row_max, gl.max(scores, 1))
    weights = gl.exp2(scores - base[:, None])
    return row_max, weights, rescale, gl.sum(weights * gl.exp2(-exponent), 1)
