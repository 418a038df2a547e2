"""A consumer warpgroup: 64 rows of each item, or half of a low item's keys, from q to the sums of weighted values."""

from weft_attn.kernels.hopper.gluon import (
    any_above,
    as_words,
    fast_tanh,
    from_words,
    gl,
    hold_barriers,
    jit,
    mbarrier,
    named_arrive,
    named_wait,
    pack,
    product_layout,
    sync_warps,
    tma,
    unpack,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.prefill.epilogue import EpilogueParams, item_epilogue
from weft_attn.kernels.hopper.prefill.handover import give_sums, take_sums
from weft_attn.kernels.hopper.prefill.pipeline import (
    TURNS,
    VOTES,
    WG_ROWS,
    ItemPipeline,
    KeyRange,
    KVPipeline,
    consumer_release,
    consumer_wait,
    q_stage,
    read_item,
    read_key_range,
)
from weft_attn.kernels.hopper.prefill.rotation import convert_q, rotate_back, rotate_q
from weft_attn.kernels.hopper.prefill.tiles import as_dtype, concatenate, for_rows_of
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.masks import row_spans
from weft_attn.kernels.steps.prefixes import is_shared
from weft_attn.kernels.steps.scores import Scoring, head_scales, score
from weft_attn.kernels.steps.softmax import COARSE, LOG2_E, Softmax, exponentiate, ordered_sum
from weft_attn.kernels.tiles.formats import INT4
from weft_attn.kernels.tiles.items import Item, item_rows, tile_shape, used_rows

_FEW_STEPS = gl.constexpr(2)  # so few are over sooner as masked ones, whose instructions are already in the cache
_MAX_WEIGHT = gl.constexpr(2.0**15)  # within float16's range
_FEW_TILES, _LONG_ITEM = gl.constexpr(3), gl.constexpr(16)  # of rows, and of keys


@jit
def _thread_sums(weights: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """[rows, 4] partial sums, one a thread, which need no shuffles until the item ends. By segments, [rows] sums."""
    if TILING.segment:
        return for_rows_of(ordered_sum(weights), weights)
    else:
        return gl.sum(gl.sum(weights.reshape([WG_ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@jit
def _for_sums(values: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return values if len(sums.shape) == 1 else for_rows_of(values, sums)[:, None].broadcast_to(sums.shape)


@jit
def _ping_pong(SIGNAL: gl.constexpr, WG: gl.constexpr, VARIANT: gl.constexpr) -> None:
    """Wait for WG's turn at the tensor cores, or give it. Left alone, the consumers may both do a softmax at once."""
    if VARIANT.takes_turns:
        SIGNAL(gl.to_tensor(TURNS + WG), gl.to_tensor(256))


@jit
def _own_keys(pipe: KVPipeline, n: gl.tensor, exists: gl.tensor, WG: gl.constexpr, VARIANT: gl.constexpr) -> gl.tuple:
    """Wait for the n-th tile of K or V."""
    HALF: gl.constexpr = VARIANT.geometry.keys // 2
    tiles = consumer_wait(pipe, n, exists)
    return [tile.slice(WG * HALF, HALF) for tile in tiles] if VARIANT.splits_keys else tiles


@jit
def _start_pv(p: gl.tensor, v: gl.tuple, acc: gl.tuple, use_acc: gl.tensor) -> gl.tuple:
    pv: gl.tuple = ()
    for i in gl.static_range(len(v)):
        weights = gl.convert_layout(p, gl.DotOperandLayout(0, acc[i].type.layout, 2), assert_trivial=True)
        pv += (warpgroup_mma(weights, v[i], acc[i], use_acc=use_acc, is_async=True),)
    return pv


@jit
def _start_products(
    q: gl.tuple, p: gl.tensor, blank: gl.tensor, acc: gl.tuple, k_pipe: KVPipeline, v_pipe: KVPipeline,
    step: gl.tensor, has_v: gl.tensor, use_acc: gl.tensor, WG: gl.constexpr, VARIANT: gl.constexpr,
) -> tuple[gl.tensor, gl.tuple]:  # fmt: skip
    _ping_pong(named_wait, WG, VARIANT)
    qk, k = blank, _own_keys(k_pipe, step, True, WG, VARIANT)
    for i in gl.static_range(len(q)):
        qk = warpgroup_mma(q[i], k[i].permute((1, 0)), qk, use_acc=i > 0, is_async=True)
    pv = _start_pv(p, _own_keys(v_pipe, step - 1, has_v, WG, VARIANT), acc, use_acc)
    _ping_pong(named_arrive, 1 - WG, VARIANT)
    sync_warps()  # Triton wants one between two waits on a barrier, and here it delays no product
    return qk, pv


@jit
def _finish(pv: gl.tuple, p: gl.tensor) -> gl.tuple:
    """The registers of p are in use until here."""
    if len(pv) == 1:
        return (warpgroup_mma_wait(0, deps=[pv[0], p])[0],)
    else:
        first, rest, _ = warpgroup_mma_wait(0, deps=[pv[0], pv[1], p])
        return first, rest


@jit
def _cap(products: gl.tensor, scales: gl.tensor, scoring: Scoring, TILING: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Base-2 scores, as a tile and each row's positive factor, which the exponent's multiply-add applies for free."""
    if TILING.segment:  # the portable kernel's bits
        return score(products, scoring, None, None, None, None), gl.full_like(scales, scoring.unit)
    else:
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
def _apply_mask(
    scores: gl.tensor, lo: gl.tensor, hi: gl.tensor, key_range: KeyRange, tile: gl.tensor, WG: gl.constexpr,
    VARIANT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Keep each row's keys [lo, hi)."""
    start = key_range.origin + tile * VARIANT.geometry.keys + (WG * scores.shape[1] if VARIANT.splits_keys else 0)
    if VARIANT.starts_late and tile < key_range.unmasked_first:
        scores = gl.where(_before(lo - start, scores), -float("inf"), scores)
    return gl.where(_before(hi - start, scores), scores, -float("inf"))


@jit
def _overlap(rescale: gl.tensor, sums: gl.tensor, scoring: Scoring, VARIANT: gl.constexpr) -> None:
    """Find the row maxes before the wait for PV, and as many exponents as there is time for while it runs."""
    ROWS: gl.constexpr = VARIANT.geometry.overlapped_rows if scoring.softcap is None else 0
    factors = _for_sums(rescale, sums)
    if VARIANT.geometry.columns > 64 or VARIANT.geometry.dequantises_v:  # or else PV is too short to matter
        hold_barriers(-sums if ROWS == 2 else factors, -sums if ROWS >= 1 else factors)


@jit
def _idle(k_pipe: KVPipeline, v_pipe: KVPipeline, step: gl.tensor, WG: gl.constexpr, VARIANT: gl.constexpr) -> None:
    """The barriers of a step, which leaves the tensor cores to the other consumer."""
    _ping_pong(named_wait, WG, VARIANT)
    _ping_pong(named_arrive, 1 - WG, VARIANT)
    consumer_wait(k_pipe, step, True)
    consumer_release(k_pipe, step)
    consumer_wait(v_pipe, step - 1, True)
    consumer_release(v_pipe, step - 1)
    sync_warps()


@jit
def _rescale(acc: gl.tuple, rescale: gl.tensor) -> gl.tuple:
    return [part * for_rows_of(rescale, part)[:, None] for part in acc]


@jit
def _steps_under_one_max(
    q: gl.tuple, packed: gl.tensor, blank: gl.tensor, acc: gl.tuple, sums: gl.tensor, row_max: gl.tensor,
    scales: gl.tensor, scoring: Scoring, k_pipe: KVPipeline, v_pipe: KVPipeline, step: gl.tensor, stop: gl.tensor,
    opened: gl.tensor, WG: gl.constexpr, VARIANT: gl.constexpr,
) -> tuple[gl.tensor, gl.tuple, gl.tensor, gl.tensor]:  # fmt: skip
    """Unmasked steps that neither look for a row max nor rescale. Returns the first step that is still to take.

    They end early at a tile whose weights could overflow, and leave its step's stages full, so that it can be repeated.
    """
    DTYPE: gl.constexpr = v_pipe.tiles[0].dtype
    while step < stop:
        p = unpack(packed, DTYPE, acc[0].type.layout)
        qk, pv = _start_products(q, p, blank, acc, k_pipe, v_pipe, step, True, step > opened + 1, WG, VARIANT)
        scores, factor = _cap(warpgroup_mma_wait(len(pv), deps=[qk]), scales, scoring, VARIANT.tiling)
        weights = gl.exp2(gl.fma(scores, factor[:, None], -row_max[:, None]))
        added = _thread_sums(weights, VARIANT.tiling)
        overflows = any_above(added, _MAX_WEIGHT, VOTES + WG)
        acc = _finish(pv, p)
        packed = pack(weights, DTYPE)
        if overflows:
            stop = step
        else:
            consumer_release(k_pipe, step)
            consumer_release(v_pipe, step - 1)
            sums, step = sums + added, step + 1
    return packed, acc, sums, step


@jit
def _sits_out(item: Item, unmasked: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """Whether the second consumer skips a tile without rows for it.

    Not beside a few full tiles over many keys. It would draw ahead of those, until they no longer shared L2.
    """
    keeps_pace = (item.token > 0) & (item.token < _FEW_TILES * tile_shape(item, TILING).tokens) & (unmasked > _LONG_ITEM)
    return (used_rows(item, TILING) <= WG_ROWS) & ~keeps_pace


@jit
def _await_item(items: ItemPipeline, ordinal: gl.tensor) -> gl.tensor:
    """Its key tiles, once its rows of q have arrived."""
    mbarrier.wait(items.q_full, ordinal & 1)
    return read_key_range(items, ordinal).tiles


@jit
def _end_item(
    items: ItemPipeline, ordinal: gl.tensor, problem: Problem, params: EpilogueParams, matrices: gl.tuple,
    row_max: gl.tensor, sums: gl.tensor, acc: gl.tuple, WG: gl.constexpr, VARIANT: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """It works on `acc` in place, and returns that, or the next product would keep the old registers."""
    if len(matrices) and problem.cache.v.encoding == INT4:
        acc = (rotate_back(acc[0], problem.cache.v, matrices),)
    out = acc[0] if len(acc) == 1 else concatenate(acc[0], acc[1])
    row_sum = sums if VARIANT.tiling.segment else gl.sum(sums, 1)
    softmax = Softmax(for_rows_of(row_max, out), for_rows_of(row_sum, out), out)
    if not VARIANT.splits_keys:
        out = item_epilogue(params, problem, items, ordinal, softmax, WG, VARIANT)
    elif WG == 0:
        item_epilogue(params, problem, items, ordinal, take_sums(params.handover, ordinal, softmax), WG, VARIANT)
    else:
        give_sums(params.handover, ordinal, softmax)
    if VARIANT.tiling.segment and len(acc) == 1:
        acc = (out,)
    return acc


@jit
def consume(
    items: ItemPipeline, k_pipe: KVPipeline, v_pipe: KVPipeline, problem: Problem, params: EpilogueParams,
    matrices: gl.tuple, WG: gl.constexpr, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """Step n starts QK of key tile n and PV of tile n - 1, and computes a softmax while the second runs.

    The outer loop takes one masked step, and then the unmasked ones that follow it, which thus have no branch. Key
    tiles come last first, so an item opens on a masked step, and that step also ends the item before it. The last
    item ends on a PV alone.
    """
    TILING: gl.constexpr = VARIANT.tiling
    DTYPE: gl.constexpr = v_pipe.tiles[0].dtype
    QK: gl.constexpr = k_pipe.tiles[0].dtype
    KEYS: gl.constexpr = VARIANT.geometry.keys // (2 if VARIANT.splits_keys else 1)
    HALF: gl.constexpr = 0 if VARIANT.splits_keys else WG  # of the tile's rows
    Q_BITS: gl.constexpr = 8 * VARIANT.geometry.q_bytes
    SCORES: gl.constexpr = product_layout(KEYS, Q_BITS)
    HELD: gl.constexpr = gl.DotOperandLayout(0, SCORES, 32 // Q_BITS)
    WIDTH: gl.constexpr = VARIANT.geometry.values
    REST: gl.constexpr = VARIANT.geometry.value_rest
    # With a fourth warpgroup a thread starts with 128 registers, and ptxas refuses any instruction that names more.
    OUTPUT: gl.constexpr = product_layout(min(WIDTH, 128) if VARIANT.geometry.dequantises_v else WIDTH)
    row = gl.arange(0, WG_ROWS, gl.SliceLayout(1, SCORES)) + HALF * WG_ROWS
    blank = gl.zeros([WG_ROWS, KEYS], gl.float32, SCORES)
    acc: gl.tuple = (gl.zeros([WG_ROWS, WIDTH], gl.float32, OUTPUT),)
    if REST:
        acc += (gl.zeros([WG_ROWS, REST], gl.float32, product_layout(REST)),)
    packed, sums = pack(blank, DTYPE), _thread_sums(blank, TILING)
    held = as_words(items.q[0].index(HALF).load(HELD).to(QK))
    row_max = gl.zeros([WG_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    q_factors = row_max + 1
    ordinal, step, opened = 0, 0, 0  # the item's first step,
    left, opens = _await_item(items, ordinal), step == 0  # and its key tiles that are still to come
    if WG == 1:
        _ping_pong(named_arrive, 0, VARIANT)
    while left > 0:
        summed = step > opened + 1
        if opens:
            opened = step
            if len(matrices) or items.q[0].dtype != QK:
                half, factors = (
                    rotate_q(items, ordinal, problem.cache.k, matrices, WG)
                    if len(matrices)
                    else convert_q(items, ordinal, WG)
                )
                held, q_factors = gl.convert_layout(half, HELD, True), for_rows_of(factors, blank)
            else:
                held = as_words(items.q[0].index(HALF).load(HELD))
            mbarrier.arrive(items.empty)
        left -= 1
        q: gl.tuple = (from_words(held, QK),)
        if len(items.q) == 2:
            q += (as_dtype(items.q[1].index(q_stage(ordinal, HALF, 1)), QK),)

        # At a program's first step, PV runs on stale memory and is dropped.
        p = unpack(packed, DTYPE, OUTPUT)
        qk, pv = _start_products(q, p, blank, acc, k_pipe, v_pipe, step, step > 0, summed, WG, VARIANT)
        item, key_range = read_item(items, ordinal), read_key_range(items, ordinal)
        rows = item_rows(item, row, TILING)
        scales = (problem.scoring.scale * q_factors) * head_scales(
            problem.scoring, problem.cache.k_scale, rows.head, rows.live, TILING.group
        )
        if not VARIANT.shared:
            lo, hi = row_spans(problem.masking, item, rows)
        if VARIANT.some_shared:
            lo, hi = gl.where(is_shared(item), item.begin, lo), gl.where(is_shared(item), item.end, hi)
        unmasked = gl.where(left <= key_range.unmasked_stop, gl.maximum(left - key_range.unmasked_first, 0), 0)
        busy_steps = unmasked if HALF == 0 else gl.where(_sits_out(item, unmasked, TILING), 0, unmasked)
        products = warpgroup_mma_wait(len(pv), deps=[qk])
        consumer_release(k_pipe, step)
        scores, factor = _cap(products, scales, problem.scoring, TILING)
        if not VARIANT.shared:
            scores = _apply_mask(scores, lo, hi, key_range, left, WG, VARIANT)
        new_max, weights, rescale = exponentiate(gl.where(opens, -float("inf"), row_max), scores, factor)
        new_sums = gl.where(opens, 0.0, sums * _for_sums(rescale, sums)) + _thread_sums(weights, TILING)
        _overlap(rescale, new_sums, problem.scoring, VARIANT)
        acc = _finish(pv, p)
        packed = pack(weights, DTYPE)
        if step > 0:
            consumer_release(v_pipe, step - 1)
        if not opens:
            acc = _rescale(acc, rescale)
        elif step > 0:
            acc = _end_item(items, ordinal - 1, problem, params, matrices, row_max, sums, acc, WG, VARIANT)
        row_max, sums, step = new_max, new_sums, step + 1

        if HALF == 1:
            for n in range(step, step + unmasked - busy_steps):
                _idle(k_pipe, v_pipe, n, WG, VARIANT)
        if not VARIANT.geometry.keeps_row_max:
            for n in range(step, step + busy_steps):
                p = unpack(packed, DTYPE, OUTPUT)
                qk, pv = _start_products(q, p, blank, acc, k_pipe, v_pipe, n, True, n > opened + 1, WG, VARIANT)
                products = warpgroup_mma_wait(len(pv), deps=[qk])
                consumer_release(k_pipe, n)
                scores, factor = _cap(products, scales, problem.scoring, TILING)
                row_max, weights, rescale = exponentiate(row_max, scores, factor)
                sums = sums * _for_sums(rescale, sums) + _thread_sums(weights, TILING)
                _overlap(rescale, sums, problem.scoring, VARIANT)
                acc = _finish(pv, p)
                consumer_release(v_pipe, n - 1)
                packed = pack(weights, DTYPE)
                acc = _rescale(acc, rescale)  # any earlier, and ptxas serialises the two products
        elif busy_steps > _FEW_STEPS:
            row_max = gl.where(rows.live, row_max, COARSE)  # padding then never overflows
            is_coarse = any_above(gl.abs(row_max), COARSE, VOTES + WG)  # as is that of a row that has seen no key
            stop = gl.where(is_coarse, step, step + busy_steps)
            packed, acc, sums, reached = _steps_under_one_max(
                q, packed, blank, acc, sums, row_max, scales, problem.scoring, k_pipe, v_pipe, step, stop, opened, WG,
                VARIANT,
            )  # fmt: skip
            repeats = reached < stop  # then its PV must add nothing, and keep the sums. A branch would spill
            packed, opened = gl.where(repeats, 0, packed), gl.where(repeats, opened - 1, opened)
            unmasked = reached - step
        else:
            unmasked -= busy_steps
        step, left = step + unmasked, left - unmasked
        opens = left == 0
        if opens:
            ordinal += 1
            left = _await_item(items, ordinal)

    p = unpack(packed, DTYPE, OUTPUT)
    acc = _finish(_start_pv(p, _own_keys(v_pipe, step - 1, True, WG, VARIANT), acc, step > opened + 1), p)
    consumer_release(v_pipe, step - 1)
    _end_item(items, ordinal - 1, problem, params, matrices, row_max, sums, acc, WG, VARIANT)
    if WG == 0:  # leave no arrival pending
        _ping_pong(named_wait, 0, VARIANT)
    tma.store_wait(0)
