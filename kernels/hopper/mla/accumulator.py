"""The two warpgroups that sum the weighted values, half of the columns each, and store an item's result."""

from weft_attn.kernels.hopper.gluon import gl, jit, warpgroup_mma, warpgroup_mma_wait
from weft_attn.kernels.hopper.mla.items import Tour, take_items, tile_span
from weft_attn.kernels.hopper.mla.pipeline import HALF, KEYS, LATENT, ROWS, Stages, await_step, end_step, slot
from weft_attn.kernels.runtime.timer import Timer, count_part
from weft_attn.kernels.steps.epilogue import Result, conclude, store_output
from weft_attn.kernels.steps.prefixes import Sharing, gather_members, load_prefix, prefix_places
from weft_attn.kernels.steps.softmax import Softmax, normalise
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.items import SHARED_ITEMS, Item, Queue, item_rows

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
# The same rows in each thread, but eight neighbouring columns where the product leaves two.
_STORES = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0], [0, 128]],
        block_bases=[],
        shape=[ROWS.value, HALF.value],
    )
)


@jit
def _sum_values(stages: Stages, item: Item, n: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    """The softmax of each half of the columns."""
    left, right = gl.zeros([ROWS, HALF], gl.float32, _SUMS), gl.zeros([ROWS, HALF], gl.float32, _SUMS)
    peak, total = gl.zeros([ROWS], gl.float32, _BY_ROW), gl.zeros([ROWS], gl.float32, _BY_ROW)
    first, last = tile_span(item)
    for _ in range(first, last + 1, KEYS):
        await_step(stages.scored, n)
        fade, weights = stages.fades.index(n & 1).load(_BY_ROW)[:, None], stages.rotary.index(n & 1)
        peak, total = stages.peaks.index(n & 1).load(_BY_ROW), stages.totals.index(n & 1).load(_BY_ROW)
        pending = warpgroup_mma(weights, stages.latent.index(slot(n, 0)), left * fade, is_async=True)
        right *= fade
        left = warpgroup_mma_wait(0, deps=[pending])
        pending = warpgroup_mma(weights, stages.latent.index(slot(n, 1)), right, is_async=True)
        end_step(stages.free, n, 0)
        right = warpgroup_mma_wait(0, deps=[pending])
        end_step(stages.free, n, 1)
        n += 1
    return (Softmax(peak, total, left), Softmax(peak, total, right)), n


@jit
def _store_whole(result: Result, item: Item, halves: gl.tuple, TILING: gl.constexpr) -> None:
    rows = item_rows(item, gl.arange(0, ROWS, _BY_ROW), TILING)
    stored_rows = item_rows(item, gl.arange(0, ROWS, gl.SliceLayout(1, _STORES)), TILING)
    for side in gl.static_range(2):
        out = conclude(result, rows, halves[side]).to(result.out.base.dtype.element_ty)
        column = gl.arange(0, HALF, gl.SliceLayout(0, _STORES)) + side * HALF
        store_output(result, stored_rows, column, gl.convert_layout(out, _STORES))


@jit
def _store_part(outputs: gl.tensor, lses: gl.tensor, place: gl.tensor, live: gl.tensor, halves: gl.tuple) -> None:
    pointers = outputs + place.to(gl.int64)[:, None] * LATENT + gl.arange(0, HALF, gl.SliceLayout(0, _SUMS))[None, :]
    for side in gl.static_range(2):
        part, lse = normalise(halves[side])
        gl.store(pointers + side * HALF, part, live[:, None])
    gl.store(lses + place, lse, live)


@jit
def _accumulate_item(
    stages: Stages, queue: Queue, partials: Partials, timer: Timer | None, result: Result, item: Item, n: gl.tensor,
    sharing: Sharing | None, SHARED: gl.constexpr, TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    if sharing is not None and not SHARED:
        prefix = load_prefix(sharing, item, gl.load(queue.header + SHARED_ITEMS) > 0)
    halves, n = _sum_values(stages, item, n)
    row = gl.arange(0, ROWS, _BY_ROW)
    rows = item_rows(item, row, TILING)
    if sharing is not None and SHARED:
        _, _, place = gather_members(sharing, item, row, TILING)
        _store_part(sharing.outputs, sharing.lses, place, rows.live, halves)
    elif item.parts > 1:
        _store_part(partials.outputs, partials.lses, item.slot * TILING.rows + row, rows.live, halves)
        count_part(timer)
    elif sharing is not None and prefix.parts > 0:
        last_place = prefix_places(prefix, rows, TILING.group) + prefix.parts * TILING.group
        _store_part(sharing.outputs, sharing.lses, last_place, rows.live, halves)
    else:
        _store_whole(result, item, halves, TILING)
    return n


@jit
def accumulate(
    stages: Stages, tour: Tour, result: Result, partials: Partials, timer: Timer | None, CONFIG: gl.constexpr
) -> None:
    take_items(_accumulate_item, (stages, tour.queue, partials, timer, result), tour, CONFIG)
