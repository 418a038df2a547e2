"""The portable kernel of sparse attention: a token's heads stay resident, and score the rows that its list names."""

import triton
import triton.language as tl

from weft_attn.kernels.problem import Launch, Problem
from weft_attn.kernels.runtime.launch import Launcher, begin_launch
from weft_attn.kernels.runtime.timer import Timer, count_launch, count_split, read_timer, stop_timer
from weft_attn.kernels.sparse import VARYING, with_merge
from weft_attn.kernels.steps.cache import load_values, multiply_keys, restore_columns, scale_values
from weft_attn.kernels.steps.cost import listed_cost
from weft_attn.kernels.steps.epilogue import epilogue
from weft_attn.kernels.steps.keys import Place, at_place
from weft_attn.kernels.steps.products import load_operand
from weft_attn.kernels.steps.scores import score
from weft_attn.kernels.steps.softmax import Softmax, add_keys, empty_softmax
from weft_attn.kernels.steps.split_k import Partials, store_partials
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.formats import DS_MLA_BLOCK, DS_MLA_LATENT, ds_mla_rotary, ds_mla_scales, is_ds_mla
from weft_attn.kernels.tiles.items import Item, Rows, at_rows, item_rows
from weft_attn.kernels.tiles.lists import Lists, Shares, is_key, item_count, list_item, load_entries
from weft_attn.kernels.tiles.views import View, column_tiles, load_columns


@triton.jit
def _load_columns_of_pair(q: View, rotary: View, rows: Rows, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """As if the two stood side by side."""
    if FIRST < q.width:
        tile = load_columns(q, at_rows(q, rows), rows.live, FIRST, COUNT)
    if FIRST + COUNT > q.width:
        column = (tl.arange(FIRST, FIRST + COUNT) - q.width)[None, :]
        wanted = rows.live[:, None] & (column >= 0) & (column < rotary.width)
        rest = tl.load(at_rows(rotary, rows)[:, None] + column.to(tl.int64) * rotary.strides[3], wanted, 0)
        tile = tl.where(column < 0, tile, rest) if FIRST < q.width else rest
    return tile


@triton.jit
def _load_query(q: View, rotary: View | None, k: View, rows: Rows) -> tl.tuple:
    """In the column tiles of the keys."""
    if rotary is None:
        return load_operand(q, at_rows(q, rows), rows.live, q.base.dtype.element_ty)
    else:
        WIDTH: tl.constexpr = q.width + rotary.width
        WIDTHS: tl.constexpr = column_tiles(WIDTH, WIDTH if WIDTH == DS_MLA_LATENT else k.padded)
        tiles: tl.tuple = (_load_columns_of_pair(q, rotary, rows, 0, WIDTHS[0]),)
        if WIDTHS[1] != 0:
            tiles += (_load_columns_of_pair(q, rotary, rows, WIDTHS[0], WIDTHS[1]),)
        return tiles


@triton.jit
def _load_ds_mla(k: View, starts: tl.tensor, live: tl.tensor, q: tl.tuple) -> tl.tuple:
    BLOCKS: tl.constexpr = DS_MLA_LATENT // DS_MLA_BLOCK
    codes = load_columns(k, starts, live, 0, DS_MLA_LATENT)
    scales = tl.load(ds_mla_scales(starts)[:, None] + tl.arange(0, BLOCKS)[None, :], live[:, None], 0)
    latent = codes.reshape(codes.shape[0], BLOCKS, DS_MLA_BLOCK).to(tl.float32) * scales[:, :, None]
    tiles: tl.tuple = (latent.reshape(codes.shape).to(q[0].dtype),)
    if len(q) == 2:
        rotary = tl.load(ds_mla_rotary(starts)[:, None] + tl.arange(0, q[1].shape[1])[None, :], live[:, None], 0)
        tiles += (rotary.to(tl.float32).to(q[1].dtype),)
    return tiles


@triton.jit
def _forward(problem: Problem, lists: Lists, item: Item, rows: Rows, TILING: tl.constexpr) -> Softmax:
    q = _load_query(problem.q, problem.q_rotary, problem.cache.k, rows)
    softmax, kv_head = empty_softmax(TILING.rows, problem.cache.v.padded), item.head // TILING.group
    position = item.begin + tl.arange(0, TILING.keys)
    entry = load_entries(lists, item, position)
    for _ in range(item.begin, item.end, TILING.keys):
        live, place = is_key(lists, entry), Place(item.request, item.first_key, kv_head, entry)
        position += TILING.keys
        entry = load_entries(lists, item, position)  # an iteration early, outside Triton's pipeline
        if is_ds_mla(problem.cache.k.width):
            k = _load_ds_mla(problem.cache.k, at_place(problem.cache.k, place), live, q)
        else:
            k = load_operand(problem.cache.k, at_place(problem.cache.k, place), live, q[0].dtype)
        products = multiply_keys(problem.cache, q, k, place, live, False)
        scores = score(products, problem.scoring, problem.masking.band, item, rows, position)
        v = load_values(problem.cache, k, place, live, TILING.rows)
        softmax = add_keys(
            softmax, tl.where(live[None, :], scores, -float("inf")), problem.scoring.unit, v, None, False
        )
    acc = scale_values(problem.cache, restore_columns(problem.cache, softmax.acc), kv_head)
    return Softmax(softmax.row_max, softmax.row_sum, acc)


@Launcher
@triton.jit(do_not_specialize=VARYING)
def _attend_lists(
    problem: Problem, partials: Partials, timer: Timer | None, indices: tl.tensor,
    counts: tl.tensor | None, stride: tl.tensor, width: tl.tensor, cache_rows: tl.tensor, tokens: tl.tensor,
    workers: tl.tensor, rounds: tl.tensor, parts: tl.tensor, share: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    TILING: tl.constexpr = CONFIG.tiling
    lists, shares = Lists(indices, counts, stride, width, cache_rows), Shares(tokens, workers, rounds, parts, share)
    program, now = tl.program_id(0), begin_launch(CONFIG.dependent_launch)
    if timer is not None:
        reading = read_timer(timer, program == 0)
    for index in range(item_count(shares, program, TILING)):
        item = list_item(lists, shares, program, index, TILING)
        rows = item_rows(item, tl.arange(0, TILING.rows), TILING)
        softmax = _forward(problem, lists, item, rows, TILING)
        if item.splits == 1:
            epilogue(problem.result, rows, softmax)
        else:
            offset = item.slot.to(tl.int64) * TILING.rows + tl.arange(0, TILING.rows)
            store_partials(partials, offset, rows.live, softmax, False)
            count_split(timer)
    if timer is not None and program == 0:
        count_launch(timer, reading, now, True, listed_cost(lists, tokens, tl.arange(0, 1024), problem.rates))
    stop_timer(timer)


def prepare(problem: Problem, config: LaunchConfig, sms: int, timer: Timer | None) -> Launch:
    attend = _attend_lists.prepare(num_warps=config.warps, num_stages=config.stages, dependent=config.dependent_launch)
    return with_merge(attend, problem, config, timer)
