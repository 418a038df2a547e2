"""The band's mask, for the kernels in which one warpgroup scores every key tile."""

from weft_attn.kernels.hopper.gluon import gl, jit
from weft_attn.kernels.steps.masks import within
from weft_attn.kernels.tiles.band import Band, visible_keys
from weft_attn.kernels.tiles.items import Item, item_rows


@jit
def apply_band(
    products: gl.tensor, band: Band, item: Item, last_token: gl.tensor, start: gl.tensor, TILING: gl.constexpr
) -> gl.tensor:
    """Mask the key tile at `start`, unless all the item's tokens up to `last_token` see all of it."""
    LAYOUT: gl.constexpr = products.type.layout
    KEYS: gl.constexpr = products.shape[1]
    unmasked_begin, _ = visible_keys(band, last_token, item.queries, item.keys)
    _, unmasked_end = visible_keys(band, item.token, item.queries, item.keys)
    if (start < gl.maximum(unmasked_begin, item.begin)) | (start + KEYS > gl.minimum(unmasked_end, item.end)):
        rows = item_rows(item, gl.arange(0, products.shape[0], gl.SliceLayout(1, LAYOUT)), TILING)
        lo, hi = visible_keys(band, rows.token, item.queries, item.keys)
        lo, hi = gl.maximum(lo, item.begin) - start, gl.minimum(hi, item.end) - start
        products = gl.where(within(gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT)), lo, hi), products, -float("inf"))
    return products
