"""Stands in for vLLM's model runner around real layers and builders, and checks them against the textbook's formula."""

import functools
import json
import math
import sys
import types
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import vllm
from packaging.version import Version
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
    get_kv_quant_mode,
)

from weft_attn.integrations.vllm import _registration, _startup
from weft_attn.integrations.vllm._planning.warm_up import _cold
from weft_attn.kernels.runtime import launch as _launch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADS, KV_HEADS, DIM, SCALE = 4, 2, 32, 0.3
REQUESTS, TOKENS, PAGE, LONGEST = 6, 64, 16, 96
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
ELEMENTS = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_per_token_head": torch.float8_e4m3fn,
    "int8_per_token_head": torch.int8,
}

# (new tokens, all tokens) of each request
MIXED = [(1, 70), (3, 33), (20, 52), (17, 17)]
DECODE = [(1, 81), (1, 1), (1, 16)]


@functools.cache
def hopper_platform():
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE.type == "cpu":  # the module loads vLLM's CUDA operators, which choosing a backend does not need
            patch.setitem(sys.modules, "vllm._C_stable_libtorch", types.ModuleType("operators"))
        from vllm.platforms.cuda import CudaPlatformBase

    class Hopper(CudaPlatformBase):
        get_device_capability = classmethod(lambda cls: DeviceCapability(9, 0))

    return Hopper


@contextmanager
def configured(folder, model=LLAMA, dtype="float16"):
    """vLLM's configuration under `--attention-backend WEFT`. Layers find their backend by the CUDA platform's code."""
    (folder / "config.json").write_text(json.dumps({**model, "max_position_embeddings": LONGEST}))
    arguments = EngineArgs(
        model=str(folder),
        dtype=dtype,
        attention_backend=_registration._enum_member(),
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=PAGE,
        max_num_seqs=REQUESTS,
        max_num_batched_tokens=TOKENS,
    )
    with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):  # saves importing vLLM anew
        config = arguments.create_engine_config()
    config.scheduler_config.max_num_batched_tokens = TOKENS  # the CPU platform raises it for MLA
    torch.manual_seed(0)
    with (
        set_current_vllm_config(config),
        mock.patch.object(current_platform, "get_attn_backend_cls", hopper_platform().get_attn_backend_cls),
        mock.patch.object(_startup, "publish_in_background"),
    ):
        yield config


def needs_vllm(version):
    return pytest.mark.skipif(Version(vllm.__version__) < Version(version), reason=f"needs vLLM {version}")


def make_layer(name="layers.0.attn", dtype=torch.float32, kind=Attention, heads=(HEADS, KV_HEADS, DIM), **options):
    with DEVICE, set_default_torch_dtype(dtype):
        layer = kind(heads[0], heads[2], SCALE, num_kv_heads=heads[1], prefix=name, **options)
    layer._options = options
    return layer


@dataclass
class Request:
    q: torch.Tensor
    k: torch.Tensor  # all of its keys
    v: torch.Tensor
    causal: bool = True
    images: tuple = ()  # (first, last) positions

    def to(self, dtype):
        return replace(self, q=self.q.to(dtype), k=self.k.to(dtype), v=self.v.to(dtype))


def textbook_attention(layer, request):
    """In the tensors' own precision, with vLLM's meaning of each of the layer's options."""
    options, q, heads = layer._options, request.q, request.q.shape[1]
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (request.k, request.v))
    keys = torch.arange(len(k), device=DEVICE)
    queries = torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
    behind = queries - keys
    scores = torch.einsum("qhd,khd->hqk", q, k) * SCALE
    if cap := options.get("logits_soft_cap"):
        scores = cap * (scores / cap).tanh()
    if slopes := options.get("alibi_slopes"):
        distance = behind.abs().to(q) ** (0.5 if options.get("use_alibi_sqrt") else 1)
        scores = scores - q.new_tensor(slopes)[:, None, None] * distance

    window = options.get("per_layer_sliding_window", math.inf)
    visible = (behind.abs() < window) & ((behind >= 0) | (not request.causal))
    if chunk := options.get("attention_chunk_size"):
        visible &= keys // chunk == queries // chunk
    for first, last in request.images if options.get("use_mm_prefix", True) else ():
        together = (first <= queries) & (queries <= last) & (first <= keys) & (keys <= last)
        visible |= together & (behind < window) if options.get("mm_prefix_clamp_sliding_window") else together

    sinks = options.get("sinks", torch.full((heads,), -math.inf)).to(scores)
    scores = torch.cat([scores.masked_fill(~visible, -math.inf), sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], v)


def assert_textbook(output, layer, requests, formula=textbook_attention):
    """Allow twice the error of the formula itself at the same precision. Returns the rows that are left over."""
    exact = torch.cat([formula(layer, request.to(torch.float64)) for request in requests])
    plain = torch.cat([formula(layer, request.to(request.q.dtype)) for request in requests])
    rounding = 2 * torch.finfo(output.dtype).eps * exact.abs().max()
    assert (output[: len(exact)] - exact).abs().max() <= 2 * (plain - exact).abs().max() + rounding
    return output[len(exact) :]


def encode(layer, values, layer_scale):
    """Returns what the cache can hold of `[tokens, heads, dim]` values, and its bytes there."""
    if (element := ELEMENTS.get(layer.kv_cache_dtype)) is None:
        return values, values.contiguous().view(torch.uint8)
    largest = torch.finfo(element).max if element.is_floating_point else 127
    by_token = layer.kv_cache_dtype.endswith("per_token_head")
    scale, dtype = layer_scale.view(-1, 1), values.dtype
    if by_token:  # powers of two, which a writer recovers exactly from a peak of the largest code
        scale = 2.0 ** torch.randint(-8, -6, (*values.shape[:2], 1), device=DEVICE)
        values = values / values.abs().amax(-1, keepdim=True) * largest * scale
    codes = (values / scale).clamp(-largest, largest)
    codes = (codes if element.is_floating_point else codes.round()).to(element)
    stored = [codes.view(torch.uint8), scale.view(torch.uint8)] if by_token else [codes.view(torch.uint8)]
    return (codes.float() * scale).to(dtype), torch.cat(stored, dim=-1)


@dataclass
class Batch:
    common: CommonAttentionMetadata
    requests: list
    inputs: tuple  # of the new tokens, as a fused projection leaves them


class Runner:
    """One group of layers that share a cache, and input buffers whose addresses never change.

    `shard` is (rank, ranks, keys in a turn) under decode context parallelism. Warm-up is skipped unless asked for,
    since it takes the interpreter as long as two steps.
    """

    def __init__(
        self, config, *layers, layout=KVCacheLayout.LBNHC, page=PAGE, padding=0, shard=(0, 1, 1), warm_up=False
    ):
        self.config, self.layers, self.page, self.shard = config, layers, page, shard
        self.dtype, backend = layers[0].act_dtype, layers[0].get_attn_backend()
        spec = backend.customize_spec(self.make_spec())
        self.spec = replace(spec, page_size_padded=spec.page_size_bytes + padding) if padding else spec
        self.width, builder = math.ceil(LONGEST / page), backend.get_builder_cls()
        table = {"block_table_width": self.width} if builder.requires_block_table_width else {}
        self.builder = builder(self.spec, [layer.layer_name for layer in layers], config, DEVICE, **table)
        if not warm_up:
            _cold.clear()

        # The second of two layers' caches, in vLLM's own arrangement.
        pages = 1 + REQUESTS * self.width
        self.memory = torch.empty(2 * pages * self.spec.page_size_bytes, dtype=torch.int8, device=DEVICE)
        layer_stride, page_stride, *_ = compute_layout_strides(self.spec, pages, 2, layout)
        placement = KVCacheTensor(len(self.memory), ["other", "ours"], layer_stride, page_stride)
        _, self.cache = create_kv_cache_views(self.memory, self.spec, pages, layout, placement)
        for layer in layers:
            layer.bind_kv_cache(self.cache)
        self.offsets = torch.zeros(REQUESTS + 1, dtype=torch.int32, device=DEVICE)
        self.lengths = torch.zeros(REQUESTS, dtype=torch.int32, device=DEVICE)
        self.table = torch.zeros(REQUESTS, self.width, dtype=torch.int32, device=DEVICE)
        self.slots = torch.zeros(TOKENS, dtype=torch.int64, device=DEVICE)

    def make_spec(self):
        layer = self.layers[0]
        return AttentionSpec(
            block_size=self.page,
            num_kv_heads=layer.num_kv_heads,
            head_size=layer.head_size,
            head_size_v=layer.head_size_v,
            dtype=layer.kv_cache_torch_dtype if layer.kv_cache_dtype != "auto" else self.dtype,
            kv_quant_mode=get_kv_quant_mode(layer.kv_cache_dtype),
        )

    def draw(self, tokens):
        """Random q, k and v, and the bytes of k and v in the cache."""
        layer = self.layers[0]
        q = torch.randn(tokens, layer.num_heads, layer.head_size, device=DEVICE).to(self.dtype)
        if layer.query_quant is not None:  # values that its quantisation keeps
            q = encode(layer, q.view(tokens, layer._q_scale.numel(), -1), layer._q_scale)[0].view_as(q)
        (k, k_bytes), (v, v_bytes) = (
            encode(layer, torch.randn(tokens, layer.num_kv_heads, size, device=DEVICE).to(self.dtype), scale)
            for size, scale in [(layer.head_size, layer._k_scale), (layer.head_size_v, layer._v_scale)]
        )
        return (q, k, v), torch.cat([k_bytes, v_bytes], dim=-1)

    def store(self, pages, places, stored):
        self.cache.view(torch.uint8)[pages, :, places] = stored

    def prepare(self, shapes, max_query_len=None, causal=True, images=None):
        """Pad the batch as a full graph does, on shuffled pages. All that is not a request's own data is NaN."""
        free_pages = 1 + torch.randperm(REQUESTS * self.width, device=DEVICE).view(REQUESTS, -1)
        for buffer, padding in [(self.memory, -1), (self.lengths, 0), (self.table, 0), (self.slots, -1)]:
            buffer.fill_(padding)

        requests, rows, (rank, ranks, turn) = [], [], self.shard
        for index, (new, total) in enumerate(shapes):
            tensors, stored = self.draw(total)
            is_causal = causal if isinstance(causal, bool) else causal[index]
            requests.append(Request(tensors[0][-new:], *tensors[1:], is_causal, (images or {}).get(index, ())))
            positions = torch.arange(total, device=DEVICE)
            ours = positions // turn % ranks == rank
            local = (ours.cumsum(0) - 1).clamp(min=0)
            pages, places, old = free_pages[index, local // self.page], local % self.page, positions < total - new
            self.store(pages[ours & old], places[ours & old], stored[ours & old])
            self.table[index, local // self.page] = pages.int()
            self.slots[len(rows) : len(rows) + new] = (pages * self.page + places).where(ours, -1)[-new:]
            rows += torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)[-new:]
            self.lengths[index], self.offsets[index + 1 :] = total, len(rows)

        projected = torch.full((TOKENS, len(rows[0])), math.nan, dtype=self.dtype, device=DEVICE)
        projected[: len(rows)] = torch.stack(rows)
        if not isinstance(causal, bool):
            causal = torch.tensor(causal + [False] * (REQUESTS - len(causal)), dtype=torch.int32, device=DEVICE)
        common = CommonAttentionMetadata(
            query_start_loc=self.offsets,
            query_start_loc_cpu=self.offsets.to("cpu", copy=True),
            seq_lens=self.lengths,
            seq_lens_cpu_upper_bound=self.lengths.to("cpu", copy=True),
            num_reqs=REQUESTS,
            num_actual_tokens=TOKENS,
            max_query_len=max_query_len or max(new for new, _ in shapes),
            max_seq_len=LONGEST,
            block_table_tensor=self.table,
            slot_mapping=self.slots,
            causal=causal,
            mm_req_doc_ranges=images,
        )
        return Batch(common, requests, projected.split([tensor[0].numel() for tensor in tensors], dim=1))

    def forward(self, layer, batch, metadata):
        with set_forward_context(metadata, self.config, slot_mapping={layer.layer_name: batch.common.slot_mapping}):
            return layer(*batch.inputs).unflatten(1, (layer.num_heads, -1))

    def check(self, batch, metadata):
        for layer in self.layers:
            assert not assert_textbook(self.forward(layer, batch, metadata), layer, batch.requests).any()

    def step(self, shapes, **arguments):
        batch = self.prepare(shapes, **arguments)
        metadata = self.builder.build(0, batch.common)
        self.check(batch, metadata)
        return metadata

    def capture(self, bound):
        """The metadata that a full graph is captured with, for queries of up to `bound` tokens."""
        return self.builder.build_for_cudagraph_capture(self.prepare([(1, 1)] * REQUESTS, bound).common)

    def replay(self, captured, shapes, **arguments):
        """A replay runs `build` and discards its result: the graph holds the metadata that it was captured with."""
        batch = self.prepare(shapes, **arguments)
        self.builder.build(0, batch.common)
        self.check(batch, captured)


@contextmanager
def kernel_variants():
    """Collects what tells one compiled kernel from another, of each launch. The interpreter compiles nothing."""
    variants, launch = set(), _launch.Launcher.__call__

    def record(launcher, programs, *arguments, **options):
        arguments = tuple(map(_launch._as_triton_takes, arguments))
        values, constants = arguments[: launcher._first_constant], arguments[launcher._first_constant :]
        variants.add((launcher, *map(_launch._traits, values, launcher._specialised), constants, *options.items()))
        return launch(launcher, programs, *arguments, **options)

    with mock.patch.object(_launch.Launcher, "__call__", record):
        yield variants
