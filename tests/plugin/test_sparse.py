"""`sparse_attention` as a public function: its errors, its reference, `torch.compile` and its choice of kernel."""

import pytest
import torch
from batches import DEVICE, assert_accurate
from lists import Sparse

import weft_attn
from weft_attn import Chip, telemetry
from weft_attn._api import flat, ops
from weft_attn._arguments.options import Options
from weft_attn._arguments.sparse import check_sparse, split_query
from weft_attn._base import chip
from weft_attn._reference import sparse as reference
from weft_attn.kernels.runtime.launch import Launcher
from weft_attn.telemetry import _recorder


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def arguments(**changes):
    given = {"q": zeros(2, 4, 576), "k_cache": zeros(9, 1, 576), "v_cache": None}
    return given | {"indices": zeros(2, 5, dtype=torch.int32)} | changes


DS_MLA = zeros(9, 1, 656, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": (zeros(2, 4, 576),)}, "a pair of tensors"),
        ({"q": (zeros(2, 4, 512), zeros(2, 3, 64))}, r"rotary part must have shape \[2, 4, 64\]"),
        ({"q": (zeros(2, 4, 512), None, None)}, "got 3 parts"),
        ({"q": zeros(2, 4, 576, dtype=torch.int8)}, "q must have dtype"),
        ({"k_cache": zeros(9, 576)}, r"\[rows, kv_heads, dim\]"),
        ({"k_cache": zeros(9, 1, 512)}, "same head size; got 576 and 512"),
        ({"k_cache": zeros(9, 3, 576)}, "must be a multiple of the 3 heads"),
        ({"k_cache": zeros(9, 1, 576, dtype=torch.float32)}, "k_cache must have dtype"),
        ({"k_cache": zeros(9, 1, 576, dtype=torch.uint8)}, r"fp8_ds_mla, which has shape \[rows, 1, 656\]"),
        ({"k_cache": DS_MLA, "q": zeros(2, 4, 128)}, "needs q of 512 or 576 columns"),
        ({"k_cache": DS_MLA, "k_scale": 2.0}, "holds its own values and scales"),
        ({"k_cache": zeros(9, 1, 657, dtype=torch.uint8)[..., 1:]}, "aligned to 4 bytes"),
        ({"v_cache": zeros(8, 1, 512)}, r"v_cache must have shape \[9, 1, 512\]"),
        ({"indices": zeros(2, 5)}, "indices must have dtype"),
        ({"indices": zeros(3, 5, dtype=torch.int32)}, r"indices must have shape \[2, 5\]"),
        ({"indices": zeros(2, 1, dtype=torch.int32).expand(2, 2**24 + 1)}, "above the limit of 16777216"),
        ({"counts": zeros(3, dtype=torch.int32)}, r"counts must have shape \[2\]"),
        ({"counts": zeros(2, dtype=torch.int32) + 6}, "between 0 and the width, 5"),
        ({"sinks": zeros(3)}, r"sinks must have shape \[4\]"),
        ({"out": zeros(2, 4, 576)}, r"out must have shape \[2, 4, 512\]"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        weft_attn.sparse_attention(**arguments(**changes))


def test_out_may_not_overlap_the_rotary_part():
    out = zeros(2, 4, 512)
    with pytest.raises(ValueError, match="out overlaps q's rotary part"):
        weft_attn.sparse_attention(**arguments(q=(zeros(2, 4, 512), out[..., :64]), out=out))


@pytest.mark.parametrize(("tokens", "width", "rows"), [(0, 5, 9), (2, 0, 9), (2, 5, 0)])
def test_no_tokens_no_entries_or_no_rows(tokens, width, rows):
    tensors = zeros(tokens, 2, 16), zeros(rows, 1, 16), None, zeros(tokens, width, dtype=torch.int32)
    out, lse = weft_attn.sparse_attention(*tensors, return_lse=True)
    assert out.shape == (tokens, 2, 16) and not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("cache", ["plain", "fp8", "ds_mla"])
def test_the_reference_agrees_with_the_textbook(cache):
    batch, sinks = Sparse([40, 0, 7], cache=cache, holes=0.2, has_counts=True, q_split=512), zeros(4) + 2
    (q, q_rotary), scales = split_query(batch.arguments[0]), batch.scales | {"v_scale": batch.scales.get("k_scale")}
    tensors, _, options = check_sparse(q, *batch.arguments[1:], q_rotary, scales | {"sinks": sinks})
    torch.testing.assert_close(
        reference.sparse_attention(*tensors, options, torch.float64), batch.reference(torch.float64, sinks=sinks)
    )


def test_a_scale_for_each_row():
    batch, scale = Sparse([40, 7], dim=32, cache="fp8"), torch.rand(300, 1, device=DEVICE) + 0.5
    batch.real, batch.scales = batch.real * scale[..., None], {"k_scale": batch.scales["k_scale"] * scale}
    assert_accurate(batch.run(), batch.reference(torch.float64), batch.reference(batch.dtype))


@pytest.mark.parametrize("cache", ["fp8", "ds_mla"])
def test_one_graph_gives_the_same_bits(cache):
    batch = Sparse([9, 3], 2, cache=cache, has_counts=True, q_split=512)

    def call(*arguments):
        return weft_attn.sparse_attention(*arguments, **batch.scales, scale=0.1, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(*batch.arguments), call(*batch.arguments)))


def test_opcheck():
    tensors = zeros(2, 2, 16), zeros(9, 1, 16), None, zeros(2, 5, dtype=torch.int32), None, None
    assert set(torch.library.opcheck(ops.sparse_attention, (*tensors, *flat.flatten(Options()))).values()) == {
        "SUCCESS"
    }


def test_backward_raises():
    q = zeros(2, 2, 8), zeros(2, 2, 8).requires_grad_()
    out = weft_attn.sparse_attention(q, zeros(9, 1, 16), None, zeros(2, 5, dtype=torch.int32))
    with pytest.raises(NotImplementedError, match="only attention and ragged_attention have a backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"k_cache": DS_MLA, "q": (zeros(2, 4, 512), zeros(2, 4, 0))}, None),
        ({"k_cache": zeros(9, 1, 576, dtype=torch.int8)}, "sparse_dtype"),
        ({"k_cache": zeros(9, 1, 320), "q": zeros(2, 4, 320)}, "sparse_head_size"),
        ({"v_cache": zeros(9, 1, 512)}, "sparse_layout"),
        ({"q": (zeros(2, 4, 448), zeros(2, 4, 128))}, "sparse_layout"),
        ({"k_cache": zeros(9, 1, 580)[..., :576]}, "sparse_layout"),
        ({"scale": -1.0}, "sparse_options"),
    ],
)
def test_the_hopper_kernel_runs_or_the_fallback_is_counted(changes, reason, monkeypatch):
    launched = []
    monkeypatch.setattr(chip, "_describe", lambda device: Chip("cuda", 90, 132, 232448))
    monkeypatch.setattr(Launcher, "__call__", lambda self, *_, **__: launched.append(self._kernel.__name__))
    monkeypatch.setattr(_recorder, "_fallbacks", _recorder.Counter())
    weft_attn.sparse_attention(**arguments(**changes))
    assert launched == ["_attend_lists" if reason else "_gather_latent"]
    assert telemetry.snapshot().fallbacks == ({reason: 1} if reason else {})
