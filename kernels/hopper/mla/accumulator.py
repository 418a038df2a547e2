"""The two warpgroups that sum the weighted values, half of the columns each, and store an item's result."""

from weft_attn.kernels.hopper.gluon import Shared, gl, jit, warpgroup_mma, warpgroup_mma_wait
from weft_attn.kernels.hopper.mla.fp8 import add_values, interleave, sums_layout
from weft_attn.kernels.hopper.mla.items import ItemIterator, for_each_item, tile_span
from weft_attn.kernels.hopper.mla.pipeline import HALF, KEYS, LATENT, ROWS, Pipeline, arrive_stage, stage, wait_stage
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.timer import Timer, count_split
from weft_attn.kernels.steps.cache import scale_values
from weft_attn.kernels.steps.epilogue import Result, finalise, store_output
from weft_attn.kernels.steps.prefixes import Sharing, gather_members, load_prefix, own_offsets
from weft_attn.kernels.steps.softmax import Softmax
from weft_attn.kernels.steps.split_k import Partials, store_for_merge
from weft_attn.kernels.tiles.items import SHARED_ITEMS, Item, Queue, item_rows

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [8], [0]))
_LOW_ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0]))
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
def sum_values(pipe: Pipeline, item: Item, n: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    """The softmax of each half of the columns."""
    left, right = gl.zeros([ROWS, HALF], gl.float32, _SUMS), gl.zeros([ROWS, HALF], gl.float32, _SUMS)
    row_max, row_sum = gl.zeros([ROWS], gl.float32, _BY_ROW), gl.zeros([ROWS], gl.float32, _BY_ROW)
    first, last = tile_span(pipe, item)
    for _ in range(first, last + 1, KEYS):
        wait_stage(pipe, pipe.scored, n)
        rescales, weights = pipe.rescales.index(stage(pipe, n)), pipe.weights.index(stage(pipe, n))
        row_max = pipe.row_maxes.index(stage(pipe, n)).load(_BY_ROW)
        row_sum = pipe.row_sums.index(stage(pipe, n)).load(_BY_ROW)
        if gl.max((rescales.load(_IN_EACH_WARP) != 1.0).to(gl.int32), 0) != 0:
            rescale = rescales.load(_BY_ROW)[:, None]
            left, right = left * rescale, right * rescale
        left = warpgroup_mma(weights, pipe.latent.index(stage(pipe, n, 0)), left, is_async=True)
        right = warpgroup_mma(weights, pipe.latent.index(stage(pipe, n, 1)), right, is_async=True)
        left = warpgroup_mma_wait(1, deps=[left])
        arrive_stage(pipe, pipe.empty, n, 0)
        right = warpgroup_mma_wait(0, deps=[right])
        arrive_stage(pipe, pipe.empty, n, 1)
        n += 1
    return (Softmax(row_max, row_sum, left), Softmax(row_max, row_sum, right)), n


@jit
def sum_transposed_values(pipe: Pipeline, item: Item, n: gl.tensor, HEIGHT: gl.constexpr) -> tuple[gl.tuple, gl.tensor]:
    """As `sum_values`, for a low tile: the columns fill the instruction's rows."""
    SUMS: gl.constexpr = sums_layout(HEIGHT)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _LOW_ROWS)
    left, right = gl.zeros([HALF, HEIGHT], gl.float32, SUMS), gl.zeros([HALF, HEIGHT], gl.float32, SUMS)
    row_max, row_sum = gl.zeros([HEIGHT], gl.float32, BY_ROW), gl.zeros([HEIGHT], gl.float32, BY_ROW)
    first, last = tile_span(pipe, item)
    for _ in range(first, last + 1, KEYS):
        wait_stage(pipe, pipe.scored, n)
        rescale = pipe.rescales.index(stage(pipe, n)).slice(0, HEIGHT).load(gl.SliceLayout(0, SUMS))[None, :]
        row_max = pipe.row_maxes.index(stage(pipe, n)).slice(0, HEIGHT).load(BY_ROW)
        row_sum = pipe.row_sums.index(stage(pipe, n)).slice(0, HEIGHT).load(BY_ROW)
        weights = pipe.weights.index(stage(pipe, n)).slice(0, HEIGHT).permute((1, 0))
        left, right = left * rescale, right * rescale
        left = warpgroup_mma(pipe.latent.index(stage(pipe, n, 0)).permute((1, 0)), weights, left, is_async=True)
        right = warpgroup_mma(pipe.latent.index(stage(pipe, n, 1)).permute((1, 0)), weights, right, is_async=True)
        left = warpgroup_mma_wait(1, deps=[left])
        arrive_stage(pipe, pipe.empty, n, 0)
        right = warpgroup_mma_wait(0, deps=[right])
        arrive_stage(pipe, pipe.empty, n, 1)
        n += 1
    return [Softmax(row_max, row_sum, gl.convert_layout(sums.permute(1, 0), _LOW_ROWS)) for sums in (left, right)], n


@jit
def sum_converted_values(
    pipe: Pipeline, ratios: Shared | None, item: Item, n: gl.tensor, HEIGHT: gl.constexpr
) -> tuple[gl.tuple, gl.tensor]:
    zeros = gl.zeros([HALF // 2, HEIGHT], gl.float32, sums_layout(HEIGHT))
    left, right = (zeros, zeros), (zeros, zeros)
    first, last = tile_span(pipe, item)
    for start in range(first, last + 1, KEYS):
        wait_stage(pipe, pipe.scored, n)
        rescales = pipe.rescales.index(stage(pipe, n)).slice(0, HEIGHT)
        left = add_values(pipe, ratios, n, left, rescales.load(gl.SliceLayout(0, zeros.type.layout))[None, :], 0)
        arrive_stage(pipe, pipe.empty, n, 0)
        right = add_values(pipe, ratios, n, right, rescales.load(gl.SliceLayout(0, zeros.type.layout))[None, :], 1)
        if start < last:  # the last stage still holds the row statistics
            arrive_stage(pipe, pipe.empty, n, 1)
        n += 1
    halves = interleave(left), interleave(right)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, halves[0].type.layout)
    row_max = pipe.row_maxes.index(stage(pipe, n - 1)).slice(0, HEIGHT).load(BY_ROW)
    row_sum = pipe.row_sums.index(stage(pipe, n - 1)).slice(0, HEIGHT).load(BY_ROW)
    arrive_stage(pipe, pipe.empty, n - 1, 1)
    return (Softmax(row_max, row_sum, halves[0]), Softmax(row_max, row_sum, halves[1])), n


@jit
def store_unsplit(result: Result, item: Item, halves: gl.tuple, TILING: gl.constexpr) -> None:
    HEIGHT: gl.constexpr = halves[0].acc.shape[0]
    SUMS: gl.constexpr = halves[0].acc.type.layout
    STORES: gl.constexpr = _STORES if SUMS == _SUMS else SUMS
    rows = item_rows(item, gl.arange(0, HEIGHT, gl.SliceLayout(1, SUMS)), TILING)
    stored_rows = item_rows(item, gl.arange(0, HEIGHT, gl.SliceLayout(1, STORES)), TILING)
    for half in gl.static_range(2):
        out = finalise(result, rows, halves[half]).to(result.out.base.dtype.element_ty)
        column = gl.arange(0, HALF, gl.SliceLayout(0, STORES)) + half * HALF
        store_output(result, stored_rows, column, gl.convert_layout(out, STORES))


@jit
def store_partial(partials: Partials | Sharing, offset: gl.tensor, live: gl.tensor, halves: gl.tuple) -> None:
    column = gl.arange(0, HALF, gl.SliceLayout(0, halves[0].acc.type.layout))
    for half in gl.static_range(2):
        store_for_merge(partials, offset, live, column + half * HALF, halves[half], LATENT)


@jit
def _accumulate_item(
    pipe: Pipeline, queue: Queue, partials: Partials, timer: Timer | None, problem: Problem, item: Item, n: gl.tensor,
    sharing: Sharing | None, SHARED: gl.constexpr, TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    if sharing is not None and not SHARED:
        prefix = load_prefix(sharing, item, gl.load(queue.header + SHARED_ITEMS) > 0)
    if pipe.latent.dtype.is_fp8():
        halves, n = sum_converted_values(pipe, None, item, n, TILING.rows)
    else:
        halves, n = sum_values(pipe, item, n)
    halves = [Softmax(half.row_max, half.row_sum, scale_values(problem.cache, half.acc, n * 0)) for half in halves]
    row = gl.arange(0, halves[0].acc.shape[0], halves[0].row_max.type.layout)
    rows = item_rows(item, row, TILING)
    if sharing is not None and SHARED:
        _, _, offset = gather_members(sharing, item, row, TILING)
        store_partial(sharing, offset, rows.live, halves)
    elif item.splits > 1:
        store_partial(partials, item.slot * TILING.rows + row, rows.live, halves)
        count_split(timer)
    elif sharing is not None and prefix.splits > 0:
        store_partial(sharing, own_offsets(prefix, rows, TILING), rows.live, halves)
    else:
        store_unsplit(problem.result, item, halves, TILING)
    return n


@jit
def accumulate(
    pipe: Pipeline, items: ItemIterator, problem: Problem, partials: Partials, timer: Timer | None, CONFIG: gl.constexpr
) -> None:
    for_each_item(_accumulate_item, (pipe, items.queue, partials, timer, problem), items, CONFIG)
