"""The warpgroup that turns tiles of a quantised cache into 16 bits, on their way from the loaders to the products."""

from weft_attn.kernels.hopper.gluon import (
    BYTE_ROWS,
    Shared,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    swizzle,
)
from weft_attn.kernels.hopper.prefill.pipeline import (
    SCALE_ROWS,
    ItemPipeline,
    KVPipeline,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_tail,
    read_key_range,
)
from weft_attn.kernels.hopper.rings import stage_index, stage_of
from weft_attn.kernels.tiles.formats import decode
from weft_attn.kernels.tiles.nibbles import dequantise_planes, join_planes, own_scales
from weft_attn.kernels.tiles.views import View


@jit
def _unpack_rows(codes: Shared, scales: Shared, view: View, origin: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """SCALE_ROWS of a tile of 4-bit codes, in float16."""
    WORDS: gl.constexpr = codes.shape[1] // 2
    COUNT: gl.constexpr = scales.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, min(WORDS // 4, 8)], [8, 4], [4, 1], [0, 1])
    as_words = reinterpret(codes, gl.uint16, [codes.shape[0], WORDS], swizzle(WORDS, 16))
    words = as_words.slice(FIRST, SCALE_ROWS).load(LAYOUT)
    by_scale = words.reshape([SCALE_ROWS, COUNT, WORDS // COUNT])
    spread = scales.load(gl.SliceLayout(2, by_scale.type.layout))[:, :, None].broadcast_to(by_scale.shape)
    spread = gl.convert_layout(spread.reshape(words.shape), LAYOUT, assert_trivial=True)
    token = gl.arange(0, SCALE_ROWS, gl.SliceLayout(1, LAYOUT)) + origin
    word = gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))
    own = own_scales(view, spread, token[:, None], word[None, :])
    return join_planes(view, dequantise_planes(view, words, own, gl.float16, STEPPED=True))


@jit
def _dequantise_tile(raw: KVPipeline, pipe: KVPipeline, n: gl.tensor, view: View, origin: gl.tensor) -> None:
    GROUPS: gl.constexpr = pipe.tiles[0].shape[1] // SCALE_ROWS
    sources = consumer_wait(raw, n, True)
    producer_acquire(pipe, n)
    for i in gl.static_range(len(sources)):
        target = stage_of(pipe.tiles[i], n)
        for group in gl.static_range(GROUPS):
            if len(raw.scales):
                scales = raw.scales[i].index(stage_index(raw.full, n) * GROUPS + group)
                values = _unpack_rows(sources[i], scales, view, origin, group * SCALE_ROWS)
            else:
                values = decode(sources[i].slice(group * SCALE_ROWS, SCALE_ROWS).load(BYTE_ROWS), view.encoding)
            target.slice(group * SCALE_ROWS, SCALE_ROWS).store(values.to(target.dtype))
    fence_async_shared()
    consumer_release(raw, n)
    mbarrier.arrive(stage_of(pipe.full, n))


@jit
def dequantise(
    items: ItemPipeline, k_raw: KVPipeline, k_pipe: KVPipeline, v_raw: KVPipeline, v_pipe: KVPipeline,
    k: View, v: View, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """V lags one tile behind K, as it does in the products. K is left alone if they take it in 8 bits."""
    ordinal, n, count = 0, 0, 1
    while count > 0:
        mbarrier.wait(items.full, ordinal & 1)
        key_range = read_key_range(items, ordinal)
        origin, count = key_range.origin, key_range.tiles
        mbarrier.arrive(items.empty)
        for _ in range(gl.maximum(count, 1)):
            if VARIANT.geometry.dequantises_k and count > 0:
                _dequantise_tile(k_raw, k_pipe, n, k, origin)
            if n > 0:
                _dequantise_tile(v_raw, v_pipe, n - 1, v, origin)
            n += 1
        ordinal += 1
    if VARIANT.geometry.dequantises_k:
        producer_tail(k_pipe, n - 1)
    producer_tail(v_pipe, n - 1)
