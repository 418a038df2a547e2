"""The gradient of q for heads over 128: a program holds 128 rows of one head, while keys are streamed past."""

from typing import NamedTuple

from weft_attn.kernels.hopper.backward.copies import Source, Sources, clear_hidden_keys, copy
from weft_attn.kernels.hopper.backward.pipeline import (
    Ring,
    acquire,
    allocate_tiles,
    make_ring,
    resident,
    signal,
    stages_of,
)
from weft_attn.kernels.hopper.backward.plan import COHORT, Plan, load_key_tile
from weft_attn.kernels.hopper.backward.steps import accumulate, dproducts, start_product, store_sums, weigh, zero_sums
from weft_attn.kernels.hopper.descriptors import Runs
from weft_attn.kernels.hopper.gluon import (
    Shared,
    barriers,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    named_arrive,
    named_wait,
    product_layout,
    tma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.rings import stage_of, wait_for
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.masks import Masking, row_spans
from weft_attn.kernels.steps.statistics import Upstream
from weft_attn.kernels.tiles.batch import Layout, find_tile, first_tile, load_request
from weft_attn.kernels.tiles.items import Item, Rows, at_rows, whole_item
from weft_attn.kernels.tiles.views import View

ROWS = gl.constexpr(128)
_KEYS = gl.constexpr(64)  # as in the plan
_TURNS = gl.constexpr(8)  # the first of two named barriers


class _Stream(NamedTuple):
    tiles: gl.tuple
    ring: Ring


class _Buffers(NamedTuple):
    q: gl.tuple  # one or two column tiles, each [2 consumers, 64, width]
    d_out: gl.tuple
    rows_full: Shared  # for each consumer
    k: _Stream
    v: _Stream
    landed: Shared


class _KeyRange(NamedTuple):
    """The key tiles [first, stop) that a program visits."""

    first: gl.tensor
    stop: gl.tensor
    unmasked_first: gl.tensor
    unmasked_stop: gl.tensor
    planned: gl.tensor  # the index of the request's first one in the plan


@jit
def _rows(item: Item, row: gl.tensor) -> Rows:
    return Rows(item.request, item.first_row, item.token + row, item.head, item.token + row < item.queries)


@jit
def _find_keys(masking: Masking, item: Item, huge: gl.tensor, planned: gl.tensor) -> _KeyRange:
    rows = _rows(item, gl.arange(0, ROWS, gl.BlockedLayout([ROWS // 32], [32], [4], [0])))
    lo, hi = row_spans(masking, item, rows)
    first = gl.min(gl.where(lo < hi, lo, item.keys), 0) // _KEYS
    stop = gl.maximum(gl.cdiv(gl.max(gl.where(lo < hi, hi, 0), 0), _KEYS), first)
    latest_start, earliest_end = gl.max(gl.where(rows.live, lo, 0), 0), gl.min(gl.where(rows.live, hi, item.keys), 0)
    return _KeyRange(first, stop, gl.cdiv(latest_start, _KEYS), gl.where(huge, 0, earliest_end // _KEYS), planned)


@jit
def _fill(
    stream: _Stream, source: Source, landed: Shared, cleared: gl.tensor, plan: Plan, index: gl.tensor, n: gl.tensor,
    kv_head: gl.tensor, WIDTH: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Copy the plan's tile `index` of K or V. Returns the count of the tiles that had to be cleared."""
    tile = load_key_tile(plan, index)
    acquire(stream.ring, n)
    if tile.has_hidden_keys == 0:
        full = stage_of(stream.ring.full, n)
        mbarrier.expect(full, _KEYS * WIDTH * 2)
        copy(source, stream.tiles, n, full, tile.request, tile.first_key + tile.start, tile.keys, kv_head)
    else:
        mbarrier.expect(landed.index(0), _KEYS * WIDTH * 2)
        copy(source, stream.tiles, n, landed.index(0), tile.request, tile.first_key + tile.start, tile.keys, kv_head)
        wait_for(landed, cleared)
        clear_hidden_keys(stream.tiles, n, plan, index)
        signal(stream.ring.full, n)
        cleared += 1
    return cleared


@jit
def _load(buffers: _Buffers, sources: Sources, plan: Plan, item: Item, keys: _KeyRange, GEOMETRY: gl.constexpr) -> None:
    for wg in range(2):
        token, full = item.token + wg * 64, buffers.rows_full.index(wg)
        count = gl.minimum(gl.maximum(item.queries - token, 0), 64)
        mbarrier.expect(full, 64 * GEOMETRY.token_bytes)
        copy(sources.q, buffers.q, wg, full, item.request, item.first_row + token, count, item.head)
        copy(sources.d_out, buffers.d_out, wg, full, item.request, item.first_row + token, count, item.head)
    cleared, kv_head = 0, item.head // GEOMETRY.tiling.group
    for n in range(keys.stop - keys.first):
        index = keys.planned + keys.first + n
        cleared = _fill(
            buffers.k, sources.k, buffers.landed, cleared, plan, index, n, kv_head, GEOMETRY.columns + GEOMETRY.rest
        )
        cleared = _fill(buffers.v, sources.v, buffers.landed, cleared, plan, index, n, kv_head, GEOMETRY.values)


@jit
def _ping_pong(SIGNAL: gl.constexpr, WG: gl.constexpr) -> None:
    SIGNAL(gl.to_tensor(_TURNS + WG), gl.to_tensor(256))


@jit
def _start(rows: gl.tuple, stream: _Stream, n: gl.tensor) -> gl.tensor:
    wait_for(stream.ring.full, n)
    return start_product(rows, stages_of(stream.tiles, n))


@jit
def _multiply(buffers: _Buffers, tile: gl.tensor, n: gl.tensor, WG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The products, and the weights' gradient. V may have only one stage, so the consumers read it back to back."""
    q, d_out = [resident(part, tile, WG) for part in buffers.q], (resident(buffers.d_out[0], tile, WG),)
    _ping_pong(named_wait, WG)
    if WG == 0:
        products = _start(q, buffers.k, n)
        d_weights = _start(d_out, buffers.v, n)
        _ping_pong(named_arrive, 1)
        d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    else:
        d_weights = _start(d_out, buffers.v, n)
        products = _start(q, buffers.k, n)
        _ping_pong(named_arrive, 0)
        d_weights = warpgroup_mma_wait(len(buffers.q), deps=[d_weights])
    signal(buffers.v.ring.empty, n)
    return warpgroup_mma_wait(0, deps=[products]), d_weights


@jit
def _in_spans(offset: gl.tensor, length: gl.tensor) -> gl.tensor:
    """Whether 0 <= its row's offset + column < length. Only bits 1 and 2 of a column vary by thread; the rest fold."""
    column = gl.arange(0, _KEYS, gl.SliceLayout(0, product_layout(_KEYS)))[None, :]
    return (offset[:, None] + (column & 6) + (column & (_KEYS - 7))).to(gl.uint32) < length.to(gl.uint32)[:, None]


@jit
def _consume(
    buffers: _Buffers, problem: Problem, upstream: Upstream, d_q: View, item: Item, keys: _KeyRange, WG: gl.constexpr
) -> None:
    SCORES: gl.constexpr = product_layout(_KEYS)
    rows = _rows(item, WG * 64 + gl.arange(0, 64, gl.SliceLayout(1, SCORES)))
    lo, hi = row_spans(problem.masking, item, rows)
    base = gl.load(at_rows(upstream.bases, rows), rows.live, 0.0)[:, None]
    delta = gl.load(at_rows(upstream.deltas, rows), rows.live, 0.0)[:, None]
    sums = zero_sums(buffers.q)
    mbarrier.wait(buffers.rows_full.index(WG), 0)
    if WG == 1:
        _ping_pong(named_arrive, 0)
    for n in range(keys.stop - keys.first):
        tile = keys.first + n
        products, d_weights = _multiply(buffers, tile, n, WG)
        if (tile < keys.unmasked_first) | (tile >= keys.unmasked_stop):
            seen = _in_spans(tile * _KEYS - lo, gl.where(lo < hi, hi - lo, 0))
            _, slopes = weigh(products, base, seen, problem.scoring)
        else:
            _, slopes = weigh(products, base, None, problem.scoring)
        sums = accumulate(sums, dproducts(slopes, d_weights, delta, problem), stages_of(buffers.k.tiles, n))
        signal(buffers.k.ring.empty, n)
    if WG == 0:  # leave no arrival pending
        _ping_pong(named_wait, 0)
    # A row that sees no key may hold NaN.
    sums = [gl.where(gl.convert_layout(lo < hi, gl.SliceLayout(1, x.type.layout))[:, None], x, 0.0) for x in sums]
    token = item.token + WG * 64
    store_sums(d_q, sums, problem.scoring.scale, item.request, item.first_row + token, item.queries - token, item.head)


@Launcher
@jit(do_not_specialize=["requests", "tokens", "keys", "count"])
def _backward_wide_queries(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor, d_out: tma.tensor_descriptor,
    q_runs: Runs, k_runs: Runs, v_runs: Runs, d_out_runs: Runs, problem: Problem, upstream: Upstream, d_q: View,
    plan: Plan, layout: Layout, timer: Timer | None, requests: gl.tensor, tokens: gl.tensor, keys: gl.tensor,
    count: gl.tensor, GEOMETRY: gl.constexpr,
) -> None:  # fmt: skip
    """The last of the `count` row tiles, which are the longest, come first. A cohort of them meets its keys in L2."""
    program = gl.program_id(0)
    if timer is not None and program == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    index = count - 1 - (program // COHORT // GEOMETRY.tiling.head_blocks * COHORT + program % COHORT)
    number, tile = find_tile(layout.row_offsets, requests, tokens, gl.maximum(index, 0), ROWS)
    item = whole_item(
        load_request(layout, tokens, keys, number), tile * ROWS, program // COHORT % GEOMETRY.tiling.head_blocks
    )
    if (index < 0) | (tile < 0) | (item.token >= item.queries):
        stop_timer(timer)
        return
    V_STAGES: gl.constexpr = 1 if GEOMETRY.token_bytes > 768 else 2
    buffers = _Buffers(
        allocate_tiles(q.dtype, 2, 64, GEOMETRY.columns, GEOMETRY.rest),
        allocate_tiles(q.dtype, 2, 64, GEOMETRY.values, 0),
        barriers(2, 1),
        _Stream(allocate_tiles(q.dtype, 2, _KEYS, GEOMETRY.columns, GEOMETRY.rest), make_ring(2, 1, 2)),
        _Stream(allocate_tiles(q.dtype, V_STAGES, _KEYS, GEOMETRY.values, 0), make_ring(V_STAGES, 1, 2)),
        barriers(1, 1),
    )
    fence_async_shared()
    planned = first_tile(layout.key_offsets, keys, number, _KEYS)
    key_range = _find_keys(problem.masking, item, gl.load(upstream.huge + number), planned)
    sources = Sources(Source(q, q_runs), Source(k, k_runs), Source(v, v_runs), Source(d_out, d_out_runs))
    gl.warp_specialize(
        [
            (_consume, (buffers, problem, upstream, d_q, item, key_range, 0)),
            (_consume, (buffers, problem, upstream, d_q, item, key_range, 1)),
            (_load, (buffers, sources, plan, item, key_range, GEOMETRY)),
        ],
        [4, 1],
        [240, 24],
    )
    stop_timer(timer)
