"""The Hopper prefill for heads of 512, and the portable kernel on the same plans."""

import pytest
import torch
from batches import DEVICE, Batch, launches, nans, split_parts

from weft_attn import telemetry

pytestmark = pytest.mark.hopper

MIXED = [(300, 700), (129, 129), (17, 1500), (1, 3000), (200, 90), (40, 0)]


def make_batch(layout, lengths=MIXED, **settings):
    """Two SMs share a 16-bit prefill's keys if it has a long request, and pages of a multiple of 32."""
    return Batch(layout, lengths, **{"heads": 8, "kv_heads": 2, "dim": 512, "page_size": 32} | settings)


def check(batch, **options):
    before, fallbacks = launches("prefill", "hopper"), telemetry.snapshot().fallbacks
    result = batch.check(**options)
    assert launches("prefill", "hopper") == before + 1
    assert telemetry.snapshot().fallbacks == fallbacks
    return result


@pytest.mark.parametrize(
    ("layout", "settings", "options"),
    [
        ("paged", {"page_size": 16, "padding": 3}, {"causal": True}),
        ("paged", {"page_size": 96, "heads": 7, "kv_heads": 1}, {"window": (200, 30)}),
        ("paged", {"page_size": 256, "heads": 32, "kv_heads": 1, "dtype": torch.bfloat16}, {"causal": True}),
        ("ragged", {"heads": 2}, {}),
        ("dense", {"lengths": [(333, 700)] * 3}, {"causal": "top_left"}),
    ],
)
def test_layouts_and_bands(layout, settings, options):
    batch = make_batch(layout, **settings)
    check(batch, sinks=torch.randn(batch.heads, device=DEVICE), **options)


@pytest.mark.parametrize(
    ("layout", "settings", "stored", "options"),
    [
        ("paged", {"padding": 3}, (torch.float8_e4m3fn, "tensor", True), {"causal": True}),
        ("paged", {"page_size": 48, "dtype": torch.bfloat16}, (torch.float8_e4m3fn, "head"), {"window": (200, 30)}),
        ("ragged", {"heads": 7, "kv_heads": 1}, (torch.int8, "number"), {"causal": True}),
        ("dense", {"lengths": [(333, 700)] * 3}, (torch.float8_e5m2, "head"), {}),
    ],
)
def test_8_bit_caches(layout, settings, stored, options):
    batch = make_batch(layout, **settings)
    check(batch, **batch.quantise(*stored), **options)


@pytest.mark.parametrize("kind", ["16 bits", "8 bits", "portable"])
@pytest.mark.parametrize(("layout", "num_splits"), [("paged", None), ("dense", None), ("ragged", 5)])
def test_a_short_turn_over_a_long_context_is_split(layout, num_splits, kind):
    batch = make_batch(layout, [(40, 9000)] + [(17, 100), (70, 2500)] * (layout != "dense"))
    options = {"causal": True, "sinks": torch.randn(batch.heads, device=DEVICE), "num_splits": num_splits}
    before = split_parts("prefill")
    if kind == "portable":
        batch.check(softcap=20.0, **options)
    else:
        check(batch, **options, **(batch.quantise(torch.float8_e4m3fn, "head") if kind == "8 bits" else {}))
    assert split_parts("prefill") > before


@pytest.mark.parametrize(("stored", "page_size"), [(None, 16), (None, 32), (torch.float8_e4m3fn, 16)])
def test_many_items_a_program_repeat_bit_for_bit(stored, page_size):
    lengths = [(20, 1500), *((n, n + 5) for n in range(17, 900, 13))]
    batch = make_batch("paged", lengths, page_size=page_size, padding=3)
    scales = batch.quantise(stored) if stored else {}
    out, lse = check(batch, causal=True, **scales)
    for _ in range(20):
        again = batch.run(causal=True, **scales)
        assert torch.equal(again[0], out) and torch.equal(again[1], lse)


@pytest.mark.parametrize("beside", [[], [(20, 1500)]], ids=["one SM", "two SMs"])
def test_short_prompts_whose_values_arrive_out_of_order(beside):
    """Their stores fill the memory bus, so half of a tile of V may land well after the half that follows it."""
    batch = make_batch("paged", [(256, 256)] * 64 + beside, heads=32, kv_heads=4, page_size=64, dtype=torch.bfloat16)
    out, _ = check(batch, causal=True)
    assert all(torch.equal(batch.run(causal=True)[0], out) for _ in range(200))


@pytest.mark.parametrize("stored", [None, torch.float8_e4m3fn])
def test_short_turns_pack_a_group_that_is_no_power_of_two(stored):
    batch = make_batch("paged", [(99, 3000), (21, 400), (320, 320), (17, 17)], heads=24, padding=3)
    check(batch, causal=True, **(batch.quantise(stored) if stored else {}))


@pytest.mark.parametrize(
    ("queries", "settings", "stored", "options"),
    [
        (1, {"page_size": 16}, None, {"causal": True}),
        (5, {"heads": 14, "page_size": 64, "dtype": torch.bfloat16}, None, {"window": (700, 0)}),
        (13, {"heads": 10}, None, {"causal": True}),
        (16, {"heads": 24}, None, {}),
        (3, {"heads": 16}, (torch.float8_e4m3fn, "head", True), {"causal": True}),
    ],
)
def test_decodes_and_drafts(queries, settings, stored, options):
    """Some are split, a program takes several, and the portable kernel runs the same plan."""
    lengths = [(queries, 9000), (0, 5), (queries, 0), *((1 + n % queries, 1 + 37 * n % 400) for n in range(150))]
    batch, before = make_batch("paged", lengths, padding=3, **settings), launches("decode", "hopper")
    options = {"max_query_length": queries, "sinks": torch.randn(batch.heads, device=DEVICE), **options}
    options |= batch.quantise(*stored) if stored else {}
    out, _ = batch.check(**options)
    assert torch.equal(batch.run(**options)[0], out)
    batch.check(softcap=20.0, **options)
    assert launches("decode", "hopper") == before + 2


def test_a_small_batch_s_decodes_go_with_its_prefills():
    batch, before = (
        make_batch("paged", [(1, 900), (300, 390), (0, 50), (4, 257)], padding=3),
        launches("decode", "portable"),
    )
    check(batch, causal=True)
    assert launches("decode", "portable") == before


@pytest.mark.parametrize("left", [0, 5, 100])
def test_keys_behind_a_window_may_hold_nan(left):
    batch, clean = (make_batch("paged", [(20, 128), (17, 150), (70, 1000)], page_size=64) for _ in range(2))
    for request, (queries, keys) in enumerate(batch.lengths):
        for cache in batch.k, batch.v:
            batch.fill(cache, request, nans(keys - queries - left, 1, 1))
    clean.check(batch.run(window=(left, 0)), window=(left, 0))


@pytest.mark.parametrize("layout", ["paged", "ragged"])
def test_other_options_run_its_plan_on_the_portable_kernel(layout):
    before = telemetry.snapshot().fallbacks.get("head512_options", 0)
    make_batch(layout).check(causal=True, softcap=20.0)
    assert telemetry.snapshot().fallbacks["head512_options"] == before + 1
