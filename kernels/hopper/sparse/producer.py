"""The warpgroup that gathers each tile's rows into the pipeline. TMA could not swizzle them, so threads copy them."""

from weft_attn.kernels.hopper.gluon import Shared, async_copy, async_load, constexpr_function, gl, jit
from weft_attn.kernels.hopper.mla.items import tile_span
from weft_attn.kernels.hopper.mla.pipeline import HALF, KEYS, LATENT, Pipeline, stage, wait_stage
from weft_attn.kernels.hopper.sparse.ds_mla import BlockScales
from weft_attn.kernels.tiles.formats import ds_mla_rotary, ds_mla_scales
from weft_attn.kernels.tiles.lists import Lists, Shares, is_key, item_count, list_item, load_entries
from weft_attn.kernels.tiles.views import View


@constexpr_function
def _copies(bits: int) -> gl.BlockedLayout:
    """A thread copies 16 bytes at a time, from the same four rows whatever their dtype."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [4, 1], [1, 0])


@jit
def _copy(tile: Shared, starts: gl.tensor, live: gl.tensor) -> None:
    """A row that is not live is not read, and becomes zero."""
    COPIES: gl.constexpr = _copies(tile.dtype.primitive_bitwidth)
    starts = gl.convert_layout(starts.to(gl.pointer_type(tile.dtype)), gl.SliceLayout(1, COPIES), assert_trivial=True)
    live = gl.convert_layout(live, gl.SliceLayout(1, COPIES), assert_trivial=True)
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPIES))
    async_load(tile, starts[:, None] + column[None, :], live[:, None], cache_modifier=".cg")


@jit
def _gather_tile(
    pipe: Pipeline, scales: BlockScales | None, n: gl.tensor, starts: gl.tensor, live: gl.tensor,
    HAS_ROTARY: gl.constexpr,
) -> None:  # fmt: skip
    """The copies announce themselves when they land. An FP8 cache has stages enough to wait for whole ones."""
    for half in gl.static_range(2):
        if half == 0 or not pipe.latent.dtype.is_fp8():
            wait_stage(pipe, pipe.empty, n + pipe.rotary.shape[0], half or pipe.latent.dtype.is_fp8())
        _copy(pipe.latent.index(stage(pipe, n, half)), starts + half * HALF, live)
        if scales is not None and half == 0:
            _copy(scales.stored.index(stage(pipe, n)), ds_mla_scales(starts), live)
        if HAS_ROTARY and half == 1:
            _copy(pipe.rotary.index(stage(pipe, n)), starts + LATENT if scales is None else ds_mla_rotary(starts), live)
        async_copy.mbarrier_arrive(pipe.full.index(stage(pipe, n, half)), increment_count=False)


@jit
def gather_keys(
    pipe: Pipeline, scales: BlockScales | None, k: View, lists: Lists, shares: Shares, HAS_ROTARY: gl.constexpr,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    key, n = gl.arange(0, KEYS, gl.SliceLayout(1, _copies(16))), gl.to_tensor(0)
    for index in range(item_count(shares, gl.program_id(0), TILING)):
        item = list_item(lists, shares, gl.program_id(0), index, TILING)
        first, last = tile_span(pipe, item)
        entries = load_entries(lists, item, first + key)
        for start in range(first, last + 1, KEYS):
            starts, live = k.base + entries.to(gl.int64) * k.strides[1], is_key(lists, entries)
            entries = load_entries(lists, item, start + KEYS + key)  # a tile ahead
            _gather_tile(pipe, scales, n, starts, live, HAS_ROTARY)
            n += 1
