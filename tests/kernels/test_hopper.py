"""The Hopper prefill kernel, in each of its forms. Every test also checks that no other kernel stood in for it."""

import math

import pytest
import torch
from batches import DEVICE, Batch, has_halves, launches, split_parts

import weft_attn
from weft_attn import telemetry

pytestmark = pytest.mark.hopper

FP8 = torch.float8_e4m3fn
MIXED = [(300, 700), (129, 129), (17, 1500), (200, 90), (40, 0)]


@pytest.fixture(autouse=True)
def _only_the_hopper_kernel():
    before, fallbacks = launches("prefill", "hopper"), telemetry.snapshot().fallbacks
    yield
    assert launches("prefill", "hopper") > before
    assert telemetry.snapshot().fallbacks == fallbacks


def make_batch(layout, **settings):
    return Batch(layout, [(333, 700)] * 3 if layout == "dense" else MIXED, **{"dim": 128} | settings)


def spans_within(batch, hulls, narrowed):
    """Give each request's rows its hull of keys, or random parts of it. The keys outside hold NaN."""
    bounds = []
    for request, ((queries, keys), (begin, end)) in enumerate(zip(batch.lengths, hulls, strict=True)):
        for cache in batch.k, batch.v:
            for first, stop in (0, begin), (end, keys):
                batch.fill(cache, request, torch.full((stop - first, *cache.shape[-2:]), math.nan), first)
        parts = torch.randint(begin, end + 1, (2, queries))
        bounds.append(parts if narrowed else torch.tensor([[begin], [end]]).expand(2, queries))
    return (torch.stack if batch.layout == "dense" else torch.cat)(bounds, 1).to(DEVICE, torch.int32).unbind()


@pytest.mark.parametrize("narrowed", [False, True])
@pytest.mark.parametrize(
    ("layout", "causal", "settings"),
    [
        ("dense", True, {"heads": 8, "head_major": True}),
        ("dense", False, {"dim": 256, "heads": 2}),
        ("paged", True, {"dim": 64, "dtype": torch.bfloat16}),
    ],
)
def test_key_spans(layout, causal, settings, narrowed):
    hulls = [(0, 700), (451, 700), (5, 333), (130, 141), (127, 129), (256, 384), (77, 77), (699, 700)]
    batch = Batch(layout, [(400, 700)] * len(hulls), **{"dim": 128} | settings)
    clean = Batch(layout, batch.lengths, **{"dim": 128} | settings)
    options = {"causal": causal, "key_spans": spans_within(batch, hulls, narrowed)}
    clean.check(batch.run(**options), **options)


def test_keys_before_a_window_may_hold_nan():
    batch, clean = (Batch("paged", [(100, 1000)], dim=128) for _ in range(2))
    batch.fill(batch.v, 0, torch.full((603, 2, 128), math.nan))
    clean.check(batch.run(window=(297, 0)), window=(297, 0))


@pytest.mark.parametrize(
    ("layout", "settings", "options"),
    [
        ("paged", {"dim": 256, "dtype": torch.bfloat16}, {"causal": True, "softcap": 50.0}),
        ("dense", {"dim": 256, "heads": 6}, {"window": (200, 30)}),
        ("ragged", {"dim": 192, "value_dim": 128, "kv_heads": 4, "dtype": torch.bfloat16}, {"causal": True}),
        ("ragged", {"dim": 192, "value_dim": 128, "kv_heads": 4}, {}),
        ("paged", {"dim": 160, "page_size": 48}, {"causal": True}),
        ("ragged", {"dim": 72}, {}),
        ("paged", {"dim": 80, "page_size": 16, "dtype": torch.bfloat16}, {"window": (200, 0)}),
        ("dense", {"dim": 96, "value_dim": 128}, {"causal": True}),
        ("paged", {"dim": 256, "value_dim": 88}, {"causal": True, "num_splits": 3}),
        ("dense", {"dim": 40, "value_dim": 136}, {"causal": "top_left"}),
    ],
)
def test_head_sizes(layout, settings, options):
    batch = make_batch(layout, **settings)
    batch.check(sinks=torch.randn(batch.heads, device=DEVICE), **options)


@pytest.mark.parametrize(
    ("layout", "settings", "dtype", "by"),
    [
        ("paged", {"dtype": torch.bfloat16, "heads": 8}, FP8, "tensor"),
        ("paged", {"dim": 64}, torch.int8, "head"),
        ("dense", {"dim": 256}, torch.float8_e5m2, "number"),
        ("paged", {"dim": 80, "dtype": torch.bfloat16}, FP8, "head"),
        ("paged", {"dim": 192, "value_dim": 128}, FP8, "tensor"),
    ],
)
def test_eight_bit_caches(layout, settings, dtype, by):
    batch = make_batch(layout, **settings)
    batch.check(causal=True, **batch.quantise(dtype, by))


@pytest.mark.parametrize(
    ("layout", "settings", "by", "options"),
    [
        ("paged", {"heads": 8}, "head", {"causal": True}),
        ("dense", {"dim": 64, "dtype": torch.bfloat16}, "number", {"window": (150, 0), "softcap": 20.0}),
        ("dense", {"dim": 192, "value_dim": 128}, "tensor", {"causal": True}),
        ("paged", {"dim": 96, "heads": 14}, "head", {"causal": True}),
        ("ragged", {"dim": 80}, "number", {}),
        ("paged", {"dim": 192, "heads": 14}, "head", {"causal": True}),
        ("paged", {"dim": 256}, "tensor", {"causal": True}),
    ],
)
def test_fp8_products(layout, settings, by, options):
    batch = make_batch(layout, **settings)
    batch.check(**options, **batch.quantise(FP8, by, q_too=True))


def test_fp8_stays_accurate_over_many_keys():
    batch = Batch("dense", [(64, 131072)], 4, 1, 128)
    batch.v += 3
    batch.check(num_splits=1, **batch.quantise(FP8, q_too=True))


def test_an_eight_bit_output():
    out_scale = (1 + torch.rand(4, device=DEVICE)) / 448
    make_batch("dense").check(causal=True, out_dtype=FP8, out_scale=out_scale)


@pytest.mark.parametrize(("layout", "dim"), [("paged", 128), ("dense", 256), ("dense", 32)])
def test_split_keys(layout, dim):
    batch = make_batch(layout, dim=dim)
    options = {"causal": True, "sinks": torch.randn(4, device=DEVICE)}
    for num_splits in 2, 7:
        out, _ = batch.check(num_splits=num_splits, **options)
        assert torch.equal(out, batch.run(num_splits=num_splits, **options)[0])


@pytest.mark.parametrize(
    ("layout", "lengths", "options"),
    [
        ("paged", [(1, 5000), (40, 20001), (300, 300), (70, 9000)], {"causal": True}),
        ("paged", [(40, 20001)], {"window": (9000, 0)}),
        ("ragged", [(33, 10000)], {}),
        ("dense", [(50, 9001)], {"causal": True}),
        pytest.param("paged", [(2500, 20000), (2000, 19000)], {"causal": True}, id="the last wave"),
    ],
)
def test_short_chunks_split_by_themselves(layout, lengths, options):
    before = split_parts("prefill")
    Batch(layout, lengths, dim=128).check(**options)
    assert split_parts("prefill") > before


def rising_scores(dim, top, columns):
    """In FP8. Key tiles come last first, and each row's scores rise at their own rate. Keys past 448 tie."""
    batch = Batch("paged", [(200, 1024)], dim=dim)
    batch.q[..., columns:] = 0  # beside a huge product, the tensor cores truncate each small one
    batch.q[..., 0] = 8 * torch.rand(200, batch.heads, device=DEVICE)
    k = torch.randn(1024, batch.kv_heads, dim, device=DEVICE)
    k[..., 0] = torch.linspace(top, 0, 1024, device=DEVICE).clamp(max=448)[:, None]
    batch.fill(batch.k, 0, k)
    batch.q, batch.k, batch.v = (x.to(FP8) for x in (batch.q, batch.k, batch.v))
    return batch


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("top", [24, 320], ids=["now and then", "at every tile"])
def test_fp8_weights_that_would_pass_float16s_range(top, dim):
    rising_scores(dim, top, 4).check(causal=True, scale=0.09, num_splits=1, out_dtype=torch.float16)


@pytest.mark.parametrize("scale", [1.0, 1e6], ids=["infinite weights", "coarse row maxes"])
def test_fp8_scores_that_leap(scale):
    batch, options = rising_scores(128, 800, 1), {"causal": True, "scale": scale}
    out, _ = batch.run(num_splits=1, out_dtype=torch.float16, **options)
    torch.testing.assert_close(out.double(), batch.reference(**options)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("decode_launches", [0, 1])
@pytest.mark.parametrize(
    ("layout", "longest", "settings", "options"),
    [
        ("paged", 400, {"heads": 8}, {"causal": True}),
        ("paged", 9000, {"heads": 8}, {"causal": True}),
        ("paged", 9000, {"heads": 14, "dim": 64}, {"window": (3000, 0)}),
        ("ragged", 3000, {"dim": 256, "dtype": torch.bfloat16}, {"causal": True}),
    ],
)
def test_a_small_batch_s_decodes_go_with_its_prefills(layout, longest, settings, options, decode_launches, monkeypatch):
    if decode_launches:
        monkeypatch.setattr("weft_attn._heuristics.schedules._SMALL_BATCH_BYTES", 0)
    lengths = [(1, longest), (300, 390), (0, 50), (1, 0), (4, 257), (1, 1), (40, longest - 9)]
    batch, before = Batch(layout, lengths, **{"dim": 128, "padding": 3} | settings), launches("decode", "portable")
    batch.check(sinks=torch.randn(batch.heads, device=DEVICE), **options)
    assert launches("decode", "portable") == before + decode_launches


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"heads": 8}, {"causal": True}),
        ({"heads": 14, "dim": 64}, {"window": (3000, 0)}),
        ({"heads": 10, "dim": 192, "value_dim": 128}, {}),
        ({"heads": 2, "dim": 256}, {"causal": True}),
    ],
)
def test_halves_of_row_tiles(settings, options):
    batch = Batch("paged", [(138, 358), (105, 510), (1, 300), (70, 70)], **{"dim": 128, "padding": 2} | settings)
    plan = weft_attn.plan_attention(*batch.arguments, **options)
    assert has_halves(plan)
    batch.check(batch.run(plan=plan, **options), **options)
    starts = torch.randint(0, 60, batch.q.shape[:1], device=DEVICE, dtype=torch.int32)
    spans = options | {"key_spans": (starts * 5, starts * 5 + 40)}
    batch.check(batch.run(plan=plan, **spans), **spans)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"heads": 14}, {"causal": True}),
        ({"heads": 6, "dim": 64, "dtype": torch.bfloat16}, {"window": (700, 0)}),
        ({"heads": 10, "dim": 192, "value_dim": 128}, {"causal": True, "num_splits": 3}),
        ({"heads": 24, "dim": 72}, {}),
        ({"heads": 12, "dim": 256}, {"causal": True}),
        ({"heads": 71, "kv_heads": 1, "dim": 64}, {"causal": True}),
        ({"heads": 32}, {"causal": True}),
        ({"heads": 2, "dim": 256}, {"causal": True}),
    ],
)
def test_short_turns_pack_their_heads_beside_long_chunks(settings, options):
    lengths = [(17, 5003), (47, 9000), (1024, 1500), (21, 140), (130, 2111), (9, 9), (64, 1100)]
    batch = Batch("paged", lengths, **{"dim": 128, "padding": 2} | settings)
    batch.check(sinks=torch.randn(batch.heads, device=DEVICE), **options)


def test_packed_heads_in_fp8():
    batch = Batch("paged", [(19, 3000), (50, 777), (512, 600)], heads=10, dim=128)
    batch.check(causal=True, **batch.quantise(FP8, "head", q_too=True))


@pytest.mark.parametrize("heads", [4, 14])
def test_split_tiles_with_and_without_a_gap_between_their_spans(heads):
    batch = Batch("paged", [(70, 6000)], heads=heads, dim=128)
    plan = weft_attn.plan_attention(*batch.arguments)
    for gap in 40, 0, 5:
        starts = torch.where(torch.arange(70, device=DEVICE) < gap, 100, 3000).int()
        spans = {"key_spans": (starts, starts + 2500)}
        batch.check(batch.run(plan=plan, **spans), **spans)


def test_a_plan_with_split_keys_runs_again():
    batch = make_batch("paged")
    options = {"causal": True, "sinks": torch.randn(4, device=DEVICE)}
    plan = weft_attn.plan_attention(*batch.arguments, num_splits=3, **options)
    for _ in range(3):
        batch.check(batch.run(plan=plan, num_splits=3, **options), **options)
