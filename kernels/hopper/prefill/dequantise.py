"""The warpgroup that turns tiles of an 8-bit cache into 16 bits, on their way from the loaders to the products."""

from weft_attn.kernels.hopper.gluon import fence_async_shared, gl, jit, mbarrier
from weft_attn.kernels.hopper.prefill.pipeline import (
    Desk,
    Ring,
    await_slot,
    await_tile,
    close_ring,
    read_route,
    release_tile,
)
from weft_attn.kernels.tiles.encodings import decode

_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1]))  # eight rows at once meet no bank twice
_ROWS = gl.constexpr(32)


@jit
def _widen_tile(narrow: Ring, wide: Ring, n: gl.tensor, ENCODING: gl.constexpr) -> None:
    KEYS: gl.constexpr = wide.parts[0].shape[1]
    sources = await_tile(narrow, n, True)
    await_slot(wide, n)
    for part in gl.static_range(len(sources)):
        target = wide.parts[part].index(n & 1)
        for row in gl.static_range(0, KEYS, _ROWS):
            stored = sources[part].slice(row, _ROWS).load(_LAYOUT)
            target.slice(row, _ROWS).store(decode(stored, ENCODING).to(target.dtype))
    fence_async_shared()
    release_tile(narrow, n)
    mbarrier.arrive(wide.full.index(n & 1))


@jit
def widen(
    desk: Desk, narrow_k: Ring, k: Ring, narrow_v: Ring, v: Ring, ENCODING: gl.constexpr, VARIANT: gl.constexpr
) -> None:
    """V lags one tile behind K, as it does in the products. K is left alone if they take it in 8 bits."""
    turn, n, count = 0, 0, 1
    while count > 0:
        mbarrier.wait(desk.posted, turn & 1)
        count = read_route(desk, turn).tiles
        mbarrier.arrive(desk.taken)
        for _ in range(gl.maximum(count, 1)):
            if VARIANT.geometry.widens_keys and count > 0:
                _widen_tile(narrow_k, k, n, ENCODING)
            if n > 0:
                _widen_tile(narrow_v, v, n - 1, ENCODING)
            n += 1
        turn += 1
    if VARIANT.geometry.widens_keys:
        close_ring(k, n - 1)
    close_ring(v, n - 1)
