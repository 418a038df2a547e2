"""The warpgroup that multiplies q with each key tile, and turns the scores into weights."""

from weft_attn.kernels.hopper.gluon import (
    Shared,
    async_copy,
    async_load,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    sync_warps,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.head512.items import ItemIterator, for_each_item
from weft_attn.kernels.hopper.head512.pipeline import (
    K_COLUMNS,
    KEYS,
    WIDTH,
    KVPipeline,
    WeightPipeline,
    across,
    consumer_release,
    consumer_wait,
    product_layout,
)
from weft_attn.kernels.hopper.masks import apply_band
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.prefixes import Sharing, gather_members
from weft_attn.kernels.steps.scores import head_scales
from weft_attn.kernels.steps.softmax import exponentiate
from weft_attn.kernels.tiles.formats import PLAIN, decode
from weft_attn.kernels.tiles.items import Item, at_rows, item_rows
from weft_attn.kernels.tiles.views import View

_PARTS = gl.constexpr(WIDTH.value // K_COLUMNS.value)


@jit
def _load_query(
    stored: Shared, q: View, item: Item, sharing: Sharing | None, SCORES: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """The parts that shared memory has no room for pass through it into registers, which also spares its bandwidth."""
    STORED: gl.constexpr = stored.shape[0]
    COPIES: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0], across(gl.num_ctas(), 1, 0))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
    row = gl.arange(0, stored.shape[1], gl.SliceLayout(1, COPIES))
    rows = item_rows(item, row, TILING) if sharing is None else gather_members(sharing, item, row, TILING)[1]
    pointers = at_rows(q, rows)[:, None] + gl.arange(0, K_COLUMNS, gl.SliceLayout(0, COPIES))[None, :]
    held: gl.tuple = ()
    for first in gl.static_range(0, _PARTS, STORED):
        sync_warps()
        for i in gl.static_range(STORED):
            if q.encoding == PLAIN:
                async_load(stored.index(i), pointers + (first + i) * K_COLUMNS, rows.live[:, None])
            else:
                part = gl.load(pointers + (first + i) * K_COLUMNS, rows.live[:, None], 0)
                stored.index(i).store(decode(part, q.encoding))
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        sync_warps()
        for i in gl.static_range(STORED if first + STORED < _PARTS else 0):
            held += (stored.index(i).load(OPERAND),)
    return held


@jit
def _score_item(
    k_pipe: KVPipeline, pipe: WeightPipeline, stored: Shared, problem: Problem, sharing: Sharing | None, item: Item,
    first: gl.tensor, tiles: gl.tensor, n: gl.tensor, SHARED: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """A tile's weights are handed on only as the next tile's QK ends, so that their PV covers its softmax."""
    ROWS: gl.constexpr = stored.shape[1]
    SCORES: gl.constexpr = product_layout(KEYS, gl.num_ctas())
    held, unit = _load_query(stored, problem.q, item, sharing if SHARED else None, SCORES, TILING), problem.scoring.unit
    if problem.scoring.q_scale is not None or problem.cache.k_scale is not None:
        rows = item_rows(item, gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)), TILING)
        unit *= head_scales(problem.scoring, problem.cache.k_scale, rows.head, rows.live, TILING.group)
    row_sum = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    row_max = row_sum - float("inf")
    for tile in range(n, n + tiles):
        products = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        zero = tile >> 31  # or the compiler keeps all descriptors in registers, and spills
        for part in gl.static_range(_PARTS):
            keys = consumer_wait(k_pipe, tile * _PARTS + part + zero).permute((1, 0))
            query = held[part] if part < len(held) else stored.index(part - len(held) + zero)
            if part == _PARTS - 1:
                mbarrier.arrive(pipe.full.index(tile - 1 & 1), pred=tile > n)
            products = warpgroup_mma(query, keys, products, use_acc=part > 0, is_async=True)
            if part > 0:
                row_sum = warpgroup_mma_wait(1, deps=[row_sum])
                consumer_release(k_pipe, tile * _PARTS + part - 1)
        products = warpgroup_mma_wait(0, deps=[products])
        consumer_release(k_pipe, tile * _PARTS + _PARTS - 1)
        if not SHARED:  # all of whose rows see all its keys
            start = first + (tile - n) * KEYS
            products = apply_band(products, problem.masking.band, item, item.token + TILING.tokens - 1, start, TILING)
        row_max, weights, rescale = exponentiate(row_max, products, unit)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        mbarrier.wait(pipe.empty.index(tile & 1), tile + 2 >> 1 & 1)  # a new barrier lets the first two tiles pass
        pipe.weights.index(tile & 1).store(weights.to(pipe.weights.dtype))
        pipe.rescales.index(tile & 1).store(rescale)
        fence_async_shared()
    last = n + tiles - 1 & 1
    pipe.row_maxes.index(last).store(row_max)
    pipe.row_sums.index(last).store(row_sum)
    mbarrier.arrive(pipe.full.index(last))


@jit
def score_keys(
    k_pipe: KVPipeline, pipe: WeightPipeline, stored: Shared, items: ItemIterator, problem: Problem,
    CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    for_each_item(_score_item, (k_pipe, pipe, stored, problem, items.sharing), items, CONFIG)
