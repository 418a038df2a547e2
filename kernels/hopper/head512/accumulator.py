"""A warpgroup that sums the weighted values of half of the columns, and stores them."""

from weft_attn.kernels.hopper.gluon import constexpr_function, gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from weft_attn.kernels.hopper.head512.items import ItemIterator, for_each_item
from weft_attn.kernels.hopper.head512.pipeline import (
    V_COLUMNS,
    WIDTH,
    KVPipeline,
    WeightPipeline,
    consumer_release,
    consumer_wait,
    product_layout,
)
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.timer import Timer, count_split
from weft_attn.kernels.steps.cache import scale_values
from weft_attn.kernels.steps.epilogue import Result, finalise, store_output
from weft_attn.kernels.steps.prefixes import gather_members, load_prefix, own_offsets
from weft_attn.kernels.steps.softmax import Softmax
from weft_attn.kernels.steps.split_k import Partials, store_for_merge
from weft_attn.kernels.tiles.items import SHARED_ITEMS, Item, item_rows


@constexpr_function
def _store_layout(rows: int) -> gl.DistributedLinearLayout:
    """The product's rows in each thread, but eight neighbouring columns where it leaves two."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64], [0, 128]]
    lanes, ctas = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[64, 0]] * (rows // 128)
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], ctas, [rows, V_COLUMNS.value])


@jit
def _store_half(result: Result, item: Item, half: gl.tensor, out: gl.tensor, TILING: gl.constexpr) -> None:
    STORES: gl.constexpr = _store_layout(out.shape[0])
    out = gl.convert_layout(out.to(result.out.base.dtype.element_ty), STORES)
    rows = item_rows(item, gl.arange(0, out.shape[0], gl.SliceLayout(1, STORES)), TILING)
    store_output(result, rows, gl.arange(0, V_COLUMNS, gl.SliceLayout(0, STORES)) + half * V_COLUMNS, out)


@jit
def _accumulate_item(
    v_pipe: KVPipeline, pipe: WeightPipeline, items: ItemIterator, problem: Problem, partials: Partials | None,
    timer: Timer | None, half: gl.tensor, item: Item, first: gl.tensor, tiles: gl.tensor, n: gl.tensor,
    SHARED: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    SUMS: gl.constexpr = product_layout(128, gl.num_ctas())  # ptxas refuses a wider one in a launch of 16 warps
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    if items.sharing is not None and not SHARED:
        prefix = load_prefix(items.sharing, item, gl.load(items.queue.header + SHARED_ITEMS) > 0)
    acc = gl.zeros([pipe.weights.shape[1], V_COLUMNS], gl.float32, SUMS)
    for tile in range(n, n + tiles):
        mbarrier.wait(pipe.full.index(tile & 1), tile >> 1 & 1)
        acc *= pipe.rescales.index(tile & 1).load(BY_ROW)[:, None]
        acc = warpgroup_mma(pipe.weights.index(tile & 1), consumer_wait(v_pipe, 2 * tile + half), acc, is_async=True)
        acc = warpgroup_mma_wait(0, deps=[acc])
        consumer_release(v_pipe, 2 * tile + half)
        mbarrier.arrive(pipe.empty.index(tile & 1), pred=tile < n + tiles - 1)
    last = n + tiles - 1 & 1
    acc = scale_values(problem.cache, acc, item.head // TILING.group)
    softmax = Softmax(pipe.row_maxes.index(last).load(BY_ROW), pipe.row_sums.index(last).load(BY_ROW), acc)
    mbarrier.arrive(pipe.empty.index(last))
    row = gl.arange(0, acc.shape[0], BY_ROW)
    rows = item_rows(item, row, TILING)
    column = gl.arange(0, V_COLUMNS, gl.SliceLayout(0, SUMS)) + half * V_COLUMNS
    if SHARED:
        _, _, offset = gather_members(items.sharing, item, row, TILING)
        store_for_merge(items.sharing, offset, rows.live, column, softmax, WIDTH)
    elif partials is not None and item.splits > 1:
        store_for_merge(partials, item.slot.to(gl.int64) * TILING.rows + row, rows.live, column, softmax, WIDTH)
        if half == 0:
            count_split(timer)
    elif items.sharing is not None and prefix.splits > 0:
        store_for_merge(items.sharing, own_offsets(prefix, rows, TILING), rows.live, column, softmax, WIDTH)
    else:
        _store_half(problem.result, item, half, finalise(problem.result, rows, softmax), TILING)


@jit
def accumulate(
    v_pipe: KVPipeline, pipe: WeightPipeline, items: ItemIterator, problem: Problem, partials: Partials | None,
    timer: Timer | None, HALF: gl.constexpr, CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    for_each_item(_accumulate_item, (v_pipe, pipe, items, problem, partials, timer, gl.to_tensor(HALF)), items, CONFIG)
