"""How Weft and each of its peers run a batch. Whatever a server does once a step is done before the calls."""

import functools
import importlib
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from weft_attn.integrations.cli._bench import quantized_implementations, sparse_implementations
from weft_attn.integrations.cli._bench.batch import Batch, Unsupported, Variants
from weft_attn.integrations.cli._bench.report import SuiteName
from weft_attn.integrations.cli._bench.workload import Workload
from weft_attn.integrations.cli._output import one_line
from weft_attn.integrations.vllm._cli import peer_kernels

Prepare = Callable[[Batch], Variants]

_FA4_FP8_SIZES = {(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)}  # of K and V, on Hopper


class Implementation(NamedTuple):
    load: Callable[[], Any]  # raises if it is not installed, or not for this GPU
    variants: Callable[[Any, Any], Variants]  # of what `load` returned, and a batch


def _window(batch: Batch) -> tuple[int, int]:
    return (batch.work.window - 1, 0) if batch.work.window else (-1, -1)


def _weft(weft: Any, batch: Batch) -> Variants:
    layout = batch.offsets, batch.key_lengths, batch.table
    options = {**batch.options, "batch_invariant": batch.work.invariant, "max_query_length": batch.work.max_queries}

    def call(q: Tensor, plan: Any, layer: int) -> Tensor:
        return weft.paged_attention(q, *batch.caches[layer], *layout, plan, out=batch.out, **options)

    # Over an FP8 latent, FlashMLA takes q in FP8, while vLLM hands Weft few heads in 16 bits.
    for q in (batch.q, batch.q.to(batch.work.dtype)) if batch.work.fp8 and batch.work.mla else (batch.q,):
        yield functools.partial(call, q, weft.plan_attention(q, *batch.caches[0], *layout, **options))


def _check_fa3(work: Workload) -> None:
    if work.mla and work.fp8:
        raise Unsupported("takes no FP8 with MLA")
    if not work.mla and work.head_dim > 256:
        raise Unsupported("takes no heads over 256")
    may_differ = work.mla or work.head_dim <= 64 or (128 < work.head_dim <= 192 and 96 < work.value_dim <= 128)
    if work.head_dim != work.value_dim and not may_differ:
        raise Unsupported(f"takes no heads of {work.head_dim} with values of {work.value_dim}")
    multiple = 16 // work.input_dtype.itemsize
    if work.head_dim % multiple or work.value_dim % multiple:
        raise Unsupported(f"needs a head size that is a multiple of {multiple}" + " in FP8" * work.fp8)
    if work.sinks and (work.heads > 64 or work.dtype != torch.bfloat16):
        raise Unsupported("takes sinks only in bfloat16, for up to 64 heads")


def _fa3(kernels: Any, batch: Batch) -> Variants:
    (plan_for, attend), work = kernels, batch.work
    _check_fa3(work)
    own = slice(work.value_dim if work.mla else 0, None)  # it takes the columns that K shares with V apart
    q, latent_q = batch.q[..., own], batch.q[..., : work.value_dim] if work.mla else None
    ones = torch.ones(len(work.lengths), work.kv_heads, device=batch.device) if work.fp8 else None
    shared = {"max_seqlen_q": work.max_queries, "max_seqlen_k": work.max_keys, "cu_seqlens_q": batch.offsets}

    def call(plan: Tensor, splits: int, layer: int) -> Tensor:
        k, v = batch.caches[layer]
        return attend(
            q, k[..., own], v, **shared, seqused_k=batch.key_lengths, block_table=batch.table, q_v=latent_q,
            softmax_scale=batch.scale, causal=work.causal, window_size=list(_window(batch)),
            softcap=work.softcap or 0.0, s_aux=batch.sinks, q_descale=ones, k_descale=ones, v_descale=ones,
            out=batch.out, scheduler_metadata=plan, num_splits=splits, fa_version=3,
        )  # fmt: skip

    for splits in (1,) if work.invariant else (32, 0):  # vLLM's setting under CUDA graphs, then its own heuristic
        plan = plan_for(
            batch_size=len(work.lengths), **shared, num_heads_q=work.heads, num_heads_kv=work.kv_heads,
            headdim=q.shape[-1], headdim_v=work.value_dim, cache_seqlens=batch.key_lengths, qkv_dtype=q.dtype,
            page_size=work.page_size, causal=work.causal, window_size=_window(batch), has_softcap=bool(work.softcap),
            num_splits=splits,
        )  # fmt: skip
        yield functools.partial(call, plan, splits)


def _fa4(kernels: Any, batch: Batch) -> Variants:
    (_, attend), work = kernels, batch.work
    sizes = work.head_dim, work.value_dim
    if not (work.fp8 or sizes == (512, 512)) or work.mla or _has_options(batch):
        raise Unsupported("is set up here for plain FP8 and heads of 512 only, without MLA, as vLLM takes it on Hopper")
    q = batch.q
    if work.fp8 and sizes == (512, 512):
        if work.page_size != 64 or not work.causal:
            raise Unsupported("takes FP8 heads of 512 only if causal, and in pages of 64")
        q = q.to(work.dtype)  # only the cache may be FP8 at this size
    elif work.fp8 and sizes not in _FA4_FP8_SIZES:
        raise Unsupported(f"takes no FP8 heads of {work.head_dim} with values of {work.value_dim}")
    ones = torch.ones(1, device=batch.device).expand(len(work.lengths), work.kv_heads)

    def call(splits: int, layer: int) -> Tensor:
        return attend(
            q, *batch.caches[layer], max_seqlen_q=work.max_queries, cu_seqlens_q=batch.offsets,
            max_seqlen_k=work.max_keys, seqused_k=batch.key_lengths, block_table=batch.table,
            softmax_scale=batch.scale, causal=work.causal, q_descale=ones, k_descale=ones, v_descale=ones,
            out=batch.out, num_splits=splits, fa_version=4,
        )  # fmt: skip

    for splits in (1,) if work.invariant or work.max_queries > 16 else (1, 32, 0):
        yield functools.partial(call, splits)


def _triton(kernels: Any, batch: Batch) -> Variants:
    (attend, modes), work = kernels, batch.work
    if work.head_dim != work.value_dim:
        raise Unsupported("needs K and V of one size")
    if not work.causal:
        raise Unsupported("is set up here for causal attention only")
    threshold, segments = 128 // work.kv_heads, 16  # as in vLLM: up to so many requests are split into so many segments
    rows = threshold * min(work.max_queries, 4), work.heads, segments
    columns = 1 << (work.head_dim - 1).bit_length()
    partials, row_max, row_sum = (torch.empty(size, device=batch.device) for size in ((*rows, columns), rows, rows))
    ones = torch.ones(1, device=batch.device).expand(len(work.lengths), work.kv_heads)

    def call(layer: int) -> Tensor:
        attend(
            batch.q, *batch.caches[layer], batch.out, cu_seqlens_q=batch.offsets, max_seqlen_q=work.max_queries,
            seqused_k=batch.key_lengths, max_seqlen_k=work.max_keys, block_table=batch.table,
            softmax_scale=batch.scale, causal=True, window_size=_window(batch), softcap=work.softcap or 0.0,
            sinks=batch.sinks, q_descale=ones if work.fp8 else None, k_descale=ones, v_descale=ones,
            kv_quant_mode=modes.FP8_PER_TENSOR if work.fp8 else modes.NONE,
            seq_threshold_3D=0 if work.invariant else threshold, num_par_softmax_segments=segments,
            softmax_segm_output=partials, softmax_segm_max=row_max, softmax_segm_expsum=row_sum,
        )  # fmt: skip
        return batch.out

    yield call


def _flashmla(kernels: Any, batch: Batch) -> Variants:
    (for_16_bits, for_fp8), work = kernels, batch.work
    if not work.mla or (work.head_dim, work.value_dim) != (576, 512):
        raise Unsupported("is for MLA's latent of 576 only")
    if work.page_size != 64:
        raise Unsupported("needs pages of 64")
    if work.invariant or _has_options(batch):
        raise Unsupported("is set up here without a window, sinks, softcap or batch invariance")
    if any(queries != work.max_queries for queries, _ in work.lengths):
        raise Unsupported("needs as many queries in each request")
    q = batch.q.unflatten(0, (len(work.lengths), work.max_queries))
    options: dict[str, Any] = {"softmax_scale": batch.scale, "causal": work.causal and work.max_queries > 1}
    if work.fp8:
        plan_for, attend = for_fp8
        plan = plan_for(batch.key_lengths, work.max_queries * work.heads, work.kv_heads)
        options |= dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device=batch.device))
    else:
        plan_for, attend = for_16_bits
        plan = plan_for()  # the first call fills it
    layout = batch.table, batch.key_lengths, work.value_dim, *plan
    yield lambda layer: attend(q, batch.caches[layer][0], *layout, **options)[0].flatten(0, 1)


def _flashinfer(flashinfer: Any, batch: Batch) -> Variants:
    work = batch.work
    if (work.head_dim, work.value_dim) != (128, 128) or work.fp8 or _has_options(batch):
        raise Unsupported("is set up here for plain 16-bit heads of 128 only, as each variant takes a minute to build")
    starts, pages = batch.integers([0, *accumulate(map(len, batch.pages))]), torch.cat(batch.pages).to(batch.device)
    layout = batch.offsets, starts, pages, (batch.key_lengths - 1) % work.page_size + 1
    shape = work.heads, work.kv_heads, work.head_dim, work.page_size
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device=batch.device)
    fixed = {"fixed_split_size": 2048 // work.page_size} if work.invariant else {}

    def call(wrapper: Any, layer: int) -> Tensor:
        return wrapper.run(batch.q, batch.caches[layer], out=batch.out)

    on_hopper = torch.cuda.get_device_capability()[0] == 9
    for backend in ("fa2", "fa3") if on_hopper and not work.invariant else ("fa2",):
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        wrapper.plan(*layout, *shape, causal=work.causal and work.max_queries > 1, q_data_type=work.dtype, **fixed)
        yield functools.partial(call, wrapper)


def _load_cudnn() -> SDPBackend:
    if torch.version.hip or not torch.backends.cudnn.is_available():
        raise RuntimeError("this build of torch has no cuDNN")
    return SDPBackend.CUDNN_ATTENTION


def _cudnn(backend: SDPBackend, batch: Batch) -> Variants:
    """Through PyTorch, on tensors without pages: an easier job than the others have."""
    work = batch.work
    if set(work.lengths) != {(work.max_keys,) * 2}:
        raise Unsupported("is set up here for whole prefills of one length only")
    if work.fp8 or work.invariant or _has_options(batch):
        raise Unsupported("takes no window, sinks, softcap, FP8 or batch invariance through PyTorch")
    q = batch.q.unflatten(0, (len(work.lengths), -1)).transpose(1, 2)
    dense = [
        [cache[batch.table].flatten(1, 2)[:, : work.max_keys].contiguous().transpose(1, 2) for cache in pair]
        for pair in batch.caches
    ]
    with sdpa_kernel(backend):  # its limits depend on the GPU and on the releases of both libraries
        if not can_use_cudnn_attention(SDPAParams(q, dense[0][0], dense[0][1], None, 0.0, work.causal, True)):
            raise Unsupported(f"PyTorch does not offer it here for this prefill with heads of {work.head_dim}")

    def call(layer: int) -> Tensor:
        k, v = dense[layer]
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=work.causal, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    yield call


def _has_options(batch: Batch) -> bool:
    return bool(batch.work.window or batch.work.sinks or batch.work.softcap)


IMPLEMENTATIONS = {
    "fa3": Implementation(functools.partial(peer_kernels.flash_attention, 3), _fa3),
    "fa4": Implementation(functools.partial(peer_kernels.flash_attention, 4), _fa4),
    "triton": Implementation(peer_kernels.triton_attention, _triton),
    "flashmla": Implementation(peer_kernels.flash_mla, _flashmla),
    "flashinfer": Implementation(functools.partial(importlib.import_module, "flashinfer"), _flashinfer),
    "cudnn": Implementation(_load_cudnn, _cudnn),
    "weft": Implementation(functools.partial(importlib.import_module, "weft_attn"), _weft),
}
SPARSE_IMPLEMENTATIONS = {
    "fa3": IMPLEMENTATIONS["fa3"]._replace(variants=sparse_implementations.fa3),
    "flashmla": Implementation(peer_kernels.flash_mla_sparse, sparse_implementations.flashmla),
    "weft": IMPLEMENTATIONS["weft"]._replace(variants=sparse_implementations.weft),
}
QUANTIZED_IMPLEMENTATIONS = {
    "triton": Implementation(peer_kernels.triton_int4, quantized_implementations.triton),
    "turboquant": Implementation(peer_kernels.turboquant, quantized_implementations.turboquant),
    "flashinfer": IMPLEMENTATIONS["flashinfer"]._replace(variants=quantized_implementations.flashinfer),
    "weft": IMPLEMENTATIONS["weft"]._replace(variants=quantized_implementations.weft),
}


def available(suite: SuiteName | None) -> dict[str, Implementation]:
    if suite == "sparse":
        return SPARSE_IMPLEMENTATIONS
    return QUANTIZED_IMPLEMENTATIONS if suite == "4bit" else IMPLEMENTATIONS


def load(names: list[str], suite: SuiteName | None = None) -> tuple[dict[str, Prepare], dict[str, str]]:
    """Those that can run here, and why each of the others cannot."""
    present: dict[str, Prepare] = {}
    absent = {}
    for name in names:
        implementation = available(suite)[name]
        try:
            present[name] = functools.partial(implementation.variants, implementation.load())
        except ModuleNotFoundError as error:
            absent[name] = f"{error.name} is not installed"
        except Exception as error:  # a library that was built for another torch or GPU can fail in any way
            absent[name] = one_line(error)
    return present, absent
