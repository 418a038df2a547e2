"""With batch_invariant, a token's bits depend on its own request alone."""

import numpy as np
import pytest
import torch
from batches import DEVICE, Batch, ints, launches

import weft_attn
from weft_attn import telemetry
from weft_attn._heuristics import chooser, schedules

KEYS, TAIL = 4100, 19  # three segments; the last tokens straddle the start of the third
SHAPE = (
    {"heads": 8, "kv_heads": 2, "dim": 128, "dtype": torch.bfloat16}
    if DEVICE == "cuda"
    else {"heads": 2, "kv_heads": 1}
)


@pytest.fixture(
    scope="module", params=[{}, {"window": (2500, 0), "leading_keys": 4, "softcap": 20.0}], ids=["plain", "window"]
)
def options(request):
    return {"causal": True, "batch_invariant": True} | request.param


@pytest.fixture(scope="module", autouse=True)
def _rows_multiply_alike():
    """As on a GPU. The interpreter multiplies with BLAS, whose sums depend on a row's place in the matrix."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj->ij", a.astype(dtype), b.astype(dtype)))
        yield


@pytest.fixture(scope="module")
def batch():
    return Batch("paged", [(TAIL, KEYS), (1, 8192), (100, 100)], **SHAPE)


@pytest.fixture(scope="module")
def whole(batch, options):
    """The first request's results, as one prefill among other requests."""
    return [x[:TAIL] for x in batch.check(**options)]


def test_alone_in_chunks_and_one_by_one(batch, options, whole):
    for first, stop in (0, TAIL), (0, 1), (5, 16), (TAIL - 1, TAIL):
        layout = ints([0, stop - first]), ints([KEYS - TAIL + stop]), batch.index[2][:1]
        for longest in [None, stop - first] if DEVICE == "cuda" else [None]:  # there a decode has lower tiles
            arguments = batch.q[first:stop], batch.k, batch.v, *layout
            alone = weft_attn.paged_attention(*arguments, return_lse=True, max_query_length=longest, **options)
            assert all(torch.equal(got, want[first:stop]) for got, want in zip(alone, whole, strict=True))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dim", "heads", "dtype", "masked"),
    [(64, 8, torch.float16, True), (80, 1, torch.bfloat16, False), (256, 6, torch.bfloat16, False)],
)
def test_decode_tiles_give_the_bits_of_prefill_tiles(dim, heads, dtype, masked):
    batch = Batch("dense", [(70, 5000)] * 2, heads, 1, dim, dtype=dtype)
    options = {"causal": True, "batch_invariant": True, "return_lse": True}
    options["alibi_slopes"] = torch.rand(heads, device=DEVICE) / 500
    if masked:
        options["mask"] = torch.rand(5000, device=DEVICE) < 0.7
    prefill = weft_attn.attention(*batch.arguments, **options)
    for tokens in 1, 4:
        decode = weft_attn.attention(batch.q[:, -tokens:], batch.k, batch.v, **options)
        assert all(torch.equal(got, want[:, -tokens:]) for got, want in zip(decode, prefill, strict=True))


def test_dense_keys_give_the_same_bits(batch, options, whole):
    k, v = (cache[batch.index[2][0]].flatten(0, 1)[None, :KEYS] for cache in (batch.k, batch.v))
    assert torch.equal(weft_attn.attention(batch.q[None, TAIL - 2 : TAIL], k, v, **options)[0], whole[0][-2:])


@pytest.mark.gpu
def test_in_a_batch_too_large_to_split(batch, options, whole):
    count = 3000
    q, table = batch.q[TAIL - 1].expand(count, -1, -1), batch.index[2][0].repeat(count, 1)
    out = weft_attn.paged_attention(q, batch.k, batch.v, ints(range(count + 1)), ints([KEYS] * count), table, **options)
    assert (out == whole[0][-1]).all()


@pytest.fixture(params=["own plans", "Hopper's plans"])
def plans(request, monkeypatch, plan_for_hopper):
    """The portable kernel also runs the Hopper kernel's plans, when a call falls back. Any prefix is worth sharing."""
    if request.param == "Hopper's plans":
        plan_for_hopper(sms=3)
    monkeypatch.setattr(schedules, "_MIN_SAVED_BYTES", 0)
    chooser.select.cache_clear()
    yield
    chooser.select.cache_clear()


def saved_keys(batch):
    telemetry.flush()
    saved = sum(activity.saved_bytes for activity in telemetry.snapshot().activity.values())
    return saved / (2 * batch.kv_heads * batch.dim * batch.k.itemsize)


def one_by_one(batch, **options):
    """Each request's output as a dense batch of its own."""
    (offsets, lengths, table), outputs = batch.index, []
    for first, stop, keys, pages in zip(offsets, offsets[1:], lengths, table, strict=False):
        k, v = (cache[pages].flatten(0, 1)[None, :keys] for cache in (batch.k, batch.v))
        outputs.append(weft_attn.attention(batch.q[None, first:stop], k, v, **options)[0])
    return torch.cat(outputs)


@pytest.mark.parametrize("page_size", [16, 5])
def test_a_mixed_batch_has_each_request_s_own_bits(plans, page_size):
    batch = Batch("paged", [(70, 2100), (1, 4200), (0, 0), (16, 2055), (2, 9)], 6, 1, page_size=page_size, padding=2)
    options = {"causal": True, "batch_invariant": True, "sinks": torch.randn(6, device=DEVICE)}
    assert torch.equal(batch.check(**options)[0][:-2], one_by_one(batch, **options))


@pytest.mark.hopper
@pytest.mark.parametrize("decodes", [1, 40, 300])
def test_programs_that_claim_from_both_ends_of_a_queue_take_every_item_in_each_call(decodes):
    lengths = [(1, 300 + 131 * (n % 40)) for n in range(decodes)] + [(2500, 4000), (40, 2100)]
    batch, options = Batch("paged", lengths, 8, 2, 128, dtype=torch.bfloat16), {"causal": True, "batch_invariant": True}
    plan, alone = weft_attn.plan_attention(*batch.arguments, **options), one_by_one(batch, **options)
    for _ in range(3):
        out = torch.full_like(alone, torch.nan)
        assert torch.equal(weft_attn.paged_attention(*batch.arguments, plan, out=out, **options), alone)


@pytest.mark.parametrize("slots", [None, 0], ids=["split", "unsplit"])
def test_shared_segments_change_no_bit(plans, slots, monkeypatch):
    """Two levels, with own keys of less than a segment, of more, and of none."""
    if slots is not None:
        monkeypatch.setattr("weft_attn._heuristics.portable.SEGMENT_SCRATCH", 1 << 16)
    batch = Batch("paged", [(1, 4096), (2, 4300), (1, 700), (3, 6200), (1, 4096)], 2, 1, page_size=64)
    table, options = batch.index[2], {"causal": True, "batch_invariant": True}
    table[[1, 4], :64], table[3, :40] = table[0, :64].clone(), table[0, :40].clone()
    before = saved_keys(batch)
    out, _ = batch.check(max_query_length=4, **options)
    assert saved_keys(batch) - before == (3 + 2) * 2048
    assert torch.equal(out, one_by_one(batch, **options))


def test_a_prefix_of_more_segments_than_there_are_slots_is_shared_in_part(plans, monkeypatch):
    monkeypatch.setattr("weft_attn.kernels.planner.schedule.Schedule.spare_slots", 0)
    batch = Batch("paged", [(1, 8200)] * 2, 1, 1, dim=16, page_size=128)
    batch.index[2][1, :64], options = batch.index[2][0, :64].clone(), {"causal": True, "batch_invariant": True}
    before = saved_keys(batch)
    out, _ = batch.check(max_query_length=1, **options)
    assert saved_keys(batch) - before == 3 * 2048
    assert torch.equal(out, one_by_one(batch, **options))


@pytest.mark.hopper
@pytest.mark.parametrize("options", [{}, {"window": (2500, 0), "softcap": 20.0}, {"window": (127, 0)}])
@pytest.mark.parametrize(
    ("layout", "heads", "dim", "value_dim", "dtype"),
    [
        ("paged", 8, 128, 128, torch.bfloat16),
        ("paged", 14, 64, 64, torch.float16),
        ("paged", 4, 256, 256, torch.bfloat16),
        ("ragged", 2, 192, 128, torch.float16),
        ("dense", 6, 80, 80, torch.bfloat16),
    ],
)
def test_the_tiers_agree(layout, heads, dim, value_dim, dtype, options, monkeypatch):
    lengths = [(4300, 4300), (1, 9000), (9, 4100), (300, 6200), (40, 40)]
    batch = Batch(layout, lengths[:1] * 2 if layout == "dense" else lengths, heads, 2, dim, value_dim, dtype)
    options = {"causal": True, "batch_invariant": True, "sinks": torch.randn(heads, device=DEVICE), **options}
    before = launches("prefill", "hopper")
    hopper = batch.check(**options)
    assert launches("prefill", "hopper") == before + 1
    monkeypatch.setenv("WEFT_TIER", "portable")
    assert all(map(torch.equal, hopper, batch.run(**options)))
