"""A consumer warpgroup: 64 rows of each item, or half of a low item's keys, from q to the sums of weighted values."""

from weft_attn.kernels.hopper.gluon import (
    as_words,
    from_words,
    gl,
    jit,
    mbarrier,
    named_arrive,
    named_wait,
    pack,
    product_layout,
    tma,
    unpack,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.prefill.epilogue import EpilogueParams, item_epilogue
from weft_attn.kernels.hopper.prefill.handover import give_sums, take_sums
from weft_attn.kernels.hopper.prefill.pipeline import (
    WG_ROWS,
    ItemPipeline,
    KeyRange,
    KVPipeline,
    consumer_release,
    q_stage,
    read_item,
    read_key_range,
)
from weft_attn.kernels.hopper.prefill.rotation import convert_q, rotate_back, rotate_q
from weft_attn.kernels.hopper.prefill.steps import (
    cap,
    finish_pv,
    for_sums,
    overlap,
    own_keys,
    ping_pong,
    rescale_sums,
    start_products,
    start_pv,
    thread_sums,
)
from weft_attn.kernels.hopper.prefill.tiles import as_dtype, concatenate, for_rows_of
from weft_attn.kernels.hopper.prefill.unmasked import (
    Operands,
    Running,
    idle,
    sits_out,
    steps_under_one_max,
    unmasked_steps,
)
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.masks import row_spans
from weft_attn.kernels.steps.prefixes import is_shared
from weft_attn.kernels.steps.scores import head_scales
from weft_attn.kernels.steps.softmax import Softmax, exponentiate
from weft_attn.kernels.tiles.formats import INT4
from weft_attn.kernels.tiles.items import item_rows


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
    packed, sums = pack(blank, DTYPE), thread_sums(blank, TILING)
    held = as_words(items.q[0].index(HALF).load(HELD).to(QK))
    row_max = gl.zeros([WG_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    q_factors = row_max + 1
    ordinal, step, opened = 0, 0, 0  # the item's first step,
    left, opens = _await_item(items, ordinal), step == 0  # and its key tiles that are still to come
    if WG == 1:
        ping_pong(named_arrive, 0, VARIANT)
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
        qk, pv = start_products(q, p, blank, acc, k_pipe, v_pipe, step, step > 0, summed, WG, VARIANT)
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
        busy_steps = unmasked if HALF == 0 else gl.where(sits_out(item, unmasked, TILING), 0, unmasked)
        products = warpgroup_mma_wait(len(pv), deps=[qk])
        consumer_release(k_pipe, step)
        scores, factor = cap(products, scales, problem.scoring, TILING)
        if not VARIANT.shared:
            scores = _apply_mask(scores, lo, hi, key_range, left, WG, VARIANT)
        new_max, weights, rescale = exponentiate(gl.where(opens, -float("inf"), row_max), scores, factor)
        new_sums = gl.where(opens, 0.0, sums * for_sums(rescale, sums)) + thread_sums(weights, TILING)
        overlap(rescale, new_sums, problem.scoring, VARIANT)
        acc = finish_pv(pv, p)
        packed = pack(weights, DTYPE)
        if step > 0:
            consumer_release(v_pipe, step - 1)
        if not opens:
            acc = rescale_sums(acc, rescale)
        elif step > 0:
            acc = _end_item(items, ordinal - 1, problem, params, matrices, row_max, sums, acc, WG, VARIANT)
        row_max, sums, step = new_max, new_sums, step + 1

        if HALF == 1:
            for n in range(step, step + unmasked - busy_steps):
                idle(k_pipe, v_pipe, n, WG, VARIANT)
        operands, running = Operands(q, scales, blank, k_pipe, v_pipe), Running(packed, acc, row_max, sums, opened)
        if not VARIANT.keeps_row_max:
            running = unmasked_steps(operands, running, problem.scoring, step, step + busy_steps, WG, VARIANT)
        elif busy_steps > 0:
            stop = step + busy_steps
            running, stop = steps_under_one_max(operands, running, problem.scoring, rows.live, step, stop, WG, VARIANT)
            unmasked = stop - step
        packed, acc, row_max, sums, opened = running
        step, left = step + unmasked, left - unmasked
        opens = left == 0
        if opens:
            ordinal += 1
            left = _await_item(items, ordinal)

    p = unpack(packed, DTYPE, OUTPUT)
    acc = finish_pv(start_pv(p, own_keys(v_pipe, step - 1, True, WG, VARIANT), acc, step > opened + 1), p)
    consumer_release(v_pipe, step - 1)
    _end_item(items, ordinal - 1, problem, params, matrices, row_max, sums, acc, WG, VARIANT)
    if WG == 0:  # leave no arrival pending
        ping_pong(named_wait, 0, VARIANT)
    tma.store_wait(0)
