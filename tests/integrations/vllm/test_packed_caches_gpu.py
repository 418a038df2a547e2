"""4-bit caches beside the built-in backends' own kernels, and in whole engines (`-m engines`). `-s` shows figures."""

import itertools
import math

import pytest
import torch

pytest.importorskip("vllm")

from vllm.utils.flashinfer import has_flashinfer

import weft_attn

from .built_in_formats import BUILT_IN, NVFP4, PAGE, assert_holds_the_same, quantised_llama, varied_rows
from .packed_runner import PackedRunner, write_in_order
from .runner import DECODE, DEVICE, MIXED, TOKENS, assert_textbook
from .test_caches import make_cached_layer
from .test_engines_gpu import GROUPED, NEW_TOKENS, NGRAM, PROMPTS, small

pytestmark = pytest.mark.gpu

INT4, TURBOQUANT = "int4_per_token_head", "turboquant_4bit_nc"
HEADS, KV_HEADS, DIM = 8, 2, 128
SCALES = {"k_scale": 0.3137, "v_scale": 0.0213}  # under which no 16-bit value lies midway between two levels
BATCHES = {"decode": [(1, 2048), (1, 777), (1, 17), (1, 1500)], "prefill chunk": [(256, 1300)]}  # (new, all) tokens


class FlashInferNVFP4(NVFP4):
    def write(self, k, v, slots):
        from flashinfer import nvfp4_quantize_append_paged_kv_cache_with_slot_mapping as append

        parts = [part.contiguous() for part in self.cache.split([self.dim // 2, self.dim // 16] * 2, dim=-1)]
        scales = tuple(part.view(torch.float8_e4m3fn) for part in parts[1::2])
        append(k, v, slots, tuple(parts[::2]), scales, *self.layer_scales)
        self.cache = torch.cat(parts, dim=-1)


@pytest.mark.parametrize("name", BUILT_IN)
def test_we_write_what_the_built_in_backend_writes(name):
    """TRITON_ATTN rounds its rotated values to bfloat16 several times over, which moves its steps and some codes."""
    k, v = varied_rows(1000, KV_HEADS, DIM, torch.bfloat16, DEVICE)
    scales = SCALES if name == "nvfp4" else {}
    allowed = {"rounding": 2**-6, "ties": 0.03} if name == INT4 else {"rounding": 2**-10, "ties": 1e-3}
    assert_holds_the_same(BUILT_IN[name](k, v, **scales), write_in_order(name, k, v, **scales)[1], (k, v), **allowed)


@pytest.mark.parametrize(("scales", "ties"), [(SCALES, 1e-3), ({"k_scale": 1.0, "v_scale": 2**-6}, 0.03)])
def test_we_write_what_flashinfer_writes(scales, ties):
    """Under a power of two, 16-bit values make exact ties, which its approximate division may break either way."""
    if not has_flashinfer():
        pytest.skip("needs FlashInfer, with nvcc and ninja to build its writer")
    k, v = varied_rows(1000, KV_HEADS, DIM, torch.bfloat16, DEVICE)
    theirs, modelled = FlashInferNVFP4(k, v, **scales), NVFP4(k, v, **scales)
    for held in write_in_order("nvfp4", k, v, **scales)[1], (modelled.k, modelled.v):
        assert_holds_the_same(theirs, held, (k, v), rounding=2**-10, ties=ties)


def exact_attention(q, held, shapes, starts):
    """Causal, in float64. Request b's keys begin at token `starts[b]`."""
    exact = []
    for rows, (new, total), start in zip(q.double().split([new for new, _ in shapes]), shapes, starts, strict=False):
        k, v = (side[start : start + total].repeat_interleave(HEADS // KV_HEADS, dim=1) for side in held)
        hidden = torch.ones(new, total, dtype=torch.bool, device=DEVICE).triu(total - new + 1)
        weights = (torch.einsum("qhd,khd->hqk", rows, k) * DIM**-0.5).masked_fill(hidden, -math.inf).softmax(-1)
        exact.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(exact)


def relative_error(out, exact):
    return float(((out - exact).norm(dim=-1) / exact.norm(dim=-1)).mean())


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", [INT4, TURBOQUANT, "turboquant_k8v4"])
def test_our_error_is_no_more_than_the_built_in_kernels(name, batch):
    """Each is held to float64 attention over what its own cache holds."""
    torch.manual_seed(0)
    shapes = BATCHES[batch]
    width = max(math.ceil(total / PAGE) for _, total in shapes)
    offsets = torch.tensor([0, *itertools.accumulate(new for new, _ in shapes)], dtype=torch.int32, device=DEVICE)
    lengths = torch.tensor([total for _, total in shapes], dtype=torch.int32, device=DEVICE)
    table = torch.arange(len(shapes) * width, dtype=torch.int32, device=DEVICE).view(-1, width)
    q = torch.randn(int(offsets[-1]), HEADS, DIM, dtype=torch.bfloat16, device=DEVICE)
    k, v = torch.randn(2, table.numel() * PAGE, KV_HEADS, DIM, dtype=torch.bfloat16, device=DEVICE)

    (caches, held), built_in, starts = write_in_order(name, k, v), BUILT_IN[name](k, v), (table[:, 0] * PAGE).tolist()
    out = weft_attn.paged_attention(q, *caches, offsets, lengths, table, causal=True, kv_dtype=name)
    ours = relative_error(out, exact_attention(q, held, shapes, starts))
    out = built_in.attend(q, offsets, lengths, table, DIM**-0.5)
    exact = exact_attention(q, (built_in.k, built_in.v), shapes, starts)
    theirs, least = relative_error(out, exact), relative_error(exact.to(q.dtype), exact)
    print(f"\n{name}, {batch}: error: WEFT {ours:.6f}, built-in {theirs:.6f}, rounding alone {least:.6f}", end="")
    assert theirs < 0.02, "the yardstick itself is off"
    assert ours <= 1.05 * theirs  # the two outputs' own rounding to bfloat16 differs by chance


@pytest.mark.parametrize("name", [INT4, TURBOQUANT, "nvfp4"])
def test_one_graph_replays_any_batch(config, monkeypatch, name):
    monkeypatch.setenv("WEFT_CHECK", "0")  # checks wait for the GPU
    layer = make_cached_layer(config, name, dtype=torch.bfloat16, heads=(HEADS, KV_HEADS, DIM))
    runner = PackedRunner(config, layer, warm_up=True)
    metadata, static, graph = runner.capture(TOKENS), runner.prepare(DECODE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = runner.forward(layer, static, metadata)
    for shapes in MIXED, DECODE:
        batch = runner.prepare(shapes)
        for buffer, values in zip(static.inputs, batch.inputs, strict=True):
            buffer.copy_(values)
        runner.builder.build(0, batch.common)
        graph.replay()
        assert not assert_textbook(output, layer, batch.requests).any()


@pytest.mark.engines
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "layers", "packed", "arguments"),
    [
        pytest.param(INT4, 2, [0, 1], {"speculative_config": NGRAM}, id="int4"),
        pytest.param(TURBOQUANT, 5, [2], {}, id="turboquant"),  # vLLM keeps two layers at each end in 16 bits
        pytest.param("nvfp4", 2, [0, 1], {}, id="nvfp4"),
    ],
)
def test_an_engine_loses_only_what_the_format_does(start_engines, make_llama, name, layers, packed, arguments):
    """The yardstick is transformers in float32, over keys and values as the built-in backend's cache holds them."""
    model = make_llama(torch.bfloat16, **GROUPED | {"num_hidden_layers": layers})
    engine = small(model, kv_cache_dtype=name, **arguments)
    result = start_engines(WEFT_CHECK="0").run(engine, "generate", PROMPTS, NEW_TOKENS)
    assert "Graph capturing finished" in result.log
    assert f"{layers} on the Hopper kernel for prefill" in result.log

    texts = [request["tokens"] for request in result.output]
    weft = torch.cat([torch.tensor(request["logprobs"]) for request in result.output])
    model.model.cuda()
    exact = torch.cat([model.score(text) for text in texts])
    with quantised_llama(name, packed):
        quantised = torch.cat([model.score(text) for text in texts])
    decoded = torch.cat([torch.arange(1, len(text)) > len(text) - NEW_TOKENS for text in texts])
    pairs = (weft, exact), (quantised, exact), (weft, quantised)
    for phase, rows in {"prefill": ~decoded, "decode": decoded}.items():
        error, loss, gap = (float((a - b)[rows].abs().mean()) for a, b in pairs)
        print(f"\n{phase}: mean error: WEFT {error:.4f}, the format's own {loss:.4f}; between them {gap:.4f}", end="")
        assert loss < 0.5 * exact.std(), "the yardstick itself is off"
        assert error <= 1.25 * loss
        assert gap <= 0.75 * loss  # it would be 1 if Weft quantised nothing, and 1.4 if it rounded to other levels
