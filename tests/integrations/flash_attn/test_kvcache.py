"""`flash_attn_with_kvcache`."""

import pytest
import torch
from batches import DEVICE

from weft_attn.integrations import flash_attn_interface as v3

from .forms import VERSIONS, Cache, ints, stack, tokens_first
from .textbook import assert_textbook, draw

DECODES, DRAFTS, EQUAL = [(1, 17), (1, 1), (1, 33)], [(3, 18), (3, 3), (3, 40)], [(3, 18)] * 2
MIXED = [(5, 19), (0, 4), (1, 33), (18, 20)]
CACHES = {
    "decode": (DECODES, {}),
    "decode in pages": (DECODES, {"page_size": 16}),
    "one length": (EQUAL, {"int_seqlens": True}),
    "one length, padded": (EQUAL, {"int_seqlens": True, "leftpad": [2, 2]}),
    "one length, appended": (EQUAL, {"int_seqlens": True, "new": [3, 3], "rotary_dim": 16}),
    "appended decode": (DECODES, {"new": [1] * 3, "rotary_dim": 8, "leftpad": [4, 0, 9]}),
    "appended to chosen rows": (DECODES, {"new": [1] * 3, "shuffled": True}),
    "appended across pages": (DRAFTS, {"new": [3] * 3, "page_size": 16, "rotary_dim": 8, "interleaved": False}),
    "fewer new keys than queries": (DRAFTS, {"new": [2] * 3, "rotary_dim": 16, "leftpad": [5, 1, 0]}),
    "chosen rows of a page table": (DRAFTS, {"new": [1] * 3, "page_size": 4, "shuffled": True}),
}
CACHES_OF_VERSION_3 = {
    "packed": (MIXED, {"packed": True, "page_size": 16}),
    "packed, appended": (MIXED, {"packed": True, "new": [5, 2, 0, 18], "rotary_dim": 8, "leftpad": [1, 0, 7, 2]}),
    "own positions": (
        MIXED,
        {"packed": True, "new": [5, 0, 1, 18], "page_size": 8, "rotary_dim": 16, "rotary_seqlens": [9, 0, 70, 3]},
    ),
}
MASKS = [{}, {"causal": True, "softcap": 2.0}, {"window_size": (5, 1), "softmax_scale": 0.5}]


def check(version, name, device="cpu", **arguments):
    lengths, layout = (CACHES | CACHES_OF_VERSION_3)[name]
    cache = Cache(draw(lengths, device=device), **layout)
    assert_textbook(cache.call(version, **arguments), cache.rotated(**arguments), **arguments)


@pytest.mark.parametrize("arguments", MASKS)
@pytest.mark.parametrize("name", CACHES)
def test_version_2(name, arguments, no_interpreter):
    check(2, name, alibi_slopes=draw([(1, 1)])[0].q[0, :, 0].float().abs(), **arguments)


@pytest.mark.parametrize("arguments", [*MASKS, {"attention_chunk": 7}])
@pytest.mark.parametrize("name", CACHES | CACHES_OF_VERSION_3)
def test_version_3(name, arguments, no_interpreter):
    check(3, name, **arguments)


@pytest.mark.parametrize("name", ["appended decode", "appended to chosen rows"])
def test_the_kernels_take_a_cache_without_pages(name):
    check(3, name, DEVICE, causal=True)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("page_size", [None, 16])
def test_without_cache_seqlens_the_cache_is_full(page_size, version, no_interpreter):
    cache = Cache(draw([(2, 32)] * 2), room=32, page_size=page_size)
    arguments = cache.arguments(version) | {"cache_seqlens": None, "num_splits": 2}
    results = VERSIONS[version].flash_attn_with_kvcache(**arguments, return_softmax_lse=True)
    assert_textbook(tokens_first(version, *results), cache.requests)
    assert torch.equal(VERSIONS[version].flash_attn_with_kvcache(**arguments), results[0])


def test_a_cache_with_its_heads_outermost_is_written_in_place(no_interpreter):
    cache = Cache(draw(DECODES), new=[1] * 3)
    cache.k, cache.v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (cache.k, cache.v))
    assert_textbook(cache.call(3), cache.requests)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["decode", "one length, appended", "appended decode"])
def test_a_cache_may_have_rows_to_spare(name, version, no_interpreter):
    lengths, layout = CACHES[name]
    cache = Cache(draw(lengths), **layout)
    k, v = (torch.cat([x, torch.full_like(x, torch.nan)]) for x in (cache.k, cache.v))
    arguments = cache.arguments(version) | {"k_cache": k, "v_cache": v}
    results = VERSIONS[version].flash_attn_with_kvcache(**arguments, return_softmax_lse=True)
    assert_textbook(tokens_first(version, *results), cache.rotated())
    cache.call(version)
    torch.testing.assert_close(k, torch.cat([cache.k, torch.full_like(cache.k, torch.nan)]), equal_nan=True)


@pytest.mark.parametrize("name", ["decode", "decode in pages", "one length", "appended decode"])
def test_autocast_leaves_a_cache_in_its_dtype(name, no_interpreter):
    lengths, layout = CACHES[name]
    cache = Cache(draw(lengths, dtype=torch.float32), **layout)
    with torch.autocast("cpu", torch.bfloat16):
        results = cache.call(3)
    assert results[0].dtype == torch.float32
    assert_textbook(results, cache.rotated())


def test_scheduler_metadata_changes_nothing(no_interpreter):
    cache = Cache(draw(DECODES))
    metadata = v3.get_scheduler_metadata(3, 1, 48, 4, 2, 16, ints(cache.seqlens), torch.float16)
    assert_textbook(cache.call(3, scheduler_metadata=metadata), cache.requests)


def test_a_step_compiles_as_one_graph(no_interpreter):
    eager, compiled = (Cache(draw(DRAFTS), new=[3] * 3, page_size=16, rotary_dim=8) for _ in range(2))
    step = torch.compile(v3.flash_attn_with_kvcache, fullgraph=True, backend="eager")
    want = v3.flash_attn_with_kvcache(**eager.arguments(3), causal=True)
    assert torch.equal(step(**compiled.arguments(3), causal=True), want)
    torch.testing.assert_close(compiled.k, eager.k, equal_nan=True)


def test_bad_arguments_are_named_before_anything_is_written(no_interpreter):
    cache = Cache(draw(DRAFTS), new=[3] * 3, rotary_dim=8)
    good, before = cache.arguments(3), cache.k.clone()
    q8, k8, v8 = stack(draw([(3, 3)] * 3, dtype=torch.float8_e4m3fn))
    for error, message, changes in [
        (ValueError, "k and v go together", {"v": None}),
        (ValueError, "cache_seqlens must say where", {"cache_seqlens": None}),
        (ValueError, "rotary_cos needs new tokens", {"k": None, "v": None}),
        (ValueError, "rotary_cos and rotary_sin go together", {"rotary_sin": None}),
        (ValueError, "must have one shape", {"rotary_sin": cache.sin[:5]}),
        (ValueError, "turns 24 columns", dict.fromkeys(["rotary_cos", "rotary_sin"], cache.cos.repeat(1, 3))),
        (ValueError, "last row of rotary_cos; got 96", {"rotary_seqlens": ints([0, 94, 0])}),
        (NotImplementedError, "rotary_cos .* 8-bit", {"q": q8}),
        (TypeError, "dtype of an 8-bit k_cache", {"k_cache": k8, "v_cache": v8, "cache_seqlens": 0}),
        (ValueError, "cache_seqlens plus the new tokens .* got 49", {"cache_seqlens": 46}),
        (ValueError, "from cache_seqlens on, .* got 48", {"cache_seqlens": ints([46, 0, 0])}),
        (ValueError, "cache_seqlens must lie .* got -1", {"cache_seqlens": -1}),
        (ValueError, r"cache_seqlens has shape \[1\], but batch is 3", {"cache_seqlens": ints([4])}),
        (ValueError, "cache_batch_idx must lie .* got 3", {"cache_batch_idx": ints([0, 1, 3])}),
        (ValueError, "cache_batch_idx is needed", {"k_cache": cache.k[:2], "v_cache": cache.v[:2]}),
        (ValueError, "k_cache .* and v_cache .* may differ in the last", {"v_cache": cache.v.reshape(6, 24, 2, 16)}),
        (ValueError, "k has a head size of 8", {"k": good["k"][..., :8]}),
        (ValueError, "k has a batch of 2", {"k": good["k"][:2], "v": good["v"][:2]}),
        (TypeError, "cache_leftpad must be a tensor", {"cache_leftpad": 1}),
        (ValueError, r"q must have shape \[tokens, heads, dim\]", {"cu_seqlens_q": ints([0, 3, 6, 9])}),
    ]:
        with pytest.raises(error, match=message):
            v3.flash_attn_with_kvcache(**good | changes)
    torch.testing.assert_close(cache.k, before, rtol=0, atol=0, equal_nan=True)
