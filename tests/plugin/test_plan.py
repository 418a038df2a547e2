import copy
import pickle

import pytest
import torch
from batches import DEVICE, Batch, ints, launches, split_parts

import weft_attn
from weft_attn._arguments import contents

SIZES = {"heads": 4, "kv_heads": 2, "head_dim": 32, "page_size": 16, "dtype": torch.float16, "device": DEVICE}


def test_one_plan_serves_many_batches_and_layers():
    plan = weft_attn.Plan(**SIZES, max_requests=4, max_tokens=64, causal=True, window=(100, 0))
    for lengths in [(1, 300)] * 4, [(60, 60), (4, 200)], [(1, 1)]:
        batch = Batch("paged", lengths)
        plan.update(*batch.index)
        for layer in {}, {"scale": 0.3}:
            batch.check(batch.run(plan=plan, **layer), causal=True, window=(100, 0), **layer)


def test_planning_for_8_bit_queries_needs_no_output():
    batch = Batch("paged", [(1, 40)])
    scales = batch.quantise(torch.float8_e4m3fn, q_too=True)
    batch.check(batch.run(plan=weft_attn.plan_attention(*batch.arguments), **scales), **scales)


@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_a_setting_stops_the_splitting_of_keys(layout, monkeypatch):
    def splits():
        before = split_parts("decode")
        batch.check(max_query_length=1)
        return split_parts("decode") - before

    batch = Batch(layout, [(1, 2000)], 2, 1)
    assert splits() > 1
    monkeypatch.setenv("WEFT_NUM_SPLITS", "1")
    assert splits() == 0


def test_a_decode_step_launches_no_prefill_kernel():
    def in_either_tier():
        return [launches(kernel) + launches(kernel, "hopper") for kernel in ("decode", "prefill")]

    decodes, prefills = in_either_tier()
    Batch("paged", [(12, 50), (1, 20)]).check(max_query_length=12)
    assert in_either_tier() == [decodes + 1, prefills]


@pytest.mark.parametrize(
    "option", [{"causal": False}, {"window": (4, 0)}, {"num_splits": 2}, {"max_query_length": 9}, {"leading_keys": 1}]
)
def test_a_call_that_disagrees_is_refused(option):
    batch = Batch("paged", [(1, 20)])
    plan = weft_attn.plan_attention(*batch.arguments, causal=True)
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* disagrees with the plan"):
        batch.run(plan=plan, **option)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"lengths": [(1, 20)] * 3}, "max_requests"),
        ({"lengths": [(9, 20)]}, "max_tokens"),
        ({"lengths": [(1, 80)]}, "max_pages"),
        ({"lengths": [(1, 20)], "heads": 2}, "the plan is for"),
        ({"lengths": [(1, 20)]}, "the plan is empty"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(batch, message):
    plan = weft_attn.Plan(**SIZES, max_requests=2, max_tokens=8, max_pages=4)
    with pytest.raises(ValueError, match=message):
        Batch("paged", **batch).run(plan=plan)


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU by default: nothing on the host reads an index tensor."""
    monkeypatch.setattr(contents, "should_check", lambda index: False)


def grow_in_place(batch):
    batch.index[1].add_(20)


def grow_through_a_view(batch):
    batch.index[1][:1].add_(20)


def replace_the_lengths(batch):
    batch.index = batch.index[0], batch.index[1] + 20, batch.index[2]


def move_a_boundary(batch):
    batch.index[0][1] = 2


@pytest.mark.parametrize("change", [grow_in_place, grow_through_a_view, replace_the_lengths, move_a_boundary])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_stale_plan_is_updated(change, mode, unchecked):
    with mode():
        batch = Batch("paged", [(1, 25), (3, 40)])
        batch.index[1].sub_(20)
        plan = weft_attn.plan_attention(*batch.arguments, causal=True)
        change(batch)
        batch.check(batch.run(plan=plan), causal=True)


def test_a_plan_that_is_current_is_not_updated(unchecked):
    batch = Batch("paged", [(1, 25)])
    plan = weft_attn.plan_attention(*batch.arguments)
    before, batch.index = launches("plan"), [tensor[:] for tensor in batch.index]
    batch.check(batch.run(plan=plan))
    assert launches("plan") == before


def test_checked_contents_show_a_write_that_torch_does_not_count():
    batch = Batch("paged", [(1, 25)])
    plans = [weft_attn.Plan(**SIZES, max_requests=1, max_tokens=1, auto_update=auto) for auto in (True, False)]
    for plan in plans:
        plan.update(*batch.index)
    batch.index[1].data.sub_(20)
    batch.check(batch.run(plan=plans[0]))
    with pytest.raises(ValueError, match="the plan is stale"):
        batch.run(plan=plans[1])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))])
def test_a_copy_of_a_much_used_plan_is_apart_from_it(duplicate, unchecked):
    batch, other = Batch("paged", [(1, 25)]), Batch("paged", [(1, 3)])
    plan = weft_attn.Plan(**SIZES, max_requests=1, max_tokens=1, auto_update=False)
    for _ in range(2 if DEVICE == "cuda" else 1):  # there the second turn finds prepared calls
        plan.update(*batch.index)
        batch.run(plan=plan)
    twin = duplicate(plan)
    batch.check(batch.run(plan=twin))
    twin.update(*other.index)
    other.check(other.run(plan=twin))
    batch.check(batch.run(plan=plan))


def test_an_update_past_the_capacity_is_refused():
    with pytest.raises(ValueError, match="max_tokens"):
        weft_attn.Plan(**SIZES, max_requests=1, max_tokens=8).update(*Batch("paged", [(9, 9)]).index)


@pytest.mark.parametrize(
    ("offsets", "keys", "options"),
    [
        ([0, 1, 2, 2**16], 40, {}),
        ([0, 40, 0, 40], 40, {}),
        ([-(2**16), 1, 2, 3], 40, {}),
        ([0, 1, 2, 3], 2**20, {"batch_invariant": True}),
    ],
)
def test_an_unchecked_batch_past_the_capacity_writes_no_item_and_gives_nan(offsets, keys, options, unchecked):
    batch = Batch("paged", [(1, 40), (1, 40), (38, 40)])
    plan = weft_attn.plan_attention(*batch.arguments, **options)
    queues = [sub_batch.queue.items.fill_(0) for sub_batch in plan._launches.workspace.views(plan._buffers.memory)]
    fitting, batch.index = batch.index, (ints(offsets), ints([keys] * 3), batch.index[2])
    plan.update(*batch.index)
    assert not any(items.any() for items in queues)
    assert batch.run(plan=plan, out_dtype=torch.float16)[0].isnan().all()
    batch.index = fitting
    batch.check(batch.run(plan=plan))


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_a_plan_may_be_updated_on_another_stream(waits, unchecked):
    batches = [Batch("paged", lengths) for lengths in ([(1, 3000), (40, 50)], [(30, 900), (2, 70)])]
    plan, side = weft_attn.Plan(**SIZES, max_requests=2, max_tokens=64, causal=True), torch.cuda.Stream()
    rows, skipped = batches[0].k[0].clone(), ints([-1] * 16)
    torch.cuda.synchronize()
    results = []
    for step, batch in enumerate(batches * 6):
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7 * (step % 3 == 0))
            plan.update(*batch.index)
        torch.cuda._sleep(10**7 * (step % 3 == 1))
        weft_attn.write_cache(rows, rows, batch.k, batch.v, skipped)  # it lets the next launch start early
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        results.append(batch.run(plan=plan))
    for batch, result in zip(batches * 6, results, strict=True):
        batch.check(result, causal=True)


@pytest.mark.gpu
def test_an_eager_call_does_not_trust_a_plan_that_a_graph_updates(unchecked):
    captured, eager = Batch("paged", [(1, 25)]), Batch("paged", [(1, 3)])
    plan, graph = weft_attn.plan_attention(*captured.arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.update(*captured.index)
    plan.update(*eager.index)
    graph.replay()
    eager.check(eager.run(plan=plan))
