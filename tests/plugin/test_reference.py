"""The reference against PyTorch's own attention, and as the path of CPU tensors."""

import math

import pytest
import torch
from batches import DEVICE, Batch, ints, launches
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import weft_attn
from weft_attn._api import eager
from weft_attn._arguments.options import Options
from weft_attn._reference import attention as reference


@pytest.mark.parametrize("queries", [5, 600])
def test_agrees_with_sdpa(queries):
    batch = Batch("dense", [(queries, 700)] * 2, dim=8, value_dim=4, dtype=torch.float64)
    bias = torch.randn(2, 4, queries, 700, device=DEVICE)
    band = torch.ones(queries, 700, dtype=torch.bool, device=DEVICE).tril(700 - queries).triu(650 - queries)
    operands = (x.transpose(1, 2) for x in batch.arguments)
    expected = scaled_dot_product_attention(*operands, bias.double().masked_fill(~band, -math.inf), enable_gqa=True)
    out, _ = batch.reference(causal=True, window=(50, None), bias=bias)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_softcap_comes_before_the_bias_and_the_sink_is_not_capped():
    batch = Batch("dense", [(1, 1)], 1, 1, 1)
    batch.q[:], batch.k[:], batch.v[:] = 100, 100, 1
    out, lse = batch.reference(softcap=2.0, bias=torch.tensor(3.0, device=DEVICE), sinks=batch.q.new_tensor([5.0]))
    assert (out.item(), lse.item()) == pytest.approx((0.5, 5 + math.log(2)))


@pytest.fixture
def _as_on_a_cpu(monkeypatch):
    monkeypatch.setattr(eager, "chip_for", lambda *_: None)


@pytest.mark.usefixtures("_as_on_a_cpu")
def test_it_serves_every_call_and_the_metrics_say_so():
    before = launches("reference", "pytorch")
    for layout in "dense", "ragged", "paged":
        batch = Batch(layout, [(3, 20)] * 2, dtype=torch.bfloat16)
        batch.check(causal=True, out_dtype=torch.int8, out_scale=0.02, **batch.quantise(torch.float8_e4m3fn, "token"))

    rows, cache = torch.full((2, 1, 4), 6.0, device=DEVICE), torch.zeros(1, 2, 1, 4, dtype=torch.int8, device=DEVICE)
    scales = torch.zeros(1, 2, 1, device=DEVICE)
    weft_attn.write_cache(rows, rows, cache, cache.clone(), ints([-1, 1]), scales, 2.0)
    assert cache[0, :, 0, 0].tolist() == [0, 127]
    assert scales.flatten().tolist() == pytest.approx([0, 6 / 127])

    outputs = torch.tensor([1.0, 3.0], device=DEVICE).view(2, 1, 1, 1, 1).expand(2, 2, 3, 1, 1)
    out, lse = weft_attn.combine(outputs, torch.zeros(2, 2, 3, 1, device=DEVICE), input_row_offsets=ints([0, 1, 4]))
    assert out.flatten().tolist() == [2] * 4
    assert lse.flatten().tolist() == pytest.approx([math.log(2)] * 4)
    assert launches("reference", "pytorch") == before + 5


def test_dropout_keeps_its_share_independently():
    kept = weft_attn.dropout_mask(0, 0.25, (4, 4, 256, 256)).float()
    other_seed = weft_attn.dropout_mask(2**32, 0.25, (4, 4, 256, 256)).float()
    assert kept.mean() == pytest.approx(0.75, abs=0.002)
    for neighbour in *(kept.roll(1, axis) for axis in range(4)), other_seed:
        assert (kept * neighbour).mean() == pytest.approx(0.75**2, abs=0.003)


def test_layout_converters():
    assert weft_attn.pack_mask(torch.arange(34) % 31 == 0).tolist() == [1 - 2**31, 0]
    interleaved = torch.randint(-128, 128, (3, 4, 2, 5, 32), dtype=torch.int8)
    qkv = weft_attn.from_interleaved(interleaved)
    assert qkv.shape == (3, 5, 4, 64)
    assert torch.equal(qkv[2, 3, 1, 32:], interleaved[2, 1, 1, 3])
    assert torch.equal(weft_attn.to_interleaved(qkv), interleaved)


def test_what_nothing_sees_spoils_no_gradient():
    batch, real = Batch("dense", [(8, 8)], dtype=torch.float32), torch.arange(8, device=DEVICE) < 5
    for x in batch.arguments:
        x[:, 5:] = math.nan
    batch.q, batch.k, batch.v = (x.clone().requires_grad_() for x in batch.arguments)
    found = torch.autograd.grad(batch.reference(mask=real & real[:, None], softcap=9.0)[0].sum(), batch.arguments)
    want = torch.autograd.grad(
        reference.attention(*(x[:, :5] for x in batch.arguments), Options(softcap=9.0), torch.float64)[0].sum(),
        batch.arguments,
    )
    torch.testing.assert_close(found, want)


@pytest.mark.parametrize("layout", ["dense", "ragged"])
def test_the_backward_pass_makes_tensors_in_proportion_to_the_batch(layout):
    class Elements(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.count += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    def elements(requests):
        batch = Batch(layout, [(8, 8)] * requests)
        batch.q, batch.k, batch.v = (x.clone().requires_grad_() for x in (batch.q, batch.k, batch.v))
        out, _ = batch.reference(bias=torch.zeros(requests, 4, 8, 8, device=DEVICE, requires_grad=True))
        with Elements() as made:
            out.sum().backward()
        return made.count

    assert elements(32) <= 8.1 * elements(4)
