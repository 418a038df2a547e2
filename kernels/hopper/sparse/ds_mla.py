"""The scores of `fp8_ds_mla` keys, each of which has a float32 scale for each block of its columns.

Codes become float16 in registers, whose range the scales could leave. So a key's scales are cut in two: a power of two
for the key, and for each block a ratio below 2, which multiplies its codes. The power multiplies the key's products,
and joins its weights through their exponent. The weights that matter most to the output are then the largest.
"""

from typing import NamedTuple

from weft_attn.kernels.hopper.gluon import Shared, gl, jit, product_layout, warpgroup_mma, warpgroup_mma_wait
from weft_attn.kernels.hopper.mla.fp8 import start_converted
from weft_attn.kernels.hopper.mla.pipeline import KEYS, LATENT, Pipeline, Query, stage, wait_stage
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
    exponents: Shared  # [stages, KEYS]


@jit
def make_block_scales(STAGES: gl.constexpr) -> BlockScales:
    return BlockScales(
        gl.allocate_shared_memory(gl.float32, [STAGES, KEYS, _BLOCKS], _ROW_MAJOR),
        gl.allocate_shared_memory(gl.float16, [STAGES, _BLOCKS, KEYS], _ROW_MAJOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@jit
def _power_of_two(exponent: gl.tensor) -> gl.tensor:
    return (exponent + 127 << 23).to(gl.float32, bitcast=True)


@jit
def _cut_scales(scales: BlockScales, at: gl.tensor) -> tuple[gl.tensor, gl.tuple]:
    """Each key's exponent, and the ratios of each block."""
    stored = scales.stored.index(at).load(_BY_KEY)
    exponent = (gl.max(gl.abs(stored), 1).to(gl.int32, bitcast=True) >> 23) - 127
    exponent = gl.minimum(gl.maximum(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
    ratios = (stored * _power_of_two(-exponent)[:, None]).to(gl.float16)
    scales.exponents.index(at).store(exponent.to(gl.float32))
    scales.ratios.index(at).permute((1, 0)).store(ratios)
    even, odd = ratios.reshape([KEYS, 2, 2]).split()
    first, third = even.split()
    second, fourth = odd.split()
    return exponent, (first, second, third, fourth)


@jit
def multiply_scaled(query: Query, pipe: Pipeline, scales: BlockScales, n: gl.tensor) -> gl.tensor:
    """The [KEYS, rows] products."""
    ROWS: gl.constexpr = query.latent.shape[1]
    LAYOUT: gl.constexpr = product_layout(ROWS)
    wait_stage(pipe, pipe.full, n, 0)
    exponent, ratios = _cut_scales(scales, stage(pipe, n))
    power = gl.convert_layout(_power_of_two(exponent), gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    latent, held = start_converted(query, pipe, n, ratios, ROWS)
    if query.rotary is None:
        return warpgroup_mma_wait(0, deps=[latent, held])[0] * power
    else:
        keys, rotary = pipe.rotary.index(stage(pipe, n)), gl.zeros([KEYS, ROWS], gl.float32, LAYOUT)
        if query.rotary.dtype != keys.dtype:
            keys = keys.load(gl.DotOperandLayout(0, LAYOUT, 2)).to(gl.float32).to(query.rotary.dtype)
        rotary = warpgroup_mma(keys, query.rotary.permute((1, 0)), rotary, use_acc=False, is_async=True)
        latent, rotary, held, keys = warpgroup_mma_wait(0, deps=[latent, rotary, held, keys])
        return latent * power + rotary


@jit
def exponentiate_scaled(exponents: Shared, row_max: gl.tensor, products: gl.tensor, unit: gl.tensor) -> gl.tuple:
    """As `exponentiate`, with each key's power of two in its weights. Also returns each row's sum without those."""
    exponent = exponents.load(gl.SliceLayout(0, products.type.layout))[None, :]
    scores = products * unit[:, None] + exponent
    row_max, base, rescale = update_max(row_max, gl.max(scores, 1))
    weights = gl.exp2(scores - base[:, None])
    return row_max, weights, rescale, gl.sum(weights * gl.exp2(-exponent), 1)
