"""The gradient of the bias: a program owns one tile of it, and sums over the axes that it is broadcast along."""

import triton
import triton.language as tl

from weft_attn.kernels.portable.backward.steps import dsoftmax, load_keys, rescore, where_seen
from weft_attn.kernels.portable.mainloop import load_q
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.kernels.runtime.timer import Cost, Timer, clock, start_timer, stop_timer
from weft_attn.kernels.steps.statistics import Upstream, load_stats
from weft_attn.kernels.tiles.batch import Layout, load_request
from weft_attn.kernels.tiles.items import item_rows, whole_item
from weft_attn.kernels.tiles.views import Table


@triton.jit
def _unravel(index: tl.tensor, heads: tl.tensor, row_tiles: tl.tensor, key_tiles: tl.tensor) -> tl.tuple:
    """(request, head, tile of rows, tile of keys)."""
    row, plane = index // key_tiles, index // key_tiles // row_tiles
    return plane // heads, plane % heads, row % row_tiles, index % key_tiles


@Launcher
@triton.jit(do_not_specialize=["requests", "tokens", "keys", "row_tiles", "key_tiles"])
def _backward_bias(
    problem: Problem, upstream: Upstream, d_bias: Table, layout: Layout, timer: Timer | None,
    requests: tl.tensor, tokens: tl.tensor, keys: tl.tensor, row_tiles: tl.tensor, key_tiles: tl.tensor,
    BROADCAST: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are tokens of one head, and `d_bias` holds whole tiles. BROADCAST has a flag for each axis."""
    TILING: tl.constexpr = CONFIG.tiling
    HEADS: tl.constexpr = TILING.kv_heads * TILING.group
    if timer is not None and tl.program_id(0) == 0:
        start_timer(timer, clock(), True, Cost(0.0, 0.0))
    own = _unravel(tl.program_id(0), 1 if BROADCAST.heads else HEADS, row_tiles, key_tiles)
    total = tl.full([TILING.rows, TILING.keys], 0.0, tl.float32)
    for number in range(own[0], requests if BROADCAST.requests else own[0] + 1):
        request = load_request(layout, tokens, keys, own[0] * 0 + number)
        more_rows = tl.cdiv(request.queries, TILING.rows) if BROADCAST.queries else 1
        more_keys = tl.cdiv(request.keys, TILING.keys) if BROADCAST.keys else 1
        for index in range((HEADS if BROADCAST.heads else 1) * more_rows * more_keys):
            step = _unravel(own[0] * 0 + index, HEADS, more_rows, more_keys)
            item = whole_item(request, (own[2] + step[2]) * TILING.rows, own[1] + step[1])
            rows = item_rows(item, tl.arange(0, TILING.rows), TILING)
            loaded = load_keys(problem, item, (own[3] + step[3]) * TILING.keys, TILING)
            tile = rescore(problem, item, rows, load_q(problem, rows), loaded, True, False)
            _, d_scores = dsoftmax(problem, tile, load_stats(upstream, rows), True, False)
            total += where_seen(tile, d_scores)

    token, key = own[2] * TILING.rows + tl.arange(0, TILING.rows), own[3] * TILING.keys + tl.arange(0, TILING.keys)
    plane = d_bias.base + own[0].to(tl.int64) * d_bias.strides[0] + own[1].to(tl.int64) * d_bias.strides[1]
    tl.store(plane + token.to(tl.int64)[:, None] * d_bias.strides[2] + key[None, :], total)
    stop_timer(timer)
