"""The warpgroup that turns tiles of an 8-bit cache into 16 bits, on their way from the loaders to the products."""

from weft_attn.kernels.hopper.gluon import fence_async_shared, gl, jit, mbarrier
from weft_attn.kernels.hopper.prefill.pipeline import (
    ItemPipeline,
    KVPipeline,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_tail,
    read_key_range,
)
from weft_attn.kernels.tiles.formats import decode

_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1]))  # eight rows at once meet no bank twice
_ROWS = gl.constexpr(32)


@jit
def _dequantise_tile(raw: KVPipeline, pipe: KVPipeline, n: gl.tensor, ENCODING: gl.constexpr) -> None:
    KEYS: gl.constexpr = pipe.tiles[0].shape[1]
    sources = consumer_wait(raw, n, True)
    producer_acquire(pipe, n)
    for i in gl.static_range(len(sources)):
        target = pipe.tiles[i].index(n & 1)
        for row in gl.static_range(0, KEYS, _ROWS):
            stored = sources[i].slice(row, _ROWS).load(_LAYOUT)
            target.slice(row, _ROWS).store(decode(stored, ENCODING).to(target.dtype))
    fence_async_shared()
    consumer_release(raw, n)
    mbarrier.arrive(pipe.full.index(n & 1))


@jit
def dequantise(
    items: ItemPipeline, k_raw: KVPipeline, k_pipe: KVPipeline, v_raw: KVPipeline, v_pipe: KVPipeline,
    ENCODING: gl.constexpr, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """V lags one tile behind K, as it does in the products. K is left alone if they take it in 8 bits."""
    ordinal, n, count = 0, 0, 1
    while count > 0:
        mbarrier.wait(items.full, ordinal & 1)
        count = read_key_range(items, ordinal).tiles
        mbarrier.arrive(items.empty)
        for _ in range(gl.maximum(count, 1)):
            if VARIANT.geometry.dequantises_k and count > 0:
                _dequantise_tile(k_raw, k_pipe, n, ENCODING)
            if n > 0:
                _dequantise_tile(v_raw, v_pipe, n - 1, ENCODING)
            n += 1
        ordinal += 1
    if VARIANT.geometry.dequantises_k:
        producer_tail(k_pipe, n - 1)
    producer_tail(v_pipe, n - 1)
