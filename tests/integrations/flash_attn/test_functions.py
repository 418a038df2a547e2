"""The functions without a cache."""

import pytest
import torch
from batches import assert_accurate

import weft_attn
from weft_attn.integrations import flash_attn as v2
from weft_attn.integrations import flash_attn_interface as v3

from .forms import VERSIONS, Cache, dense, ints, pack, stack, tokens_first, varlen
from .textbook import Request, assert_textbook, attend_all, draw

pytestmark = pytest.mark.usefixtures("no_interpreter")

FP8 = torch.float8_e4m3fn
RAGGED = [(5, 9), (0, 4), (7, 3), (1, 20), (2, 0)]
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
SHARED = [
    {},
    {"causal": True, "softmax_scale": 0.4, "s_aux": SLOPES},
    {"window_size": (2, -1), "softcap": 1.5},
    {"window_size": [-1, 1]},
    {"window_size": (3, 2), "causal": True},
]
CASES = [
    *((version, arguments) for version in VERSIONS for arguments in SHARED),
    (2, {"alibi_slopes": SLOPES}),
    (3, {"attention_chunk": 4}),
    (3, {"attention_chunk": 4, "causal": True, "window_size": (2, -1)}),
]


@pytest.mark.parametrize(("version", "arguments"), CASES)
@pytest.mark.parametrize(("form", "lengths"), [(dense, [(5, 11)] * 2), (dense, [(6, 3)]), (varlen, RAGGED)])
def test_results(form, lengths, version, arguments):
    requests = draw(lengths)
    assert_textbook(form(version, requests, **arguments), requests, **arguments)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_output_alone_is_the_default_and_settings_of_speed_do_not_change_it(version):
    module, requests = VERSIONS[version], draw([(5, 9)] * 2)
    settings = {"deterministic": True} | ({"pack_gqa": True, "sm_margin": 8} if version == 3 else {})
    out, _ = dense(version, requests)
    torch.testing.assert_close(module.flash_attn_func(*stack(requests), **settings).flatten(0, 1), out)
    torch.testing.assert_close(module.flash_attn_varlen_func(*pack(requests), **settings), varlen(version, requests)[0])


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("form", "lengths"), [(dense, [(5, 11)] * 2), (varlen, [(5, 9), (3, 3), (1, 20)])])
def test_gradients(form, lengths, version):
    arguments = {"causal": True, "softcap": 3.0} | (
        {"alibi_slopes": SLOPES} if version == 2 else {"attention_chunk": 4}
    )
    requests = [Request(*(x.requires_grad_() for x in request)) for request in draw(lengths)]
    leaves, (out, _) = [x for request in requests for x in request], form(version, requests, **arguments)
    upstream = torch.randn_like(out)
    exact, plain = (attend_all(requests, dtype, **arguments)[0] for dtype in (torch.float64, out.dtype))
    got, exact, plain = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(x, leaves, upstream.to(x))]).double()
        for x in (out, exact, plain)
    )
    assert (got - exact).abs().max() <= 2 * (plain - exact).abs().max()


def test_version_2s_packed_forms_give_the_same_results_and_gradients():
    requests, options = draw([(6, 6)] * 2, kv_heads=4), (0.0, 0.3, True, (3, 0), 2.0, SLOPES, False, True)
    qkv = torch.stack(stack(requests), 2).requires_grad_()
    rows, (*_, offsets, _, longest, _) = qkv.flatten(0, 1), pack(requests)
    layout = offsets, offsets, longest, longest

    def with_gradient(out, lse, _):
        return out, lse, *torch.autograd.grad(out.square().sum(), qkv, retain_graph=True)

    want = with_gradient(*v2.flash_attn_func(*qkv.unbind(2), *options))
    torch.testing.assert_close(with_gradient(*v2.flash_attn_qkvpacked_func(qkv, *options)), want)
    torch.testing.assert_close(with_gradient(*v2.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options)), want)
    want = with_gradient(*v2.flash_attn_varlen_func(*rows.unbind(1), *layout, *options))
    for results in (
        v2.flash_attn_varlen_qkvpacked_func(rows, offsets, longest, *options),
        v2.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], *layout, *options),
    ):
        torch.testing.assert_close(with_gradient(*results), want)


@pytest.mark.parametrize(("kv_heads", "join", "num_heads_q"), [(4, torch.stack, None), (2, torch.cat, 4)])
def test_version_3s_packed_forms(kv_heads, join, num_heads_q):
    requests = draw([(9, 9)] * 2, kv_heads=kv_heads)
    arguments = {"softmax_scale": 0.3, "causal": True, "window_size": (3, 0), "attention_chunk": 6, "softcap": 2.0}
    qkv = join(stack(requests), 2)
    results = v3.flash_attn_qkvpacked_func(qkv, num_heads_q=num_heads_q, return_attn_probs=True, **arguments)
    assert_textbook(tokens_first(3, *results), requests, **arguments)


def test_dropout_follows_torchs_generator():
    operands = stack(draw([(8, 8)]))

    def seeded(function, **arguments):
        torch.manual_seed(1)
        return function(*operands, **arguments)

    dropped = seeded(v2.flash_attn_func, dropout_p=0.5)
    assert torch.equal(dropped, seeded(weft_attn.attention, dropout_p=0.5))
    assert not torch.equal(dropped, seeded(v2.flash_attn_func))


def test_version_2s_varlen_reads_pages():
    requests = draw([(5, 19), (1, 33)])
    (q, _, _, *layout), cache = pack(requests), Cache(requests, page_size=16)
    results = v2.flash_attn_varlen_func(
        q, cache.k, cache.v, *layout, causal=True, return_attn_probs=True, block_table=cache.table
    )
    assert_textbook(tokens_first(2, *results), requests, causal=True)


@pytest.mark.parametrize("arguments", [{"causal": True}, {"attention_chunk": 3}])
def test_seqused_leaves_out_padding(arguments):
    padded, used = draw([(20, 9), (4, 12)]), [(3, 7), (4, 5)]
    queries, keys = map(ints, zip(*used, strict=True))
    q, k, v, *offsets, _, _ = pack(padded)
    results = v3.flash_attn_varlen_func(q, k, v, *offsets, 4, 7, queries, keys, return_attn_probs=True, **arguments)
    requests = [Request(q[:n], k[:m], v[:m]) for (q, k, v), (n, m) in zip(padded, used, strict=True)]
    assert_textbook([x[[0, 1, 2, 20, 21, 22, 23]] for x in tokens_first(3, *results)], requests, **arguments)


@pytest.mark.parametrize("given", ["q", "v", "qkv"])
@pytest.mark.parametrize(("form", "rows"), [(dense, 1), (dense, 2), (varlen, 1), (varlen, 2), (Cache, 1)])
def test_fp8_descales_go_by_request_and_kv_head(form, rows, given):
    stored = draw([(3, 9)] * 2, dtype=FP8)
    descales = {name: (0.5 + torch.rand(rows, 2)).expand(2, 2) for name in given}
    arguments = {f"{name}_descale": descale for name, descale in descales.items()}
    if form is Cache:
        results = v3.flash_attn_with_kvcache(
            *stack(stored), cache_seqlens=ints([9, 9]), return_softmax_lse=True, **arguments
        )
        out, lse = tokens_first(3, *results)
    else:
        out, lse = form(3, stored, **arguments)

    def real(name, x, request):
        descale = descales[name][request] if name in descales else torch.ones(2)
        return x.double() * descale.repeat_interleave(x.shape[1] // 2)[:, None]

    assert out.dtype == torch.bfloat16
    assert_textbook((out, lse), [Request(*map(real, "qkv", each, [b] * 3)) for b, each in enumerate(stored)])


def test_combine():
    requests = draw([(3, 12)] * 2)
    q, k, v = stack(requests)
    parts = [v3.flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True) for s in (slice(5), slice(5, 12))]
    outputs, lses = (torch.stack(tensors).float() for tensors in zip(*parts, strict=True))
    out, lse = v3.flash_attn_combine(outputs, lses.mT, out_dtype=torch.float16)
    exact, plain = (attend_all(requests, dtype) for dtype in (torch.float64, torch.float16))
    assert_accurate((out.flatten(0, 1), lse.flatten(0, 1)), exact, plain)
    assert v3.flash_attn_combine(outputs, lses.mT)[0].dtype == torch.float32
    assert v3.flash_attn_combine(outputs, lses.mT, out)[0] is out


@pytest.mark.parametrize(
    ("max_seqlen_q", "num_splits", "options"),
    [
        (1, 1, {"max_query_length": 1}),
        (3, 0, {"max_query_length": 4}),
        (17, 2, {"num_splits": 2}),
        (torch.tensor(1), 1, {}),
    ],
)
def test_weft_is_given_only_the_options_that_matter(max_seqlen_q, num_splits, options, monkeypatch):
    """Others would cost host time, a prepared call for each longest request, or the splits that Weft would choose."""
    monkeypatch.setattr(weft_attn, "ragged_attention", lambda *_, **given: given)
    *tensors, _, longest = pack(draw([(1, 5)]))
    assert v3.flash_attn_varlen_func(*tensors, max_seqlen_q, longest, num_splits=num_splits) == options


def test_what_cannot_be_honoured_is_refused_by_name():
    requests = draw([(3, 5)] * 2)
    (q, k, v), packed, ones = stack(requests), pack(requests), torch.ones(2, 2)
    fp8, partial = [x.to(FP8) for x in (q, k, v)], q[None].float()
    for error, message, call in [
        (NotImplementedError, "qv is not", lambda: v3.flash_attn_func(q, k, v, qv=q)),
        (NotImplementedError, "return_attn_probs", lambda: v2.flash_attn_func(q, k, v, 0.1, return_attn_probs=True)),
        (NotImplementedError, "k_descale cannot vary", lambda: v3.flash_attn_with_kvcache(*fp8, k_descale=ones)),
        (TypeError, "no 8-bit q: use .*flash_attn_interface", lambda: v2.flash_attn_func(*fp8)),
        (TypeError, "no 8-bit q: use .*flash_attn_interface", lambda: v2.flash_attn_with_kvcache(*fp8)),
        (ValueError, "v_descale is for 8-bit", lambda: v3.flash_attn_func(q, k, v, v_descale=ones)),
        (ValueError, r"q_descale must have shape \[2, 2\]", lambda: v3.flash_attn_func(*fp8, q_descale=ones[:1])),
        (TypeError, "window_size", lambda: v2.flash_attn_func(q, k, v, window_size=4)),
        (TypeError, "window_size", lambda: v2.flash_attn_func(q, k, v, window_size=(None, 0))),
        (ValueError, "attention_chunk", lambda: v3.flash_attn_func(q, k, v, attention_chunk=-4)),
        (TypeError, "cu_seqlens_k must be a", lambda: v3.flash_attn_varlen_func(*packed[:4], None, 3, 5)),
        (
            ValueError,
            "FlashAttention's cu_seqlens_k",
            lambda: v2.flash_attn_varlen_func(*packed[:4], ints([0, 5]), 3, 5),
        ),
        (TypeError, "FlashAttention's seqused_k", lambda: v3.flash_attn_varlen_func(*packed, seqused_k=ones[0])),
        (ValueError, r"kv must have shape \[batch, tokens, 2,", lambda: v2.flash_attn_kvpacked_func(q, k[:, :, None])),
        (ValueError, "without num_heads_q", lambda: v3.flash_attn_qkvpacked_func(q)),
        (ValueError, "num_heads_q is 3", lambda: v3.flash_attn_qkvpacked_func(q, num_heads_q=3)),
        (TypeError, "out_dtype", lambda: v3.flash_attn_combine(partial, partial[..., 0], q, torch.float32)),
    ]:
        with pytest.raises(error, match=message):
            call()
