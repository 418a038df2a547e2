"""The 4-bit suite's bytes and peers. vLLM's Triton kernels run for real, and FlashInfer's only on a GPU."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from batches import DEVICE

from weft_attn.integrations.cli._bench import implementations, peer_formats, quantized_implementations, suites
from weft_attn.integrations.cli._bench.batch import Unsupported
from weft_attn.integrations.cli._bench.quantized import INT4, NVFP4, TURBOQUANT, QuantizedBatch, QuantizedWorkload
from weft_attn.integrations.cli._bench.reference import every_token
from weft_attn.integrations.cli._bench.timing import CAREFUL

from ..vllm import conftest  # noqa: F401  # gives vLLM a platform in this process

SMALL = QuantizedWorkload([(1, 20), (1, 9)], 2, 2, 64, 64, dtype=torch.float16, page_size=16)


def test_the_published_workloads_count_codes_and_scales_and_read_past_the_l2_cache():
    keys = {"decode 1x32k": 32 * 1024, "decode 64x8k": 512 * 1024}
    sizes = {"int4": 136, "turboquant": 134, "nvfp4": 144}
    expected = {f"{name} {row}": 8 * count * size for name, size in sizes.items() for row, count in keys.items()}
    expected["int4 prefill chunk 2k of 32k"] = expected["int4 decode 1x32k"]
    assert {name: work.bytes for name, work in suites.FOUR_BIT.items()} == expected
    assert all(CAREFUL.layers(work) * work.bytes > 400e6 for work in suites.FOUR_BIT.values() if work.max_queries == 1)


@pytest.mark.parametrize(
    ("peer", "changes"),
    [
        ("weft", {"kv_dtype": NVFP4}),
        ("triton", {"kv_dtype": INT4}),
        ("triton", {"kv_dtype": INT4, "lengths": [(6, 20)]}),
        ("turboquant", {"kv_dtype": TURBOQUANT, "lengths": [(1, 20)]}),
        pytest.param(
            "flashinfer",
            {"kv_dtype": NVFP4, "head_dim": 128, "value_dim": 128, "dtype": torch.bfloat16},
            marks=pytest.mark.hopper,
        ),
    ],
)
def test_every_layer_holds_the_keys_and_values_that_were_given(peer, changes):
    batch, (present, absent) = (
        QuantizedBatch(replace(SMALL, **changes), 2, DEVICE),
        implementations.load([peer], "4bit"),
    )
    if absent:
        pytest.skip(absent[peer])
    calls = list(present[peer](batch))
    assert calls
    for call in calls:
        for held, given in zip(call.held, batch.caches[0], strict=True):
            assert 0.05 < (held - given).norm() / given.float().norm() < 0.13
        assert every_token(batch, call).error(call(1)).relative < 0.01


@pytest.mark.skipif(not (find_spec("vllm") and find_spec("flashinfer")), reason="needs vLLM and FlashInfer")
@pytest.mark.parametrize("order", ["NHD", "HND"])
def test_flashinfer_gets_the_views_that_vllm_gives_it(order):
    from vllm.v1.attention.backends.flashinfer import _nvfp4_kv_views

    cache = torch.zeros(3, 16, 2, 144, dtype=torch.uint8)
    slots = cache.view(3, 16, 4, 72).transpose(1, 2) if order == "NHD" else cache.view(3, 4, 16, 72)
    *expected, their_order = _nvfp4_kv_views(slots, 2, 128)

    def describe(pairs):
        return [(view.data_ptr(), view.shape, view.stride(), view.dtype) for pair in pairs for view in pair]

    assert (describe(quantized_implementations.nvfp4_views(cache, order)), order) == (describe(expected), their_order)


def test_nvfp4_has_the_even_value_in_the_low_nibble_and_a_scale_for_each_16():
    codes = torch.tensor([0x71, 0xF9, *[0] * 6, 0x35, *[0] * 7], dtype=torch.uint8)
    values = peer_formats.nvfp4(codes, torch.tensor([1, 0.25]).to(torch.float8_e4m3fn))
    assert values[:4].tolist() + values[16:18].tolist() == [0.5, 6, -0.5, -6, 0.75, 0.375]


@pytest.mark.parametrize(
    ("peer", "changes", "reason"),
    [
        ("triton", {"kv_dtype": NVFP4}, "but int4_per_token_head"),
        ("turboquant", {"kv_dtype": INT4}, "but turboquant_4bit_nc"),
        ("flashinfer", {"kv_dtype": INT4}, "but nvfp4"),
        ("turboquant", {"kv_dtype": TURBOQUANT, "lengths": [(2, 9)]}, "decodes only"),
        ("flashinfer", {"kv_dtype": NVFP4, "lengths": [(2, 9)]}, "decodes only"),
    ],
)
def test_a_peer_skips_what_it_cannot_take(peer, changes, reason):
    with pytest.raises(Unsupported, match=reason):
        next(getattr(quantized_implementations, peer)([None] * 3, QuantizedBatch(replace(SMALL, **changes), 1, "cpu")))
