"""The public calls over caches whose format goes by name."""

import pytest
import torch
from batches import DEVICE, NAMED, ints

import weft_attn
from weft_attn import Chip, Workload, choose_config
from weft_attn._base import chip

INT4 = NAMED[0]
SLOTS, LAYOUT = ints(range(20)), (ints([0, 20]), ints([20]), ints([[0, 1]]))


def qkv(dim=64):
    torch.manual_seed(0)
    return torch.randn(3, 20, 2, dim, device=DEVICE).half()


def caches(kv_dtype=INT4, dim=64):
    return weft_attn.make_cache(2, 16, 2, dim, kv_dtype=kv_dtype, device=DEVICE)


def serve(q, k, v, k_cache, v_cache, kv_dtype=INT4):
    weft_attn.write_cache(k, v, k_cache, v_cache, SLOTS, kv_dtype=kv_dtype)
    return weft_attn.paged_attention(q, k_cache, v_cache, *LAYOUT, causal=True, kv_dtype=kv_dtype)


@pytest.mark.parametrize(("kv_dtype", "size"), list(zip(NAMED, [136, 134, 196, 144], strict=True)))
def test_a_token_takes_as_many_bytes_as_in_vllm(kv_dtype, size):
    k_cache, _ = caches(kv_dtype, 128)
    assert k_cache.untyped_storage().nbytes() == 2 * 16 * 2 * size


@pytest.mark.parametrize("kv_dtype", NAMED)
def test_what_is_written_is_read(kv_dtype):
    q, k, v = qkv()
    exact = weft_attn.ragged_attention(q, k, v, LAYOUT[0], causal=True)
    assert (serve(q, k, v, *caches(kv_dtype), kv_dtype) - exact).norm() < 0.15 * exact.norm()


def test_a_plan_fixes_the_format_however_it_is_spelt():
    (q, k, v), cache = qkv(), caches(" INT4_per_token_head\n")
    out = serve(q, k, v, *cache, INT4.upper())
    plan = weft_attn.plan_attention(q, *cache, *LAYOUT, causal=True, kv_dtype=INT4.title())
    assert torch.equal(weft_attn.paged_attention(q, *cache, *LAYOUT, plan=plan), out)
    with pytest.raises(ValueError, match="disagrees with the plan"):
        weft_attn.paged_attention(q, *cache, *LAYOUT, plan=plan, kv_dtype="nvfp4")


def test_formats_with_rows_of_one_size_share_no_prepared_call():
    q, k, v = qkv()
    first, other, again = (serve(q, k, v, *caches(name), name) for name in (INT4, "nvfp4", INT4))
    assert torch.equal(first, again)
    assert 0 < (other - first).norm() < 0.2 * first.norm()


@pytest.mark.parametrize("kv_dtype", NAMED)
def test_a_compiled_call_may_plan_and_fill_out(kv_dtype):
    def attend(q, k_cache, v_cache):
        plan = weft_attn.plan_attention(q, k_cache, v_cache, *LAYOUT, causal=True, kv_dtype=kv_dtype.upper())
        out = torch.empty_like(q)
        return weft_attn.paged_attention(q, k_cache, v_cache, *LAYOUT, plan, kv_dtype=kv_dtype, out=out)

    (q, k, v), cache = qkv(), caches(kv_dtype)
    expected = serve(q, k, v, *cache, kv_dtype)
    torch.compiler.reset()
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(q, *cache), expected)


@pytest.mark.parametrize("kv_dtype", NAMED)
def test_the_reference_takes_a_cache_without_pages(kv_dtype, monkeypatch):
    monkeypatch.setattr(chip, "_describe", lambda device: None)
    q, cache = qkv()[0], [pages[:0] for pages in caches(kv_dtype)]
    out = weft_attn.paged_attention(q, *cache, LAYOUT[0], ints([0]), LAYOUT[2], kv_dtype=kv_dtype)
    assert torch.equal(out, torch.zeros_like(q))


def test_compiled_calls_give_the_same():
    compiled = torch.compile(serve, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*qkv(), *caches()), serve(*qkv(), *caches()))


@pytest.mark.parametrize("kv_dtype", NAMED)
def test_a_compiled_function_may_make_its_caches(kv_dtype):
    def attend(q, k, v):
        return serve(q, k, v, *caches(kv_dtype), kv_dtype)

    torch.compiler.reset()
    assert torch.equal(torch.compile(attend, backend="aot_eager")(*qkv()), attend(*qkv()))


def test_a_config_may_be_chosen_and_forced():
    sizes = {"heads": 2, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": torch.half, "kv_dtype": INT4}
    config = choose_config(Workload(batch=1, queries=20, keys=20, **sizes), Chip("cuda", 80, 108, 166912))
    (q, k, v), cache = qkv(), caches()
    expected = serve(q, k, v, *cache)
    forced = weft_attn.paged_attention(q, *cache, *LAYOUT, causal=True, kv_dtype=INT4, config=config)
    torch.testing.assert_close(forced, expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: caches("int3"), "must name one of int4_per_token_head"),
        (lambda: caches("nvfp4", 96), "multiples of 64"),
        (lambda: caches(INT4, 72), "multiples of 16"),
        (lambda: caches("turboquant_4bit_nc", 96), "power of two"),
        (lambda: weft_attn.make_cache(2, 8, 2, 64, kv_dtype=INT4), "multiple of 16 tokens"),
        (lambda: serve(*qkv(), *caches(), None), "kv_dtype must name its format"),
        (lambda: serve(*qkv(), *(cache.contiguous() for cache in caches())), "must be contiguous"),
        (lambda: serve(*qkv(), *caches("turboquant_4bit_nc")), r"caches have \(60, 64\), if they hold int4"),
        (lambda: serve(*qkv(), *caches(), "turboquant_4bit_nc"), r"caches have \(68, 64\), if they hold turboquant"),
        (lambda: serve(*qkv(32), *caches()), r"head sizes \(32, 32\), but the caches have \(64, 64\)"),
        (
            lambda: weft_attn.paged_attention(qkv()[0], *caches(), *LAYOUT, kv_dtype="turboquant_4bit_nc"),
            "got 64 and 68, if k_cache holds turboquant_4bit_nc",
        ),
        (lambda: serve(*qkv().to(torch.float8_e4m3fn), *caches()), "must have dtype torch.float16"),
        (lambda: weft_attn.ragged_attention(*qkv(), LAYOUT[0], kv_dtype=INT4), "only paged_attention takes it"),
        (
            lambda: weft_attn.paged_attention(
                qkv()[0], *caches(), *LAYOUT, kv_dtype=INT4, k_scale=torch.ones(2, 16, 2, device=DEVICE)
            ),
            "k_scale must be a number, or a tensor of shape",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
