"""A prepared call must do just what a first call does. Launches are compared on a mock H100, and results on a GPU."""

import contextlib
import functools
import gc
import itertools
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from batches import DEVICE, Batch, ints
from torch.autograd import forward_ad
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction, KernelInterface

import weft_attn
from weft_attn import Chip
from weft_attn._api import eager
from weft_attn._arguments import checks, contents
from weft_attn._base import chip
from weft_attn._base.shape import make_shape
from weft_attn._dispatch import attention, prepared
from weft_attn._dispatch.prepared import PreparedCalls
from weft_attn._host import offsets as _offsets
from weft_attn._host.calls import attention_by_head, paged_attention_by_request
from weft_attn._host.ragged_plan import RaggedPlan
from weft_attn.kernels.runtime import launch as _launch
from weft_attn.telemetry import _recorder

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def full_calls(monkeypatch):
    """Lists the calls that were checked and prepared."""
    monkeypatch.setenv("WEFT_CHECK", "0")
    calls, keep = [], PreparedCalls.keep
    monkeypatch.setattr(PreparedCalls, "keep", lambda *arguments: (calls.append(None), keep(*arguments)))
    with torch.no_grad():
        yield calls


@contextlib.contextmanager
def unprepared():
    with mock.patch.multiple(PreparedCalls, get=lambda *_: None, keep=lambda *_: None, create=True):
        yield


class Launches(list):
    """Stands for Triton and the driver. An entry is (variant, programs, stream, device, arguments)."""

    stream, device = 0, None

    def compile(self, kernel, grid, *arguments, **options):
        first = [p.annotation for p in _launch.inspect.signature(kernel.fn).parameters.values()].index(tl.constexpr)
        variant = object()

        def run(programs, y, z, stream, function, metadata, *rest):
            self.append((variant, programs, stream, self.device, plain(rest[3:][:first])))

        class Compiled(SimpleNamespace):
            __hash__ = object.__hash__

            def __getitem__(_, grid):
                return lambda *arguments: run(grid[0], 1, 1, self.stream, 0, (), None, None, None, *arguments)

        compiled = Compiled(name=kernel.fn.__name__, function=0, packed_metadata=(), run=run)
        compiled[grid](*arguments)
        return compiled


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return plain(list(vars(value).values())) if hasattr(value, "block_shape") else value


@pytest.fixture
def launches(monkeypatch):
    seen = Launches()
    monkeypatch.setattr(chip, "_describe", lambda device: Chip("cuda", 90, 132, 232448))
    monkeypatch.setattr(contents, "should_check", lambda tensor: False)
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda k, grid: lambda *a, **o: seen.compile(k, grid, *a, **o))
    monkeypatch.setattr(JITFunction, "run", lambda *arguments, warmup, **options: None)
    active = SimpleNamespace(get_current_stream=lambda index: seen.stream, get_current_device=lambda: seen.device)
    monkeypatch.setattr(_launch, "driver", SimpleNamespace(active=active))
    monkeypatch.setattr(_recorder, "_fallbacks", _recorder.Counter())

    variants, call = {}, _launch.Launcher.__call__

    def with_own_variants(launcher, *arguments, **options):
        real, launcher._variants = launcher._variants, variants.setdefault(launcher, {})
        try:
            return call(launcher, *arguments, **options)
        finally:
            launcher._variants = real

    monkeypatch.setattr(_launch.Launcher, "__call__", with_own_variants)
    yield seen
    assert not attention._failures


@pytest.fixture
def compare(launches, monkeypatch):
    """Runs a call with prepared calls and without, and wants the same launches, allocations, results and errors."""
    arena = torch.empty(1 << 26, dtype=torch.uint8)

    def contiguous(x):
        return x if x.is_contiguous() else arena[-(1 << 20) :][: x.nbytes].view(x.dtype).view(x.shape)

    def empty_strided(size, strides, dtype):
        return arena.new_empty(size, dtype=dtype).as_strided(size, strides)

    def observe(call):
        made = []

        def allocator(method):
            def allocate(like, *size, dtype=None):
                described = torch.empty(*size, dtype=dtype or like.dtype, device="meta")
                if like.is_meta:
                    return described
                start = sum(-(-entry[-1] // 256) * 256 for entry in made)
                made.append((method, described.dtype, described.nbytes))
                return arena[start : start + described.nbytes].view(described.dtype).view(described.shape)

            return allocate

        launches.clear()
        with monkeypatch.context() as patch:
            for method in "new_empty", "new_zeros":
                patch.setattr(torch.Tensor, method, allocator(method))
            patch.setattr(attention.AttentionCall, "_empty", property(lambda _: empty_strided, lambda *_: None), False)
            patch.setattr(torch.Tensor, "contiguous", contiguous)
            try:
                result = call()
            except (TypeError, ValueError) as error:
                return repr(error), list(launches)
        results = result if isinstance(result, tuple) else (result,)
        return [x if x is None else (x.data_ptr(), x.shape, x.dtype) for x in results], list(launches), made

    def compare(call):
        with unprepared():
            expected = observe(call)
        assert observe(call) == expected
        return expected

    return compare


def dense(keys=300, queries=1, batch=1, heads=8, kv_heads=2, dim=64, dtype=torch.float16, device="cpu"):
    """Laid out as transformers has them."""
    sizes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    make = torch.empty if device == "cpu" else torch.randn
    return [make(batch, *size, dim, dtype=dtype, device=device).transpose(1, 2) for size in sizes]


def shifted(tensor):
    """The same at an address that is no multiple of 16."""
    return tensor.new_empty(tensor.untyped_storage().nbytes() + 1)[1:].as_strided(tensor.shape, tensor.stride())


def test_a_decode_is_prepared_once_though_its_length_never_repeats(compare, full_calls):
    for keys in [*range(20, 700, 3), *range(700, 12000, 97)]:
        q, k, v = dense(keys)
        mask = torch.ones(1, 1, 1, keys, dtype=torch.bool)
        compare(lambda: weft_attn.attention(q, k, v, mask=mask, scale=0.3))  # noqa: B023
    assert len(full_calls) <= 8


def dense_calls():
    q, k, v = dense(batch=2)
    mask, bounds, by_head = torch.ones(2, 1, 1, 300, dtype=torch.bool), torch.ones(2, 1, dtype=int), torch.ones(8)
    out = torch.empty(2, 1, 8, 64, dtype=torch.float16)
    tensors = [
        *(dense(batch=2, **{name: size}) for name, size in [("queries", 3), ("queries", 40), ("queries", 300)]),
        *(dense(batch=2, **{name: size}) for name, size in [("keys", 1), ("keys", 0), ("heads", 4), ("dim", 40)]),
        *(dense(batch=batch) for batch in (0, 1, 3, 200)),
        dense(batch=2, dtype=torch.bfloat16), dense(batch=2, kv_heads=3), dense(batch=2, dim=1024),
        (q, k, k), (q, k, v[..., :32]), (q, k, v[:, 1:]), (q, k.to(FP8), v.to(FP8)), (q, k.float(), v), (q[0], k, v),
        (shifted(q), k, v), (q, shifted(k), v), (q, k, shifted(v)), (q, k.contiguous(), v), (q[:1], k, v),
        (q, k[:1].expand_as(k), v), (q, k, v.transpose(1, 3).contiguous().transpose(1, 3)),
        (q, k, torch._neg_view(v)), (q, k, None),
        (torch.nn.Parameter(q), k, v), (q, k[:1].as_strided((2, 0, 2, 64), (2**31, 64, 64, 1)), v[:, :0]),
    ]  # fmt: skip
    options = {
        "causal": [True, False, "top_left", 1, "bottom"],
        "scale": [1.0, 0.5, 1, True, None, float("nan")],
        "window": [(3, 0), (16, 0), (1, 0), [3, 0], (3, None), (3.0, 0), (3, 0, 0), (-3, 0)],
        "mask": [mask, mask[:1], mask[0, 0, 0], mask[..., 1:], shifted(mask), mask.float(), None],
        "key_spans": [(bounds, bounds), (bounds, bounds.int()), (bounds[0], bounds[:1]), (bounds,), (bounds, 1)],
        "sinks": [by_head, by_head[:4], by_head.half()],
        "k_scale": [0.5, 2.0, by_head[:2], by_head[0], torch.ones(2, 300, 2), by_head],
        "out": [
            out,
            shifted(out),
            out.float(),
            out[:1],
            out[:1].expand_as(out),
            q,
            k.as_strided(out.shape, out.stride()),
        ],
        "out_dtype": [torch.float32, FP8, torch.int64],
        "return_lse": [True, False, 1],
        "key_lengths": [bounds[:, 0], bounds[:, 0].int(), bounds[0]],
        "num_splits": [1, 2, 16, 0],
        "batch_invariant": [True, False],
        "max_query_length": [1, 0],
        "mistyped": [1],
    }
    yield [(operands, {"causal": True}) for operands in [(q, k, v), *tensors]]
    for name, values in options.items():
        yield [((q, k, v), {name: value}) for value in values]


def test_no_dense_call_is_taken_for_another(compare, full_calls):
    for calls in dense_calls():
        for again, (operands, options) in itertools.product((False, True), calls):
            full_calls.clear()
            compare(lambda: weft_attn.attention(*operands, **options))  # noqa: B023
            assert not (again and full_calls), options


@pytest.mark.parametrize(("dim", "heads"), [(64, 8), (72, 2), (33, 6)])
def test_heads_may_come_first(compare, full_calls, dim, heads):
    for keys, queries in itertools.product(range(1, 900, 13), (1, 3, 40)):
        operands = dense(keys, queries, batch=2, dim=dim, heads=heads)
        options = {"causal": True, "key_spans": (torch.zeros(2, 1, dtype=int), torch.ones(2, queries, dtype=int))}
        by_head = compare(functools.partial(attention_by_head, *(x.transpose(1, 2) for x in operands), options))
        assert by_head == compare(functools.partial(weft_attn.attention, *operands, **options))
        if queries == 40:
            full_calls.pop()
    assert len(full_calls) <= 12


def spoiled(value):
    """Tensors that differ from this one in one way each."""
    if isinstance(value, tuple):
        yield from ((each, value[1]) for each in spoiled(value[0]))
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return
    yield from (shifted(value), value[1:], value[:1], value[None], value[..., 1:], value[:1].expand_as(value), None)
    yield from (torch.cat([value, value]), torch.stack([value, value], -1)[..., 0], value.double(), value.long())


def neighbours(keywords):
    return [keywords, *({**keywords, name: each} for name, value in keywords.items() for each in spoiled(value))]


def tensor_options(tokens, requests, slots):
    by_head, bounds = torch.ones(8), torch.ones(tokens, dtype=int)
    return [
        {"out": torch.empty(tokens, 8, 64, dtype=torch.float16), "key_spans": (bounds, bounds), "sinks": by_head},
        {"alibi_slopes": torch.ones(requests, 8), "mask": torch.ones(requests, 1, 1, 99, dtype=torch.bool)},
        {"q_scale": by_head, "k_scale": torch.ones(slots), "v_scale": by_head[:2], "return_lse": True},
    ]


@pytest.mark.parametrize("function", ["ragged_attention", "paged_attention", "write_cache", "update"])
def test_no_packed_call_is_taken_for_another(compare, function):
    plan = make_plan()
    q, k_cache, v_cache, offsets, lengths, table = paged(40, 3)
    plan.update(offsets, lengths, table)
    paging = {"input_row_offsets": offsets, "key_lengths": lengths, "page_table": table}
    rows = {"k": torch.empty(40, 2, 64, dtype=q.dtype), "v": torch.empty(40, 2, 64, dtype=q.dtype)}
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    keywords, options = {
        "ragged_attention": ({"q": q, **rows, "input_row_offsets": offsets}, tensor_options(40, 3, (40, 2))),
        "paged_attention": ({"q": q, **caches, **paging, "plan": plan}, tensor_options(40, 3, (12, 16, 2))),
        "write_cache": ({**rows, **caches, "slots": torch.zeros(40, dtype=int)}, [{"k_scale": torch.ones(2)}]),
        "update": (paging, [{}]),
    }[function]
    if function == "ragged_attention":
        options.append({"key_row_offsets": offsets, "query_lengths": lengths})
    plan._auto_update, call = False, getattr(plan if function == "update" else weft_attn, function)
    for extra in options:
        for arguments in neighbours(keywords | extra) * 2:
            compare(functools.partial(call, **arguments))
    # Options that fitted one batch must not pass with another, whose sizes share its key.
    if function.endswith("attention"):
        other = {name: keywords[name][1:] for name in keywords.keys() & {"q", "k", "v"}}
        fewer = {name: keywords[name][:-1] for name in keywords.keys() & paging.keys()}
        for changes, extra in itertools.product((other, fewer), options):
            compare(functools.partial(call, **keywords | extra | changes))


@pytest.mark.parametrize("options", [{"causal": True}, {"return_lse": True, "max_query_length": 9}])
def test_a_ragged_call_is_prepared_with_its_planner(compare, full_calls, options):
    for tokens, requests in itertools.product(range(301, 700, 22), (3, 5)):
        q, k, v = (operand[0].contiguous() for operand in dense(2 * tokens, tokens))
        offsets = torch.zeros(2, requests + 1, dtype=torch.int32)
        compare(functools.partial(weft_attn.ragged_attention, q, k, v, *offsets, **options))
        compare(functools.partial(weft_attn.ragged_attention, q, k[:tokens], v[:tokens], offsets[0], **options))
    assert len(full_calls) == 2 * 2 * 2  # calls, and powers of two of the tokens and of the requests


def ragged(tokens, **options):
    q, k, v = (operand[0].contiguous() for operand in dense(tokens, tokens))
    return functools.partial(weft_attn.ragged_attention, q, k, v, torch.zeros(2, dtype=int), **options)


@pytest.mark.parametrize(("tokens", "rows"), [(6, 0), (8, 2)])
def test_a_span_for_all_tokens_admits_none_of_another_length(compare, tokens, rows):
    assert compare(ragged(7, key_spans=(torch.ones(1, dtype=int),) * 2))[1]
    assert "must broadcast" in compare(ragged(tokens, key_spans=(torch.ones(rows, dtype=int),) * 2))[0]


def test_an_output_may_overlap_itself_only_with_more_tokens(compare):
    memory = torch.empty(9, 5, 64, dtype=torch.float16)
    fits, overlaps = (ragged(n, out=memory.as_strided((n, 8, 64), (64, 320, 1))) for n in (5, 6))
    assert compare(fits)[1]
    assert "share memory" in compare(overlaps)[0]


def test_tensor_options_are_prepared_only_for_sizes_that_they_depend_on(compare, full_calls):
    out, slopes = torch.empty(1, 1, 8, 64), torch.ones(1, 8)
    for keys in range(20, 30):
        compare(functools.partial(weft_attn.attention, *dense(keys), out=out, alibi_slopes=slopes))
    assert len(full_calls) == 1

    plan, scales = make_plan(kv_dtype=FP8, auto_update=False), torch.ones(12, 16, 2)
    for requests in range(1, 10):
        arguments = paged(40, requests, FP8)
        plan.update(*arguments[3:])
        compare(functools.partial(weft_attn.paged_attention, *arguments, plan, k_scale=scales, v_scale=scales))
    assert len(full_calls) == 3


def test_the_default_dtype_does_not_matter(compare):
    call = functools.partial(weft_attn.attention, *dense(), return_lse=True)
    expected = compare(call)
    torch.set_default_dtype(torch.float64)
    try:
        assert compare(call) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def paged(tokens, requests, dtype=torch.float16, pages=9):
    cache = torch.empty(12, 2, 16, 2, 64, dtype=dtype)
    index = torch.zeros(requests + 1, pages, dtype=torch.int32)
    layout = torch.zeros(requests + 1, dtype=torch.int32), torch.zeros(requests, dtype=torch.int32), index[:requests]
    return torch.empty(tokens, 8, 64, dtype=torch.float16), cache[:, 0], cache[:, 1], *layout


def test_the_batches_of_a_ragged_plan_share_a_prepared_call_but_no_queue(compare):
    plan = RaggedPlan(make_shape(4, 4, 128, 128, torch.float16, None, None), torch.device("cpu"), 4, 512, batches=2)
    q, offsets = torch.empty(300, 4, 128, dtype=torch.float16), torch.tensor([0, 300], dtype=torch.int32)
    calls = [functools.partial(plan.attend, q, q, q, offsets, offsets, batch) for batch in range(2)]
    for call in calls:
        call()
    first, second = (compare(call)[1] for call in calls)
    assert len(first) == len(second) and first != second and len(plan._calls) == 1
    (queue, (*results, arrivals), *_), other = (buffers.sub_batches[-1] for buffers in plan._batches)
    assert list(other[1][:2]) == results and not {*queue, arrivals} & {*other[0], *other[1]}


def make_plan(**options):
    sizes = {"heads": 8, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": torch.float16, "device": "cpu"}
    return weft_attn.Plan(**sizes, max_requests=300, max_tokens=4000, max_pages=20, causal=True, **options)


def serve(compare, plan, tokens, requests, dtype=torch.float16, pages=9):
    q, k_cache, v_cache, *layout = paged(tokens, requests, dtype, pages)
    out = torch.empty_like(q)
    compare(lambda: plan.update(*layout))
    return compare(lambda: weft_attn.paged_attention(q, k_cache, v_cache, *layout, plan, out=out, scale=0.1))


@pytest.mark.parametrize("options", [{}, {"max_query_length": 1}, {"kv_dtype": FP8}, {"batch_invariant": True}])
def test_steps_of_any_size_are_prepared_seldom(compare, full_calls, options):
    plan = make_plan(**options)
    for tokens in range(2, 4000, 29):
        serve(compare, plan, tokens, 1 + tokens * 7 % min(tokens, 299), options.get("kv_dtype", torch.float16))
    assert len(full_calls) <= 20


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, None), (FP8, 0.5), (torch.int8, torch.ones(12, 16, 2))])
def test_cache_writes_are_prepared_seldom(compare, full_calls, dtype, scale):
    caches, sizes = paged(1, 1, dtype)[1:3], [*range(0, 190, 7)]
    for tokens in sorted(sizes * 2):
        rows, slots = torch.empty(tokens, 2, 2, 64, dtype=torch.float16), torch.zeros(tokens, dtype=int)
        write = functools.partial(weft_attn.write_cache, *rows.unbind(1), *caches, k_scale=scale, v_scale=scale)
        compare(functools.partial(write, slots))
    assert len(full_calls) <= len(sizes)
    assert "slots must have shape" in compare(functools.partial(write, slots[1:]))[0]


@pytest.mark.parametrize("pages", [9, 4096])
def test_a_paged_call_without_a_plan_is_prepared_with_its_planner(compare, full_calls, pages, monkeypatch):
    for tokens, requests in itertools.product(range(301, 500, 22), (3, 4, 70, 99)):
        compare(functools.partial(weft_attn.paged_attention, *paged(tokens, requests, pages=pages), causal=True))
    assert len(full_calls) == 2
    call = functools.partial(weft_attn.paged_attention, *paged(400, 99, pages=pages), causal=True)
    searching = len(compare(call)[1])
    monkeypatch.setenv("WEFT_SHARED_PREFIX", "0")
    assert searching - len(compare(call)[1]) == 2 * (pages > 9)


def test_only_a_large_call_without_a_plan_has_a_launch_for_shared_prefixes(compare):
    def count(pages, planned):
        arguments, options = paged(64, 64, pages=pages), {"causal": True, "max_query_length": 1}
        plan = weft_attn.plan_attention(*arguments, **options) if planned else None
        return len(compare(functools.partial(weft_attn.paged_attention, *arguments, plan, **options))[1])

    assert [count(pages, planned=True) for pages in (512, 1024)] == [1, 2]
    assert [count(pages, planned=False) for pages in (4096, 8192)] == [4, 5]


def by_request(batch=3, tokens=1, pages=9):
    q, k_cache, v_cache, _, lengths, table = paged(batch * tokens, batch, pages=pages)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    return {"q": q.unflatten(0, (batch, tokens)), **caches, "key_lengths": lengths, "page_table": table}


@pytest.fixture
def kept_offsets(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(_offsets, "_make_offsets", functools.cache(_offsets._make_offsets))


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("max_query_length", [4, None])
def test_a_paged_q_may_come_by_request(compare, full_calls, kept_offsets, max_query_length, return_lse):
    options = {"causal": True, "max_query_length": max_query_length, "return_lse": return_lse}
    for batch, tokens, pages in itertools.product((1, 3, 4, 70), (1, 3), (9, 4096)):
        call = functools.partial(paged_attention_by_request, **by_request(batch, tokens, pages), options=options)
        compare(call)
        full_calls.clear()
        results, launched, _ = compare(call)
        assert launched and not full_calls
        assert [shape for _, shape, _ in results] == [(batch, tokens, 8, 64), (batch, tokens, 8)][: 1 + return_lse]
    assert len(eager.calls_by_request) == 16 > len(eager.packed_calls)


def test_no_call_by_request_is_taken_for_another(compare, kept_offsets, monkeypatch):
    def flatten(x, first, last):
        """It copies to where `compare` has other copies."""
        return torch.flatten(x if x.stride(0) == x.shape[1] * x.stride(1) else x.contiguous(), first, last)

    def call(q, k_cache, v_cache, key_lengths, page_table, **options):
        return paged_attention_by_request(q, k_cache, v_cache, key_lengths, page_table, options)

    monkeypatch.setattr(torch.Tensor, "flatten", flatten)
    for extra in {}, *tensor_options(6, 3, (12, 16, 2)):
        for arguments in neighbours(by_request(3, 2) | {name: extra[name] for name in extra if name != "out"}) * 2:
            if isinstance(arguments["q"], torch.Tensor) and arguments["q"].ndim == 4:  # its callers see to that
                compare(functools.partial(call, **arguments, max_query_length=2))


def test_a_prepared_call_keeps_to_its_own_plan_and_its_capacity(compare):
    plans = make_plan(), make_plan(window=(7, 0))
    for plan in plans * 2:
        assert serve(compare, plan, 100, 5)[1]
    for sizes, name in ((4001, 5), "max_tokens"), ((400, 301), "max_requests"), ((100, 5, torch.half, 21), "max_pages"):
        assert name in serve(compare, plans[0], *sizes)[0]


def test_each_prepared_call_counts_its_fallback(launches, full_calls):
    operands = dense(queries=40, dtype=torch.float32)
    for _ in range(5):
        weft_attn.attention(*operands)
    assert len(full_calls) == 1
    assert _recorder.snapshot().fallbacks == {"dtype": 5}


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize("stage", ["import", "compile"])
def test_a_hopper_kernel_that_cannot_be_built_falls_back(stage, launches, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(attention, "_failures", {})
        patch.setattr(attention, "_load", attention._load.__wrapped__)
        broken, load = failing(AttributeError("Gluon moved")), attention.importlib.import_module
        if stage == "compile":
            patch.setattr(JITFunction, "run", broken)
        else:
            patch.setattr(
                attention.importlib, "import_module", lambda name: (broken if "hopper" in name else load)(name)
            )
        weft_attn.attention(*dense(queries=40))
    assert len(launches) == 1 and _recorder.snapshot().fallbacks == {"compile_error": 1}
    assert "Gluon moved" in caplog.text


@pytest.mark.parametrize(
    ("place", "error"),
    [((Launches, "compile"), RuntimeError("launch failed")), ((JITFunction, "run"), OSError("full"))],
)
def test_any_other_error_is_raised_and_turns_no_kernel_off(place, error, launches, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(type(error), match=str(error)):
        patch.setattr(*place, failing(error))
        weft_attn.attention(*dense(queries=40))
    weft_attn.attention(*dense(queries=40))
    assert len(launches) == 1 and not _recorder.snapshot().fallbacks


def test_a_prepared_call_marks_what_it_writes(launches, full_calls):
    q, k_cache, v_cache, *_ = paged(2, 1)
    out, operands, rows = torch.empty(1, 1, 8, 64), dense(), q[:, :2]
    for step in range(1, 4):
        weft_attn.attention(*operands, out=out)
        weft_attn.write_cache(rows, rows, k_cache, v_cache, torch.zeros(2, dtype=int))
        assert out._version == step <= k_cache._version
    assert len(full_calls) == 2


def test_tangents_are_not_lost_to_a_prepared_call(launches):
    q, k, v = dense(dtype=torch.float32)
    weft_attn.attention(q, k, v)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        weft_attn.attention(forward_ad.make_dual(q, q), k, v)


def test_a_prepared_call_follows_the_settings_and_the_stream(compare, launches, full_calls, monkeypatch):
    operands = dense(queries=40)
    seen = []
    for name, value in ("WEFT_TIER", "auto"), ("WEFT_TIER", "portable"), ("WEFT_NUM_SPLITS", "3"), ("WEFT_TIER", "x"):
        monkeypatch.setenv(name, value)
        seen.append(compare(lambda: weft_attn.attention(*operands)))
    assert all(a != b for a, b in itertools.combinations(seen, 2))

    monkeypatch.setenv("WEFT_TIER", "")
    weft_attn.attention(*operands)
    full_calls.clear()
    launches.stream = 7
    weft_attn.attention(*operands)
    assert launches[-1][2] == 7 and not full_calls


def test_a_call_launches_on_its_tensors_device(monkeypatch):
    devices = [0]

    @contextlib.contextmanager
    def on_device(index):
        devices.append(index)
        yield
        devices.pop()

    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: devices[-1], raising=False)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    call = prepared.PreparedCall(torch.device("cuda:3"))
    call.launch = lambda: devices[-1]
    assert call() == 3 and devices == [0]


def test_gradients_are_not_lost_to_a_prepared_call(launches):
    q, k, v = dense()
    for enabled in False, True:
        with torch.set_grad_enabled(enabled):
            for trainable in False, False, True, True:
                assert weft_attn.attention(q, k.requires_grad_(trainable), v).requires_grad == (enabled and trainable)


def test_each_call_makes_its_own_dropout_seed(launches, full_calls):
    operands = dense()
    for options in [{"dropout_p": 0.5}, {"dropout_p": 0.5, "dropout_seed": 3}] * 3:
        weft_attn.attention(*operands, **options)
    assert len(full_calls) == len(launches) == 6


def test_calls_that_never_repeat_take_bounded_memory(launches, monkeypatch):
    monkeypatch.setattr(prepared, "_MAX_CALLS", 10)
    for step in range(25):
        weft_attn.attention(*dense(), scale=1.0 + step)
    assert len(eager.dense_calls) <= 10


def test_a_profiler_hears_of_every_launch(launches, monkeypatch):
    operands, checked, check = dense(), [], checks.check_qkv
    weft_attn.attention(*operands)
    monkeypatch.setattr(checks, "check_qkv", lambda *arguments: (checked.append(None), check(*arguments))[1])
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", print)
    weft_attn.attention(*operands)
    assert len(checked) == 1


def test_prepared_calls_keep_nothing_alive(compare):
    gc.disable()
    try:
        plan, operands = make_plan(), dense(queries=40)
        for _ in range(2):
            serve(compare, plan, 100, 5)
            out = weft_attn.attention(*operands)
        held = [weakref.ref(x) for x in (plan, plan._buffers.memory, out, *operands)]
        del plan, operands, out
        assert [reference() for reference in held] == [None] * len(held)
    finally:
        gc.enable()


@pytest.mark.parametrize("specialised", [True, False])
def test_arguments_with_equal_traits_are_alike_to_triton(specialised):
    numbers = [sign * (2**power + step) for sign in (1, -1) for power in (0, 4, 31, 40) for step in (-16, -1, 0, 1)]
    tensors = [torch.zeros(9, dtype=dtype)[first:] for dtype in (torch.int32, torch.half) for first in (0, 1, 8)]
    values, kinds = [*numbers, *tensors, None, 1.0, 16.0, True, False], {}
    for value in [*values, *((value, tl.constexpr(size)) for value in values for size in (1, 2))]:
        kind = native_specialize_impl(CUDABackend, value, False, specialised, True)
        assert kinds.setdefault(_launch._traits(value, specialised), kind) == kind, value


@pytest.mark.gpu
def test_prepared_calls_give_the_bits_of_full_calls(full_calls, monkeypatch):
    def in_full(*operands, **options):
        with unprepared():
            return weft_attn.attention(*operands, **options)

    lengths = [(1, keys) for keys in range(257, 1500, 38)] + [(200, 200)] * 3
    for queries, keys in lengths:
        operands = dense(keys, queries, device=DEVICE)
        assert torch.equal(weft_attn.attention(*operands, causal=True), in_full(*operands, causal=True))
    assert len(full_calls) <= 4

    operands, graph = dense(333, device=DEVICE), torch.cuda.CUDAGraph()
    full_calls.clear()
    with torch.cuda.graph(graph):
        out = weft_attn.attention(*operands, causal=True)
    operands[0].neg_()
    graph.replay()
    assert torch.equal(out, in_full(*operands, causal=True)) and not full_calls


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "settings", "dtype"),
    [
        ("ragged", {"dim": 128}, None),
        ("paged", {"dim": 128}, None),
        ("paged", {"dim": 128}, FP8),
        ("paged", {"heads": 16, "kv_heads": 1, "dim": 576, "value_dim": 512, "latent": True}, None),
    ],
)
def test_prepared_packed_calls_are_right(layout, settings, dtype, tier, full_calls):
    """The batches differ in their tokens and addresses, and agree in their pages and their key."""
    batches = [Batch(layout, [(1, 900), (queries, 700), (3, 70)], seed=queries, **settings) for queries in (200, 150)]
    scales = [batch.quantise(dtype, "head") if dtype else {} for batch in batches]
    plan = weft_attn.plan_attention(*batches[0].arguments, causal=True) if layout == "paged" else None
    for batch, options in zip(batches, scales, strict=True):
        full_calls.clear()
        if plan:
            plan.update(*batch.index)
        batch.check(batch.run(causal=True, **options, **({"plan": plan} if plan else {})), causal=True, **options)
    assert not full_calls


@pytest.mark.gpu
def test_prepared_cache_writes_are_right(full_calls):
    for tokens in 5, 16, 1:
        rows = torch.randn(2, tokens, 2, 64, dtype=torch.float16, device=DEVICE)
        caches = rows.new_zeros(2, 1, 16, 2, 64)
        weft_attn.write_cache(*rows, *caches, ints(range(tokens)))
        assert torch.equal(caches[:, 0, :tokens], rows) and not caches[:, 0, tokens:].any()
    assert len(full_calls) == 1


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 576), (FP8, 576), (torch.uint8, 656)])
def test_sparse_calls_of_changing_sizes(dtype, width, compare):
    """Lists are split in some of them, and first so in a later call."""
    sizes = [(3, 64, 9), (4, 2048, 50), (3, 64, 7), (3, 900, 9), (70, 2048, 9), (128, 2048, 9), (90, 2048, 9)]
    for tokens, entries, rows in sizes:
        q, cache = torch.zeros(tokens, 16, 576).half(), torch.zeros(rows, 1, width, dtype=dtype)
        pair, indices = (q[..., :512], torch.zeros(tokens, 16, 64).half()), torch.zeros(tokens, entries).int()
        options = {"k_scale": torch.ones(()) if dtype == FP8 else None, "sinks": torch.ones(16), "return_lse": True}
        compare(functools.partial(weft_attn.sparse_attention, pair, cache, None, indices, indices[:, 0], **options))
    assert len(eager.sparse_calls) == 2


@pytest.mark.parametrize(("dim", "latent", "prepared_calls"), [(64, False, 1), (64, True, 1), (20, False, 2)])
def test_a_sparse_decode_is_prepared_seldom_though_its_heads_move_apart(
    dim, latent, prepared_calls, compare, full_calls
):
    """As in transformers' cache. Triton compiles apart for a stride that 16 divides."""
    for rows in range(40, 60):
        q, k, v = (operand[0] for operand in dense(rows, dim=dim))
        compare(functools.partial(weft_attn.sparse_attention, q, k, None if latent else v, torch.zeros(1, 32).int()))
    assert len(full_calls) == prepared_calls


@pytest.mark.gpu
def test_prepared_sparse_decodes_give_the_bits_of_full_calls(full_calls):
    for rows in range(300, 305):
        operands = [operand[0] for operand in dense(rows, device=DEVICE)]
        indices = torch.randperm(rows, device=DEVICE)[None, :200]
        with unprepared():
            expected = weft_attn.sparse_attention(*operands, indices)
        assert torch.equal(weft_attn.sparse_attention(*operands, indices), expected)
    assert len(full_calls) == 1
