"""Beside vLLM's FlashAttention-3, in CUDA graphs, and without waiting for the GPU."""

import contextlib
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from batches import DEVICE, assert_accurate

from weft_attn._api import eager
from weft_attn._host.compiling import compile_ahead

from .forms import VERSIONS, Cache, dense, pack, tokens_first, varlen
from .textbook import assert_textbook, attend_all, draw

CALLS, ROOM = 1000, 1024
LLAMA = {"heads": 32, "kv_heads": 8, "dim": 128, "dtype": torch.bfloat16}
SMALL = {"heads": 16, "kv_heads": 16, "dim": 64, "dtype": torch.float16}
WIDE = {"heads": 16, "kv_heads": 2, "dim": 256, "dtype": torch.bfloat16}


class Kind(NamedTuple):
    """What kernels are compiled for. All else is drawn for each call."""

    form: Callable | type[Cache]
    shape: dict
    max_queries: int
    causal: bool = True
    window: bool = False
    softcap: bool = False
    page_size: int | None = None
    packed: bool = False
    leftpad: bool = False


KINDS = [
    Kind(dense, LLAMA, 600),
    Kind(dense, WIDE, 300, causal=False, window=True, softcap=True),
    Kind(varlen, LLAMA, 600),
    Kind(varlen, SMALL, 600, causal=False),
    Kind(Cache, LLAMA, 1),
    Kind(Cache, LLAMA, 1, page_size=64),
    Kind(Cache, WIDE, 1, window=True, softcap=True, leftpad=True),
    Kind(Cache, SMALL, 4, causal=False, page_size=256),
    Kind(Cache, LLAMA, 300, page_size=64, packed=True),
]


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setenv("WEFT_CHECK", "0")  # checks wait for the GPU, and keep no prepared call


def draw_lengths(kind, rng):
    """Some requests have more queries than keys. A batch of prefills has at least one."""
    batch = rng.randint(1, 5)
    queries = kind.max_queries if kind.max_queries <= 16 else rng.randint(17, kind.max_queries)

    def keys(queries):
        return rng.choice([max(queries, 2), rng.randint(2, 130), rng.randint(2, ROOM - 64)])

    if kind.form is dense:
        return [(queries, keys(queries))] * batch
    is_ragged = kind.form is varlen or kind.packed
    others = [rng.choice([0, 1, 3, rng.randint(1, queries)]) if is_ragged else queries for _ in range(batch - 1)]
    return [(count, keys(count)) for count in rng.sample([queries, *others], batch)]


def draw_arguments(kind, rng):
    def side():
        return 2 * rng.randint(1, 150) + 1  # Triton would compile apart for 1, and for multiples of 16

    arguments = {"causal": kind.causal, "softmax_scale": rng.choice([None, rng.uniform(0.03, 0.12)])}
    if kind.window:
        arguments["window_size"] = side(), rng.choice([-1, 0]) if kind.causal else side()
    if kind.softcap:
        arguments["softcap"] = rng.uniform(2, 50)
    return arguments


def draw_cache(kind, requests, rng):
    layout = {"room": ROOM, "page_size": kind.page_size, "packed": kind.packed}
    if kind.leftpad:
        layout["leftpad"] = [rng.randint(0, 64) for _ in requests]
    elif kind.shape is LLAMA:
        layout["shuffled"] = rng.random() < 0.3
    if rng.random() < 0.7:
        layout["new"] = [min(len(q), len(k)) if kind.packed else min(len(q), 2) for q, k, _ in requests]
        layout |= {"rotary_dim": rng.choice([0, 32, kind.shape["dim"]]), "interleaved": rng.random() < 0.5}
    return Cache(requests, **layout)


def draw_call(seed):
    """Returns its result, and the requests and arguments that define it."""
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    version, arguments = 3 if kind.packed else rng.choice([2, 3]), draw_arguments(kind, rng)
    requests = draw(draw_lengths(kind, rng), **kind.shape, seed=seed, device=DEVICE)
    if kind.form is not Cache:
        return kind.form(version, requests, **arguments), requests, arguments
    cache = draw_cache(kind, requests, rng)
    return cache.call(version, **arguments), cache.rotated(**arguments), arguments


def compile_kernels():
    for seed in range(10 * len(KINDS)):
        with contextlib.suppress(AssertionError):  # nothing is launched, so no result is right
            draw_call(seed)


@pytest.mark.hopper
def test_a_thousand_random_calls_agree_with_flash_attention_3():
    """They may differ by as much as Weft may from float64.

    vLLM builds only its varlen function, and that cannot append. So it gets each call's keys packed, and rotated.
    It is itself far from float64 on a few calls with a window on both sides, and there only float64 counts.
    """
    peer = pytest.importorskip("vllm.vllm_flash_attn").flash_attn_varlen_func
    compile_ahead(compile_kernels)
    faults, its_faults = [], []
    for seed in range(CALLS):
        try:
            result, requests, arguments = draw_call(seed)
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = pack(requests)
            layout = max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k
            out, lse = peer(q, k, v, *layout, **arguments, return_softmax_lse=True, num_splits=1, fa_version=3)
            theirs = out.double(), lse.T.double()
            exact, plain = (attend_all(requests, dtype, **arguments) for dtype in (torch.float64, q.dtype))
            assert_accurate(result, exact, plain)
            if (theirs[0] - exact[0]).abs().max() > 20 * (plain[0] - exact[0]).abs().max() and arguments.get(
                "window_size"
            ):
                its_faults.append(seed)
                continue
            assert_accurate(result, theirs, [x + (a - b) for x, a, b in zip(theirs, plain, exact, strict=True)])
        except AssertionError as error:
            faults.append(f"seed {seed}: {error!r}")
    assert not faults, f"{len(faults)} of {CALLS} calls disagree:\n" + "\n".join(faults[:40])
    assert len(its_faults) <= CALLS // 200, its_faults


@pytest.mark.gpu
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("page_size", [None, 64])
def test_a_decode_step_never_waits_and_replays_in_a_graph(page_size, version):
    def make(keys):
        requests = draw([(1, count) for count in keys], **LLAMA, device=DEVICE)
        return Cache(requests, ROOM, page_size, new=[1] * len(keys), rotary_dim=64)

    def step():
        return VERSIONS[version].flash_attn_with_kvcache(**static, causal=True, return_softmax_lse=True)

    static, graph = make([300, 1, 65]).arguments(version), torch.cuda.CUDAGraph()
    step()
    with never_waiting():
        step()
    with torch.cuda.graph(graph):
        results = step()
    later = make([7, 900, 128])
    for name, value in later.arguments(version).items():
        if isinstance(value, torch.Tensor):
            static[name].copy_(value)
    graph.replay()
    assert_textbook(tokens_first(version, *results), later.rotated(causal=True), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (40, 1), (3, 4), (3, 8), (2, 70)])
def test_each_paged_call_plans_for_the_lengths_and_pages_that_it_finds(batch, queries):
    """They change behind torch's back, within the same tensors. Later calls are prepared, on either stream."""
    rng, static = random.Random(batch), {}
    for seed, stream in enumerate([torch.cuda.current_stream(), torch.cuda.Stream()] * 2):
        lengths = [(queries, rng.randint(queries, ROOM)) for _ in range(batch)]
        requests = draw(lengths, **LLAMA, seed=seed, device=DEVICE)
        for name, value in Cache(requests, ROOM, 64).arguments(3).items():
            static.setdefault(name, value).data.copy_(value)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            results = VERSIONS[3].flash_attn_with_kvcache(**static, causal=True, return_softmax_lse=True)
        torch.cuda.synchronize()
        assert_textbook(tokens_first(3, *results), requests, causal=True)
    assert len(eager.calls_by_request) == 1


@pytest.mark.gpu
def test_a_prepared_paged_decode_takes_the_spans_of_each_call():
    for leftpad in [5, 0, 40], [64, 9, 1], [0, 33, 2]:
        cache = Cache(draw([(1, 300), (1, 7), (1, 900)], **LLAMA, device=DEVICE), ROOM, 64, leftpad=leftpad)
        assert_textbook(cache.call(3, causal=True), cache.requests, causal=True)
    assert len(eager.calls_by_request) == 1


@pytest.mark.gpu
def test_packed_new_tokens_are_appended_without_waiting():
    requests = draw([(40, 90), (1, 300)], **LLAMA, device=DEVICE)
    cache = Cache(requests, ROOM, 64, new=[40, 1], packed=True, rotary_dim=64)
    arguments = cache.arguments(3) | {"causal": True, "return_softmax_lse": True}
    VERSIONS[3].flash_attn_with_kvcache(**arguments)
    with never_waiting():
        results = VERSIONS[3].flash_attn_with_kvcache(**arguments)
    assert_textbook([x[:41] for x in tokens_first(3, *results)], cache.rotated(causal=True), causal=True)


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
