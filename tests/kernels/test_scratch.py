"""A prefill over a 4-bit cache: from keys that are dequantised to scratch first, or directly."""

import math

import pytest
import torch
from batches import DEVICE, NAMED, Batch, ints, launches, nans

import weft_attn
from weft_attn._arguments.options import parse_options
from weft_attn._base.chip import INTERPRETER
from weft_attn._base.shape import make_shape
from weft_attn._dispatch import planned, problems
from weft_attn._heuristics import chooser, schedules
from weft_attn._reference import attention as reference
from weft_attn.kernels.dequantise import dequantise_to_scratch
from weft_attn.kernels.planner import kernel as planner
from weft_attn.kernels.planner.schedule import Capacity, Schedule, SubBatch
from weft_attn.kernels.steps.scratch import Scratch
from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, HEADER_SIZE, ITEM_SIZE, Item, Lengths, Queue

INT4, TURBOQUANT, K8V4, NVFP4 = NAMED
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def plan_for(batch, **options):
    """Also whether it has a prefill's keys dequantised to scratch. That is filled with NaN."""
    plan = weft_attn.plan_attention(*batch.arguments, **options)
    scratch = plan._launches.views(plan._buffers)[-1].scratch
    for rows in scratch.k, scratch.v:
        rows.fill_(math.nan)
    return plan, scratch.count.item() > 0


TURNS, CHUNKS = [(20, 3001), (129, 129), (1, 5000), (17, 9000)], [(700, 1501), (1, 900), (129, 129), (600, 2000)]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kv_dtype", "dim", "page_size", "heads", "options"),
    [
        *((name, 128, 64, 8, {"causal": True}) for name in NAMED),
        (INT4, 64, 16, 6, {"causal": True, "window": (999, 0), "softcap": 9.0}),
        (INT4, 96, 48, 8, {"causal": "top_left"}),
        (INT4, 256, 32, 8, {"causal": True}),
        (TURBOQUANT, 256, 16, 8, {"causal": True, "window": (700, 0)}),
        (NVFP4, 192, 16, 14, {"k_scale": 0.5, "v_scale": 3.0}),
    ],
)
def test_the_hopper_prefill_directly_and_from_scratch(kv_dtype, dim, page_size, heads, options):
    for lengths in TURNS, CHUNKS:
        batch = Batch("paged", lengths, heads, 2, dim, dtype=HALF, page_size=page_size)
        given = options | batch.compress(kv_dtype)
        (plan, uses_scratch), before = plan_for(batch, **given), launches("prefill", "hopper")
        assert uses_scratch == (lengths is CHUNKS) or options.get("causal") == "top_left"
        for _ in "first", "prepared":
            batch.check(batch.run(plan=plan, **given), **given)
        assert launches("prefill", "hopper") == before + 2


@pytest.mark.hopper
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_q_may_lie_outside_the_range_of_scratch(size):
    batch = Batch("paged", CHUNKS, 8, 2, 128, dtype=HALF, page_size=64)
    batch.q *= size
    batch.check(causal=True, scale=0.1 / size, **batch.compress(INT4))


@pytest.mark.hopper
def test_keys_that_do_not_fit_in_scratch_are_read_directly(monkeypatch):
    monkeypatch.setattr(schedules, "_KEY_SCRATCH", 2 << 20)
    monkeypatch.setattr(planned, "select", chooser.select.__wrapped__)
    batch = Batch("paged", CHUNKS, 8, 2, 128, dtype=HALF, page_size=64)
    options = {"causal": True} | batch.compress(INT4)
    plan, uses_scratch = plan_for(batch, **options)
    assert not uses_scratch
    batch.check(batch.run(plan=plan, **options), **options)


@pytest.mark.parametrize(("kv_dtype", "left"), [(INT4, None), (TURBOQUANT, 70), (K8V4, None), (NVFP4, 70)])
def test_scratch_holds_each_prefills_real_keys_where_its_items_look(kv_dtype, left):
    lengths = [(1, 50), (300, 305), (0, 0), (20, 20)] if left is None else [(20, 20), (1, 50), (0, 0), (300, 430)]
    batch, tiling = Batch("paged", lengths, 16, 2, 64, dtype=HALF), Tiling(2, 8, 1024, 8, 64)
    options = parse_options({"causal": True, "window": (left, 0)} | batch.compress(kv_dtype))
    shape = make_shape(16, 2, 64, 64, HALF, kv_dtype, 16)
    problem = problems.attention((batch.q, batch.k, batch.v, batch.q, None), shape, INTERPRETER, options)

    scratch = Scratch(*nans(2, 8 * 64, 2, 64), *(ints([-7] * HEADER_SIZE.value) for _ in range(4)))
    queues = [Queue(ints([-7] * HEADER_SIZE.value), ints([[-7] * ITEM_SIZE.value] * 32)) for _ in range(2)]
    plans = Schedule(tiling, 1, 16), Schedule(tiling, 17, 1000, scratch_tiles=8)
    plan = planner.prepare(problem.masking.band, plans, False, None, False)
    offsets, keys, table = batch.index
    sub_batches = [SubBatch(queues[0], None), SubBatch(queues[1], None, scratch=scratch)]
    plan(len(lengths), offsets, keys, Lengths(), Capacity(4, 321, 430), sub_batches)
    dequantise_to_scratch(3, problem, scratch, None, table, table.stride(0), 2, False)

    assert (scratch.header[BUSY_PROGRAMS.value], scratch.direct_header[BUSY_PROGRAMS.value]) == (8, 0)
    cached = reference.read_cache(batch.k, batch.v, kv_dtype, torch.float16)
    for item in map(Item._make, queues[1].items[:8].tolist()):
        for rows, pages in zip(scratch[:2], cached, strict=True):
            expected = pages[table[item.request]].flatten(0, 1)[item.begin : item.end]
            torch.testing.assert_close(rows[item.first_key + item.begin : item.first_key + item.end], expected)
