"""A warpgroup of the Hopper kernel: 64 rows of each item, from q to the sums of weighted values."""

from weft_attn.kernels.hopper.gluon import (
    fast_tanh,
    gl,
    hold_barriers,
    jit,
    mbarrier,
    pack,
    product_layout,
    tma,
    unpack,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.prefill.epilogue import Outlet, finish_item
from weft_attn.kernels.hopper.prefill.pipeline import (
    GROUP_ROWS,
    Desk,
    Ring,
    Route,
    await_tile,
    q_slot,
    read_item,
    read_route,
    release_tile,
)
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.cache import Cache
from weft_attn.kernels.steps.masks import row_spans
from weft_attn.kernels.steps.scores import Scoring
from weft_attn.kernels.steps.softmax import LOG2_E, Softmax, raise_peak
from weft_attn.kernels.tiles.items import Item, Rows, item_rows
from weft_attn.kernels.tiles.views import load_head_scale


@jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 4] partial sums, one a thread, which need no shuffles until the item ends."""
    return gl.sum(gl.sum(weights.reshape([GROUP_ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@jit
def _for_rows_of(values: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout))


@jit
def _start_products(q: gl.tuple, k: gl.tuple, blank: gl.tensor) -> gl.tensor:
    products = warpgroup_mma(q[0], k[0].permute((1, 0)), blank, use_acc=False, is_async=True)
    if len(q) == 2:
        products = warpgroup_mma(q[1], k[1].permute((1, 0)), products, is_async=True)
    return products


@jit
def _row_scales(scoring: Scoring, cache: Cache, item: Item, rows: Rows, TILING: gl.constexpr) -> gl.tensor:
    scales = gl.full_like(rows.head, scoring.scale, dtype=gl.float32)
    if scoring.q_scale is not None:
        scales *= load_head_scale(scoring.q_scale, rows.head, rows.live)
    if cache.k_scale is not None:
        scales *= load_head_scale(cache.k_scale, item.head // TILING.group, True)
    return scales


@jit
def _cap(products: gl.tensor, scales: gl.tensor, scoring: Scoring) -> tuple[gl.tensor, gl.tensor]:
    """Base-2 scores, as a tile and each row's positive factor, which the exponent's multiply-add applies for free."""
    if scoring.softcap is not None:
        products = fast_tanh(products * (scales / scoring.softcap)[:, None])
        scales = gl.full_like(scales, scoring.softcap)
    return products, scales * LOG2_E


@jit
def _before(limit: gl.tensor, scores: gl.tensor) -> gl.tensor:
    """Whether each column is below its row's limit. Only bits 1 and 2 of a column vary by thread; the rest fold."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return (column & (scores.shape[1] - 7)) < limit[:, None] - (column & 6)


@jit
def _hide_edges(
    scores: gl.tensor, lo: gl.tensor, hi: gl.tensor, route: Route, tile: gl.tensor,
    LAST: gl.constexpr, VARIANT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Keep each row's keys [lo, hi), counted from the route's origin, in a tile that may be the item's LAST."""
    start = tile * VARIANT.geometry.keys
    if VARIANT.edges and tile < route.clear_first:
        scores = gl.where(_before(lo - start, scores), -float("inf"), scores)
    if LAST or (VARIANT.edges and tile >= route.clear_stop):
        scores = gl.where(_before(hi - start, scores), scores, -float("inf"))
    return scores


@jit
def attend(
    desk: Desk, k_ring: Ring, v_ring: Ring, problem: Problem, outlet: Outlet, GROUP: gl.constexpr, VARIANT: gl.constexpr
) -> None:
    """Step n starts QK of key tile n and PV of tile n - 1, and computes a softmax while the second runs.

    The steps run on across items, so an item's first step ends the item before it. Key tiles come last first, and
    the row tiles are aligned, so that step meets the diagonal or the request's end. The route names any other edges.
    """
    TILING: gl.constexpr = VARIANT.tiling
    DTYPE: gl.constexpr = v_ring.parts[0].dtype
    KEYS: gl.constexpr = VARIANT.geometry.keys
    Q_BITS: gl.constexpr = 8 * VARIANT.geometry.q_bytes
    SCORES: gl.constexpr = product_layout(KEYS, Q_BITS)
    WIDTH: gl.constexpr = VARIANT.geometry.values
    # With a fourth warpgroup a thread starts with 128 registers, and ptxas refuses any instruction that names more.
    OUTPUT: gl.constexpr = product_layout(min(WIDTH, 128) if VARIANT.geometry.widens_values else WIDTH)
    row = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SCORES)) + GROUP * GROUP_ROWS
    blank = gl.zeros([GROUP_ROWS, KEYS], gl.float32, SCORES)
    acc = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, OUTPUT)
    packed, sums = pack(blank, DTYPE), _thread_sums(blank)
    peak = gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    turn, step, count = 0, 0, 1
    while count > 0:
        accumulated = count > 1
        mbarrier.wait(desk.q_full, turn & 1)
        route = read_route(desk, turn)
        count = route.tiles
        q: gl.tuple = (desk.q[0].index(GROUP).load(gl.DotOperandLayout(0, SCORES, 32 // Q_BITS)),)
        if len(desk.q) == 2:
            q += (desk.q[1].index(q_slot(turn, GROUP, 1)),)
        mbarrier.arrive(desk.taken)

        # Before the first item and after the last, one of these products runs on stale memory and is dropped.
        p = unpack(packed, DTYPE, OUTPUT)
        qk = _start_products(q, await_tile(k_ring, step, count > 0), blank)
        pv = warpgroup_mma(p, await_tile(v_ring, step - 1, turn > 0)[0], acc, use_acc=accumulated, is_async=True)
        item = read_item(desk, turn)
        rows = item_rows(item, row, TILING)
        scales = _row_scales(problem.scoring, problem.cache, item, rows, TILING)
        lo, hi = row_spans(problem.masking, item, rows)
        lo, hi = lo - route.origin, hi - route.origin
        products = warpgroup_mma_wait(1, deps=[qk])
        if count > 0:
            release_tile(k_ring, step)
        scores, factor = _cap(products, scales, problem.scoring)
        scores = _hide_edges(scores, lo, hi, route, count - 1, True, VARIANT)
        first_peak, base, _ = raise_peak(gl.full_like(peak, -float("inf")), gl.max(scores, 1) * factor)
        weights = gl.exp2(scores * factor[:, None] - base[:, None])
        acc, p = warpgroup_mma_wait(0, deps=[pv, p])  # p's registers are in use until here
        packed, first_sums = pack(weights, DTYPE), _thread_sums(weights)
        if turn > 0:
            release_tile(v_ring, step - 1)
            softmax = Softmax(_for_rows_of(peak, acc), _for_rows_of(gl.sum(sums, 1), acc), acc)
            finish_item(outlet, problem, read_item(desk, turn - 1), softmax, GROUP, VARIANT)
        peak, sums = first_peak, first_sums
        step += 1

        for done in range(1, count):
            p = unpack(packed, DTYPE, OUTPUT)
            qk = _start_products(q, await_tile(k_ring, step, True), blank)
            pv = warpgroup_mma(p, await_tile(v_ring, step - 1, True)[0], acc, use_acc=done > 1, is_async=True)
            products = warpgroup_mma_wait(1, deps=[qk])
            release_tile(k_ring, step)
            scores, factor = _cap(products, scales, problem.scoring)
            scores = _hide_edges(scores, lo, hi, route, count - 1 - done, False, VARIANT)
            peak, base, fade = raise_peak(peak, gl.max(scores, 1) * factor)
            weights = gl.exp2(scores * factor[:, None] - base[:, None])
            sums = sums * _for_rows_of(fade, sums)[:, None] + _thread_sums(weights)
            hold_barriers(sums)  # or the wait may come first, and no exponent overlaps the product
            acc, p = warpgroup_mma_wait(0, deps=[pv, p])
            release_tile(v_ring, step - 1)
            packed = pack(weights, DTYPE)
            acc *= _for_rows_of(fade, acc)[:, None]  # any earlier, and ptxas serialises the two products
            step += 1
        turn += 1
    tma.store_wait(0)
