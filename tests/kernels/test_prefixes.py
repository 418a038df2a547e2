"""Requests with leading pages in common read them once, and get the results that they would get alone."""

import math
import random

import pytest
import torch
from batches import DEVICE, Batch, ints, launches

import weft_attn
from weft_attn import telemetry
from weft_attn._dispatch import planned
from weft_attn._heuristics import chooser, schedules
from weft_attn.kernels.tiles.items import SAVED_KEYS

SHAPE = {"heads": 8, "kv_heads": 2, "dim": 128, "dtype": torch.bfloat16} if DEVICE == "cuda" else {"kv_heads": 1}
DECODE = {"causal": True, "max_query_length": 4}


@pytest.fixture(autouse=True)
def _share_however_little(monkeypatch):
    monkeypatch.setattr(schedules, "_MIN_SAVED_BYTES", 0)
    chooser.select.cache_clear()
    yield
    chooser.select.cache_clear()


def paged(lengths, *groups, **changes):
    """Each group is (keys, requests). They get the first one's pages for those keys."""
    batch = Batch("paged", lengths, **SHAPE | changes)
    for group in groups:
        share(batch, *group)
    return batch


def share(batch, keys, requests):
    table, pages = batch.index[2], keys // batch.page_size
    table[requests[1:], :pages] = table[requests[0], :pages].clone()


def saved_keys(plan):
    header = plan._launches.workspace.views(plan._buffers.memory)[0].queue.header
    return int(header[SAVED_KEYS.value].view(torch.float32))


def check(batch, **options):
    """Returns the keys that were saved. The second call shows that the first left the plan fit for use."""
    plan = weft_attn.plan_attention(*batch.arguments, **options)
    first = batch.check(batch.run(plan=plan, **options), **options)
    assert all(map(torch.equal, first, batch.run(plan=plan, **options)))
    return saved_keys(plan)


def check_on_hopper(batch, fp8, **options):
    """As `check`, with sinks. Each of its two calls has one launch of the Hopper kernel."""
    before = launches("decode", "hopper")
    scales = batch.quantise(torch.float8_e4m3fn, "head", q_too=True) if fp8 else {}
    saved = check(batch, causal=True, sinks=torch.randn(batch.heads, device=DEVICE), **options, **scales)
    assert launches("decode", "hopper") == before + 2
    return saved


def test_groups_in_any_order_among_other_requests():
    lengths = [(1, 600), (3, 300), (1, 700), (0, 0), (4, 270), (1, 513), (1, 400), (2, 333)]
    batch = paged(lengths, (512, [0, 2, 5]), (256, [7, 4, 1]), padding=3)
    assert check(batch, **DECODE) == 2 * 512 + 2 * 256


def test_a_group_of_more_rows_than_a_tile_beside_a_prefill(tier):
    batch = paged([(1, 330)] * 9 + [(40, 400)] + [(8, 340)] * 4, (320, list(range(14))))
    assert check(batch, causal=True) == 12 * 320


def test_nested_prefixes_are_shared_at_every_level():
    lengths = [(1 + n % 3, 800 + n) for n in range(9)]
    tree = (256, [0, 1, 2, 3, 4, 6, 7, 8]), (448, [1, 3, 6, 8]), (768, [3, 8]), (576, [1, 6]), (384, [2, 7])
    assert check(paged(lengths, *tree), **DECODE) == 7 * 256 + 3 * 192 + 320 + 128 + 128


@pytest.mark.parametrize("page_size", [16, 48])
def test_prefixes_are_shared_in_whole_tiles(page_size):
    batch = paged([(1, 500)] * 3, (480, [0, 1]), (432, [0, 2]), page_size=page_size)
    assert check(batch, **DECODE) == 448 + 384


def test_a_tree_of_more_levels_than_there_is_room_for_loses_its_short_nodes():
    steps = [(256 + 64 * n, list(range(n, 11))) for n in range(10)]
    assert check(paged([(1, 840)] * 11, *steps), **DECODE) == sum(keys // 256 * 256 for keys, _ in steps)


def test_equal_pages_after_an_unequal_one_are_no_prefix():
    batch = paged([(1, 300)] * 3)
    own = batch.index[2][1, 3].clone()
    share(batch, 288, [0, 1, 2])
    batch.index[2][1, 3] = own
    assert check(batch, **DECODE) == 256


@pytest.mark.parametrize(("causal", "saved"), [(True, 256), (False, 320), ("top_left", 0)])
def test_requests_that_are_all_prefix_share_what_every_token_sees(causal, saved):
    assert check(paged([(4, 320), (1, 320)], (320, [0, 1])), causal=causal, max_query_length=4) == saved


def test_padding_and_the_freed_pages_of_a_window_are_no_prefix():
    batch = paged([(1, 900), (1, 900), (1, 290), (2, 301), (1, 302), (1, 9), (1, 9)], (256, [2, 3, 4]))
    batch.index[2][:2, : (900 - 301) // 16] = 0
    assert check(batch, window=(300, 0), **DECODE) == 256  # the fifth request no longer sees its first key


def test_options_that_differ_by_request_and_position():
    batch = paged([(2, 300), (1, 280), (3, 290)], (256, [0, 1, 2]))
    heads, starts = batch.heads, ints([0, 5, 270, 100, 0, 0])
    options = {
        "alibi_slopes": torch.rand(3, heads, device=DEVICE) / 50,
        "bias": torch.randn(3, heads, 3, 304, device=DEVICE),
        "sinks": torch.randn(heads, device=DEVICE),
        "key_spans": (starts, starts + 200),
        "softcap": 9.0,
        "dropout_p": 0.2,
        "dropout_seed": 5,
    }
    assert check(batch, **DECODE, **options, **batch.quantise(torch.float8_e4m3fn, "token")) == 512


@pytest.mark.hopper
@pytest.mark.parametrize(("heads", "longest"), [(16, 2), (5, None), (32, 1)])
def test_mla_on_hopper(heads, longest):
    sizes = {"dim": 576, "value_dim": 512, "heads": heads, "kv_heads": 1, "latent": True, "page_size": 64}
    lengths = [(1 + n % 2 * (longest != 1), 1100 + n) for n in range(200)] + [(1, 30000), (1, 2000), (1, 7)]
    batch = paged(lengths, (1024, [200, *range(0, 200, 3)]), (256, list(range(1, 200, 3))), padding=2, **sizes)
    before, sinks = launches("decode", "hopper"), torch.randn(heads, device=DEVICE)
    assert check(batch, causal=True, max_query_length=longest, sinks=sinks) == 67 * 1024 + 66 * 256
    assert launches("decode", "hopper") == before + 2


def test_mla(tier):
    sizes = {"dim": 576, "value_dim": 512, "heads": 16} if DEVICE == "cuda" else {"dim": 96, "value_dim": 64}
    batch = paged([(1, 300)] * 5, (256, [0, 1, 2, 3, 4]), kv_heads=1, latent=True, **sizes)
    assert check(batch, causal=True, max_query_length=1) == 4 * 256


def test_nan_in_one_member_leaves_the_others_unchanged():
    batch = paged([(1, 300)] * 3, (256, [0, 1, 2]))
    clean, _ = batch.run(**DECODE)
    batch.q[0] = math.nan
    for cache in batch.k, batch.v:
        batch.fill(cache, 0, torch.full((44, *cache.shape[-2:]), math.nan), first=256)
    out, _ = batch.run(**DECODE)
    assert out[0].isnan().all() and torch.equal(out[1:], clean[1:])


def test_tokens_past_the_scratch_read_for_themselves(monkeypatch):
    batch = paged([(1, 300)] * 5, (256, [0, 1, 2, 3, 4]))
    monkeypatch.setattr(planned, "_MEMBER_SCRATCH", 3 * batch.heads * batch.dim * 4)
    assert check(batch, **DECODE) == 2 * 256


def test_the_setting_turns_it_off_and_the_metric_counts_bytes(monkeypatch):
    def saved():
        batch.check(**DECODE)
        telemetry.flush()
        return sum(activity.saved_bytes for activity in telemetry.snapshot().activity.values())

    batch = paged([(1, 300)] * 3, (256, [0, 1, 2]))
    before, after = saved(), saved()
    assert after - before == 2 * 256 * batch.kv_heads * 2 * batch.dim * 2
    monkeypatch.setenv("WEFT_SHARED_PREFIX", "0")
    assert saved() == after


def random_tree(draw, requests, depth, deepest):
    """Groups for `paged`, parents first."""
    if len(requests) < 2 or depth >= deepest:
        return []
    depth, (cut,) = draw.randrange(max(depth + 16, 256), deepest + 16, 16), draw.sample(range(len(requests)), 1)
    parts = requests[:cut], requests[cut:]
    return [(depth, requests), *(group for part in parts for group in random_tree(draw, part, depth, deepest))]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_trees(seed):
    draw = random.Random(seed)
    count = draw.choice([5, 40, 130, 300])
    order, lengths = draw.sample(range(count), count), [(draw.randrange(5), 4100 + n) for n in range(count)]
    groups = [group for n in range(3) for group in random_tree(draw, order[n::3], 0, draw.choice([512, 4096]))]
    check(paged(lengths, *groups, padding=2), **DECODE)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("settings", "fp8", "options"),
    [
        ({"heads": 16}, False, {"softcap": 20.0}),
        ({"heads": 14, "dim": 64, "page_size": 64}, False, {"window": (9000, 0)}),
        ({"heads": 8, "kv_heads": 4}, True, {}),
        ({"heads": 12, "dim": 256}, False, {}),
    ],
)
def test_prefixes_of_many_rows_run_on_the_hopper_kernel(settings, fp8, options):
    lengths = [(1 + n % 2 * (n < 9), 4200 + 3 * n) for n in range(300)]
    tree = (1024, list(range(250))), (4096, list(range(0, 250, 2))), (2048, [1, 5, 249]), (512, [260, 299])
    batch = paged(lengths, *tree, padding=3, **settings)
    assert check_on_hopper(batch, fp8, max_query_length=2, **options) == 249 * 1024 + 124 * 3072 + 2 * 1024 + 512


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("settings", "fp8", "options"),
    [
        ({"heads": 16}, False, {"softcap": 20.0}),
        ({"heads": 14, "dim": 64, "page_size": 64}, False, {"window": (40000, 0)}),
        ({"heads": 10}, True, {}),
        ({"heads": 8, "dim": 64}, True, {}),
        ({"heads": 6, "dim": 512}, False, {"window": (40000, 0)}),
        ({"heads": 16, "dim": 512, "page_size": 64}, True, {}),
        ({"heads": 12, "dim": 256}, False, {}),
    ],
)
def test_drafts_on_the_hopper_kernel(settings, fp8, options):
    """Of the tiles below a prefix, some are split and some are not."""
    lengths = [(1 + n % 4, 4200 + 3 * n) for n in range(90)] + [(4, 30000), (3, 4099), (2, 7)]
    tree = (1024, [*range(70), 90, 91]), (4096, [*range(0, 70, 2), 91]), (512, [75, 89])
    batch = paged(lengths, *tree, padding=3, **settings)
    assert check_on_hopper(batch, fp8, max_query_length=4, **options) == 71 * 1024 + 35 * 3072 + 512


@pytest.mark.hopper
@pytest.mark.parametrize("heads", [8, 16], ids=["decodes", "drafts"])
def test_the_portable_kernel_takes_the_prefixes_of_a_call_that_the_hopper_kernel_refuses(heads):
    batch = paged([(1, 4200)] * 300, (4096, list(range(200))), heads=heads)
    plan, slopes = weft_attn.plan_attention(*batch.arguments, **DECODE), torch.rand(heads, device=DEVICE) / 500
    before, fallbacks = launches("decode", "hopper"), telemetry.snapshot().fallbacks.get("options", 0)
    for options in {"alibi_slopes": slopes}, {}, {"alibi_slopes": slopes}:
        batch.check(batch.run(plan=plan, **options), **DECODE, **options)
    assert launches("decode", "hopper") == before + 1
    assert telemetry.snapshot().fallbacks["options"] == fallbacks + 2


@pytest.mark.hopper
def test_the_portable_kernel_runs_a_plan_of_long_key_tiles():
    batch = paged([(1, 4200 + n) for n in range(40)], (4096, list(range(30))), dim=64)
    scales, slopes = batch.quantise(torch.float8_e4m3fn, q_too=True), torch.rand(8, device=DEVICE) / 500
    assert check(batch, **DECODE, **scales) == 29 * 4096
    plan = weft_attn.plan_attention(*batch.arguments, **DECODE, **scales)
    batch.check(batch.run(plan=plan, alibi_slopes=slopes, **scales), alibi_slopes=slopes, **DECODE, **scales)


@pytest.mark.parametrize(
    ("queries", "keys", "saved"), [(4, 300, 0), (4, 1100, 512), (6, 1100, 256)], ids=["whole", "shared", "understated"]
)
def test_the_portable_kernel_runs_the_plan_of_hopper_drafts(plan_for_hopper, queries, keys, saved, monkeypatch):
    """Its products are as tall as `max_query_length` implies. A longer request takes several, and shares nothing."""
    plan_for_hopper(sms=4)
    monkeypatch.setattr("weft_attn._arguments.contents.check_query_lengths", lambda *_: None)  # as on a GPU
    batch = paged([(queries, keys), (1, keys + 9), (3, 270), (2, 5)], (256, [0, 1, 2]), heads=7, padding=2)
    assert check(batch, **DECODE) == saved


@pytest.mark.gpu
def test_many_groups_over_several_scans_of_the_planner():
    groups = [(256 * (1 + first % 7), list(range(first, 600, 40))) for first in range(40)]
    assert check(paged([(1 + n % 2, 1900 + n % 64) for n in range(600)], *groups), **DECODE) > 500 * 256


@pytest.mark.gpu
def test_groups_change_between_replays_of_one_graph():
    batch = paged([(1, 2100)] * 40)
    alone, plan = batch.index[2].clone(), weft_attn.plan_attention(*batch.arguments, **DECODE)
    batch.run(plan=plan)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan.update(*batch.index)
        results = [batch.run(plan=plan) for _ in range(2)]
    for groups in [(2048, list(range(40)))], [], [(512, [3, 30]), (1024, list(range(5, 25)))], []:
        batch.index[2].copy_(alone)
        for group in groups:
            share(batch, *group)
        graph.replay()
        for result in results:
            batch.check(result, **DECODE)
        assert saved_keys(plan) == sum(keys * (len(requests) - 1) for keys, requests in groups)


@pytest.mark.parametrize(
    ("kv_dtype", "queries", "requests", "keys"),
    [
        ("int4_per_token_head", 1, 5, 512),
        ("turboquant_4bit_nc", 2, 3, 512),
        pytest.param("int4_per_token_head", 12, 3, 4096, marks=pytest.mark.hopper, id="drafts"),
        pytest.param("nvfp4", 1, 200, 8192, marks=pytest.mark.hopper, id="tall"),
    ],
)
def test_4_bit_caches(kv_dtype, queries, requests, keys):
    lengths = [(queries, keys + 12 + 7 * n) for n in range(requests)]
    batch = paged(lengths, (keys, list(range(requests))), dim=128, page_size=64)
    assert check(batch, causal=True, max_query_length=queries, **batch.compress(kv_dtype)) == (requests - 1) * keys
