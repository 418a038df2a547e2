"""Compiles the kernels that public calls would launch on a chip, without that chip, and checks that they fit.

    python ahead_of_time.py [--chips CHIP ...] [--cases CASE ...] [--hashes]

CPU tensors go through the real launch path, so that arguments specialise as they would on a GPU. This is a script,
since the interpreter has to be off. It prints each kernel's shared memory, or with --hashes a hash of its code, which
a move or a rename must leave as it was.
"""

import argparse
import hashlib
import itertools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import weft_attn
from weft_attn import Chip
from weft_attn._base import chip as _chip
from weft_attn._dispatch import attention
from weft_attn._heuristics import portable
from weft_attn.kernels.tiles.formats import NAMED_FORMATS

CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Chip("cuda", 80, 108, 166912)),
    "sm_86": (GPUTarget("cuda", 86, 32), Chip("cuda", 86, 82, 101376)),
    "sm_89": (GPUTarget("cuda", 89, 32), Chip("cuda", 89, 128, 101376)),
    "sm_90": (GPUTarget("cuda", 90, 32), Chip("cuda", 90, 132, 232448)),
    "sm_100": (GPUTarget("cuda", 100, 32), Chip("cuda", 100, 148, 232448)),
    "sm_120": (GPUTarget("cuda", 120, 32), Chip("cuda", 120, 170, 101376)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Chip("hip", 0, 304, 65536)),
}
TENSOR_MEMORY = 512  # columns, on sm_100. Triton checks this only when it loads a kernel


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def pretend(name):
    """From now on launches compile for the named chip, and the returned list collects their kernels."""
    target, chip = CHIPS[name]
    kernels, run = [], JITFunction.run
    triton.runtime.driver.set_active(AbsentDriver(target))

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        if not warmup:
            kernels.append(kernel)

    JITFunction.run = compile_only
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: None  # as vLLM has one
    _chip._describe = lambda device: chip
    return kernels


def paged(dim, dtype=torch.bfloat16, value_dim=None, kv_dtype=None, heads=8, kv_heads=2, page_size=16, **options):
    """A mixed batch, unless `max_query_length` says otherwise. Its table is wide enough for shared prefixes."""
    if isinstance(kv_dtype, str):
        k, v = weft_attn.make_cache(2, page_size, kv_heads, dim, value_dim, kv_dtype=kv_dtype)
        rows, options["kv_dtype"] = torch.zeros(1, kv_heads, dim, dtype=dtype), kv_dtype
        weft_attn.write_cache(rows, rows[..., :value_dim], k, v, torch.tensor([0]), kv_dtype=kv_dtype)
    else:
        k = torch.zeros(2, page_size, kv_heads, dim, dtype=kv_dtype or dtype)
        v = k[..., :value_dim] if value_dim else k.clone()
    queries = options.get("max_query_length", 20)
    layout = torch.tensor([0, queries, queries]), torch.tensor([20, 0]), torch.zeros(2, 2**14, dtype=torch.int64)
    weft_attn.paged_attention(torch.zeros(queries, heads, dim, dtype=dtype), k, v, *layout, causal=True, **options)


def many_decodes():
    k, layout = (
        torch.zeros(2, 16, 2, 128).half(),
        (torch.arange(129), torch.ones(128).long(), torch.zeros(128, 2**10).long()),
    )
    weft_attn.paged_attention(torch.zeros(128, 8, 128).half(), k, k.clone(), *layout, max_query_length=1)


def small_mix():
    x, offsets = torch.zeros(64, 2, 64).half(), torch.tensor([0, 1, 64])
    weft_attn.ragged_attention(x, x.clone(), x.clone(), offsets, offsets, causal=True)


def dense(queries, dim, dtype=torch.float16, keys=512, **options):
    kv = torch.zeros(1, keys, 2, dim, dtype=dtype)
    weft_attn.attention(torch.zeros(1, queries, 8, dim, dtype=dtype), kv, kv.clone(), return_lse=True, **options)


def every_option(queries=32):
    lengths, by_head = torch.tensor([1]), torch.ones(8)
    dense(
        queries, 80, window=(5, 5), leading_keys=2, key_spans=(lengths, lengths), query_lengths=lengths,
        key_lengths=lengths, mask=torch.ones(queries, 512, dtype=torch.bool), bias=torch.ones(queries, 512),
        packed_mask=torch.ones(16, dtype=torch.int32), alibi_slopes=by_head, sinks=by_head, softcap=9.0, dropout_p=0.1,
        q_scale=by_head, k_scale=by_head[:2], v_scale=torch.ones(1, 512, 2), out_scale=by_head, num_splits=2,
        out_dtype=torch.float8_e4m3fn, alibi_sqrt=True,
    )  # fmt: skip


def backward(dim, dtype=torch.bfloat16, value_dim=None, tokens=32, **options):
    q, k, v = (torch.zeros(1, tokens, 2, n, dtype=dtype, requires_grad=True) for n in (dim, dim, value_dim or dim))
    try:
        weft_attn.attention(q, k, v, causal=True, **options).sum().backward()
    except NotImplementedError:  # the stated limit of chips with little shared memory
        assert dtype == torch.float32 and dim > 256


def sparse(heads, kv_dtype=torch.bfloat16, dim=576, tokens=1, **options):
    cache = torch.zeros(4, 1, 656 if kv_dtype == torch.uint8 else dim, dtype=kv_dtype)
    q, indices = torch.zeros(tokens, heads, dim, dtype=torch.bfloat16), torch.zeros(tokens, 2048, dtype=torch.int32)
    weft_attn.sparse_attention((q[..., :512], q[..., 512:]), cache, None, indices, indices[:, 0], **options)


def small_kernels():
    rows, cache = torch.zeros(1, 2, 128, dtype=torch.bfloat16), torch.zeros(1, 16, 2, 128, dtype=torch.float8_e4m3fn)
    weft_attn.write_cache(rows, rows, cache, cache.clone(), torch.tensor([0]), 0.5, torch.ones(1, 16, 2))
    weft_attn.combine(torch.zeros(2, 1, 3, 4, 40), torch.zeros(2, 1, 3, 4), torch.zeros(4), torch.tensor([0, 2]))


FP8, ONE = torch.float8_e4m3fn, torch.tensor([1])
CASES = {
    "llama": partial(paged, 128),
    "small_kernels": small_kernels,
    "every_option": every_option,
    "gpt_oss_dense": partial(dense, 32, 64, causal=True, window=(127, 0), sinks=torch.ones(8), softcap=9.0),
    "padded_prefill": partial(dense, 32, 128, causal=True, key_spans=(torch.tensor([1]), torch.tensor([9]))),
    "gemma_split": partial(paged, 256, softcap=50.0, num_splits=2),
    "mla_prefill": partial(paged, 192, value_dim=128),
    "fp8_products": partial(paged, 128, FP8, out_dtype=torch.bfloat16),
    "mla": partial(paged, 576, value_dim=512, heads=16, kv_heads=1, max_query_length=1),
    "odd_group": partial(paged, 72, heads=14),
    "drafts": partial(paged, 128, heads=24, max_query_length=16),
    "low_drafts": partial(paged, 128, FP8, max_query_length=8, out_dtype=torch.bfloat16),
    "long_key_tiles": partial(paged, 64, FP8, max_query_length=1, out_dtype=torch.bfloat16),
    "many_decodes": many_decodes,
    "small_mix": small_mix,
    "widest_softcap": partial(paged, 512, softcap=9.0),
    "widest": partial(paged, 512),
    "mla_fp8": partial(paged, 576, value_dim=512, kv_dtype=FP8, heads=128, kv_heads=1, max_query_length=1),
    "sparse": partial(sparse, 128, sinks=torch.ones(128), return_lse=True),
    "sparse_ds_mla": partial(sparse, 16, torch.uint8, tokens=64),
    "invariant": partial(paged, 128, batch_invariant=True, window=(9, 0), leading_keys=2),
    "invariant_decode": partial(paged, 128, batch_invariant=True, max_query_length=1),
    "invariant_dense": partial(dense, 32, 128, keys=4096, batch_invariant=True, causal=True, window=(127, 0)),
    "float32": partial(paged, 64, torch.float32),
    "backward": partial(backward, 128),
    "long_backward": partial(backward, 128, tokens=256, window=(9, 0)),
    "long_backward_wide": partial(backward, 192, value_dim=128, tokens=256, softcap=9.0, key_spans=(ONE, ONE)),
    "backward_options": partial(backward, 64, bias=torch.ones(32, 32).requires_grad_(), softcap=9.0, dropout_p=0.1),
}
for dim, dtype in itertools.product([16, 32, 64, 96, 128, 192, 256, 320, 512, 576], [torch.bfloat16, torch.float32]):
    shape = partial(paged, dim, dtype, 512 if dim > 512 else None)
    name = f"{dim}_{dtype.itemsize * 8}bit"
    CASES |= {name: shape, f"{name}_invariant": partial(shape, batch_invariant=True)}
    CASES |= {f"{name}_decode{n}": partial(shape, max_query_length=n) for n in (8, 16)}
    CASES[f"{name}_fp8"] = partial(shape, kv_dtype=FP8)
    CASES[f"{name}_bias"] = partial(shape, bias=torch.ones(32, 32))
    CASES[f"{name}_backward"] = partial(backward, *shape.args)
    CASES[f"{name}_long_backward"] = partial(backward, *shape.args, tokens=256)
    CASES[f"{name}_backward_bias"] = partial(backward, *shape.args, bias=torch.ones(32, 32).requires_grad_())
for kv_dtype, dim in itertools.product(NAMED_FORMATS, [32, 64, 96, 128, 256, 512]):
    if (dim, kv_dtype) not in ((32, "nvfp4"), (96, "nvfp4"), (96, "turboquant_4bit_nc")):
        CASES[f"{kv_dtype}_{dim}"] = partial(paged, dim, kv_dtype=kv_dtype)
        CASES[f"{kv_dtype}_{dim}_decode8"] = partial(paged, dim, kv_dtype=kv_dtype, max_query_length=8)
for heads, kv_dtype, dim in itertools.product([16, 32, 64], [torch.bfloat16, FP8, torch.uint8], [512, 576]):
    CASES[f"sparse_{heads}x{dim}_{str(kv_dtype).removeprefix('torch.')}"] = partial(sparse, heads, kv_dtype, dim)


def code_hash(kernel):
    return hashlib.sha256((kernel.asm.get("ptx") or kernel.asm["amdgcn"]).encode()).hexdigest()[:12]


def too_large(chip, cases, hashes):
    """Compile the cases, and return those that need more memory than the chip has, or than we said."""
    kernels, found, chosen = pretend(chip), [], []
    first_launch, refine = attention.Kernel.first_launch, attention.refine

    def launch_and_compare(self, *arguments):
        first = len(kernels)
        merge = first_launch(self, *arguments)
        (kernel, config, _), problem = chosen[-1]
        shape, fixed = self._shape, kernel.fixed_tile
        bound = fixed(shape, config.tiling)[1] if fixed else portable.shared_memory(config, shape)
        if not problem.masking.has_tables and kernels[first].metadata.shared > bound:
            found.append(f"{case} on {chip}, above its bound of {bound}")
        return merge

    attention.Kernel.first_launch = launch_and_compare
    attention.refine = lambda *arguments: chosen.append((refine(*arguments), arguments[4])) or chosen[-1][0]
    for case in cases:
        kernels.clear()
        CASES[case]()
        assert kernels
        assert all("needs Triton 3.8" in why for why in attention._failures.values()), attention._failures
        print(chip, case, *(f"{k.name}={code_hash(k) if hashes else k.metadata.shared}" for k in kernels), flush=True)
        if any(kernel.metadata.shared > CHIPS[chip][1].shared_memory for kernel in kernels):
            found.append(f"{case} on {chip}")
        if any((getattr(kernel.metadata, "tmem_size", 0) or 0) > TENSOR_MEMORY for kernel in kernels):
            found.append(f"{case} on {chip}, in tensor memory")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--hashes", action="store_true")
    arguments = parser.parse_args()
    if arguments.hashes:
        os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    check = partial(too_large, cases=arguments.cases, hashes=arguments.hashes)
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:  # Triton keeps a process's first target
        found = list(itertools.chain(*pool.map(check, arguments.chips)))
    sys.exit(f"too much on-chip memory: {', '.join(found)}" if found else 0)
