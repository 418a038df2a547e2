"""`doctor`'s quick check of the kernels: a cache write before each kind of attention, against the reference."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

import weft_attn
from weft_attn import telemetry
from weft_attn._host.verify import find_fault, paged_attention, parse_options, ragged_attention
from weft_attn.integrations.cli._doctor.finding import Finding


class _Case(NamedTuple):
    """A row of the cache has two parts: K and V, or a latent and its rotary key."""

    queries: int
    kv_heads: int = 2
    parts: tuple[int, int] = 128, 128
    mla: bool = False
    sparse: bool = False

    def keys_and_values(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        first, second = rows.split(self.parts, -1)
        return (rows, first) if self.mla else (first, second)


_CASES = {
    "prefill": _Case(40),
    "decode": _Case(1),
    "MLA decode": _Case(1, 1, (512, 64), mla=True),
    "sparse attention": _Case(2, 1, (512, 64), mla=True, sparse=True),
}
_HEADS, _KEYS, _PAGE_SIZE, _TOP_K = 4, 320, 16, 100
_REMEDY = (
    "Do not serve with this installation. Empty Triton's cache (~/.triton/cache), try WEFT_TIER=portable, "
    "and report the fault with this output."
)


def self_check(device: str) -> Iterator[Finding]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    where = "on the GPU" if device == "cuda" else "under Triton's interpreter"
    for kernel, case in _CASES.items():
        failures = _failed_compilations()
        if fault := _attend(case, dtype, device):
            yield Finding("problem", kernel, f"differs from the reference {where}: {fault}", _REMEDY)
        else:
            yield Finding("ok", kernel, f"matches the reference {where}")
        if _failed_compilations() > failures:
            remedy = "Install a supported Triton, or accept the slower kernel with WEFT_TIER=portable."
            yield Finding("problem", f"Hopper {kernel}", "did not compile, so the portable kernel runs", remedy)


def _failed_compilations() -> int:
    return sum(count for reason, count in telemetry.snapshot().fallbacks.items() if reason.endswith("compile_error"))


def _attend(case: _Case, dtype: torch.dtype, device: str) -> str | None:
    """The reference reads the keys as they were before the cache, so a wrong write shows too."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(_KEYS, case.kv_heads, sum(case.parts), generator=generator).to(device, dtype)
    k, v = case.keys_and_values(rows)
    q = torch.randn(case.queries, _HEADS, k.shape[-1], generator=generator).to(device, dtype)
    pages = torch.randperm(_KEYS // _PAGE_SIZE, generator=generator).to(device, torch.int32)
    slots = (pages[:, None] * _PAGE_SIZE + torch.arange(_PAGE_SIZE, device=device)).flatten()
    offsets, key_offsets = torch.tensor([[0, case.queries], [0, _KEYS]], dtype=torch.int32, device=device)

    cache = q.new_full((len(pages), _PAGE_SIZE, *rows.shape[1:]), torch.nan)
    parts, places = rows.split(case.parts, -1), cache.split(case.parts, -1)
    weft_attn.write_cache(parts[0], parts[1], places[0], places[1], slots)
    if case.sparse:  # to the reference, each token is a request, and its list is a table of one-token pages
        lists = torch.rand(len(q), _KEYS, generator=generator).topk(_TOP_K).indices.to(device)
        out = weft_attn.sparse_attention(q, cache.flatten(0, 1), None, slots[lists].int())
        tokens = torch.arange(len(q) + 1, device=device)
        arguments = q, k[:, None], v[:, None], tokens, tokens.diff() * _TOP_K, lists
        return find_fault(arguments, parse_options({}), paged_attention, out)
    layout = offsets, key_offsets.diff(), pages[None]
    out = weft_attn.paged_attention(q, *case.keys_and_values(cache), *layout, causal=True, max_query_length=len(q))
    return find_fault((q, k, v, offsets, key_offsets), parse_options({"causal": True}), ragged_attention, out)
