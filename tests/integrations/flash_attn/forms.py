"""Requests in the forms that FlashAttention's functions take. Each call returns (output, LSE) with tokens first."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from weft_attn.integrations import flash_attn, flash_attn_interface

from .textbook import Request, rotary_tables, rotate

VERSIONS = {2: flash_attn, 3: flash_attn_interface}


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(tensors):
    return ints([0, *accumulate(map(len, tensors))], tensors[0].device)


def stack(requests):
    return [torch.stack(tensors) for tensors in zip(*requests, strict=True)]


def pack(requests):
    """The first seven arguments of `flash_attn_varlen_func`."""
    q, k, v = zip(*requests, strict=True)
    return *map(torch.cat, (q, k, v)), offsets(q), offsets(k), max(map(len, q)), max(map(len, k))


def tokens_first(version, out, lse, *rest):
    assert lse.shape == (*out.shape[:-3], out.shape[-2], out.shape[-3]) and lse.is_contiguous()
    assert not (lse.isneginf() if version == 2 else lse.isposinf()).any()
    assert all(tensor.numel() == 0 for tensor in rest)
    return out.flatten(0, -3), lse.masked_fill(lse.isposinf(), -math.inf).mT.flatten(0, -2)


def dense(version, requests, **arguments):
    results = VERSIONS[version].flash_attn_func(*stack(requests), return_attn_probs=True, **arguments)
    assert len(results) == {2: 3, 3: 2}[version]
    return tokens_first(version, *results)


def varlen(version, requests, **arguments):
    results = VERSIONS[version].flash_attn_varlen_func(*pack(requests), return_attn_probs=True, **arguments)
    assert len(results) == {2: 3, 3: 2}[version]
    return tokens_first(version, *results)


@dataclass
class Cache:
    """Holds the requests but for the `new` tokens of each, which a call appends. All else is NaN."""

    requests: list[Request]
    room: int = 48
    page_size: int | None = None
    new: list[int] | None = None
    leftpad: list[int] | None = None
    shuffled: bool = False  # among spare rows, which takes cache_batch_idx
    packed: bool = False  # q and the new tokens are divided by offsets, and end in rows that no request owns
    int_seqlens: bool = False
    rotary_dim: int = 0
    interleaved: bool = True
    rotary_seqlens: list[int] | None = None

    def __post_init__(self):
        batch, page_size = len(self.requests), self.page_size or self.room
        rows, self.device = batch + 2 * self.shuffled, self.requests[0].q.device
        self.rows = (torch.randperm(rows)[:batch] if self.shuffled else torch.arange(batch)).tolist()
        pages = rows * self.room // page_size
        order = torch.randperm(pages) if self.page_size else torch.arange(pages)
        self.table = order.view(rows, -1).to(self.device, torch.int32)
        self.starts, self.appended = self.leftpad or [0] * batch, self.new or [0] * batch
        self.kept = [len(each.k) - new for each, new in zip(self.requests, self.appended, strict=True)]
        self.seqlens = [start + kept for start, kept in zip(self.starts, self.kept, strict=True)]
        self.k, self.v = self._hold([Request(q, k[:n], v[:n]) for (q, k, v), n in self._with(self.kept)])
        self.cos, self.sin = rotary_tables(2 * self.room, self.rotary_dim, self.k)

    def _with(self, *lists):
        return zip(self.requests, *lists, strict=True)

    def _hold(self, requests):
        like, page_size = requests[0].k, self.page_size or self.room
        caches = [like.new_full((self.table.numel(), page_size, *like.shape[1:]), math.nan) for _ in "kv"]
        for (_, k, v), row, start in zip(requests, self.rows, self.starts, strict=True):
            places = torch.arange(start, start + len(k), device=self.device)
            where = self.table[row, places // page_size], places % page_size
            caches[0][where], caches[1][where] = k, v
        return caches

    def _join(self, tensors):
        spare = tensors[0].new_full((3, *tensors[0].shape[1:]), math.nan)
        return torch.cat([*tensors, spare]) if self.packed else torch.stack(tensors)

    def arguments(self, version):
        queries = [each.q for each in self.requests]
        given = {"q": self._join(queries), "k_cache": self.k, "v_cache": self.v}
        given["cache_seqlens"] = self.seqlens[0] if self.int_seqlens else ints(self.seqlens, self.device)
        if self.packed:
            given |= {"cu_seqlens_q": offsets(queries), "max_seqlen_q": max(map(len, queries))}
        if self.new:
            k, v = zip(*((each.k[n:], each.v[n:]) for each, n in self._with(self.kept)), strict=True)
            given |= {"k": self._join(k), "v": self._join(v)} | (
                {"cu_seqlens_k_new": offsets(k)} if self.packed else {}
            )
        if self.page_size:
            given["block_table" if version == 2 else "page_table"] = self.table
        if self.rotary_dim:
            given |= {"rotary_cos": self.cos, "rotary_sin": self.sin, "rotary_interleaved": self.interleaved}
        indices = {
            "cache_leftpad": self.leftpad,
            "cache_batch_idx": self.shuffled and self.rows,
            "rotary_seqlens": self.rotary_seqlens,
        }
        return given | {name: ints(values, self.device) for name, values in indices.items() if values}

    def rotated(self, causal=False, window_size=(-1, -1), attention_chunk=0, **_):
        """The requests as attention should see them."""
        if not self.rotary_dim:
            return self.requests
        advance, seen = bool(causal or max(window_size) >= 0 or attention_chunk), []
        for (q, k, v), kept, first in self._with(self.kept, self.rotary_seqlens or self.seqlens):
            q, new = (
                rotate(x, self.cos, self.sin, first + step * torch.arange(len(x)), self.interleaved)
                for x, step in ((q, advance), (k[kept:], 1))
            )
            seen.append(Request(q, torch.cat([k[:kept], new]), v))
        return seen

    def call(self, version, **arguments):
        """Also checks that the caches hold the new tokens, and that nothing else was written."""
        given = self.arguments(version)
        before = {name: given[name].clone() for name in ("q", "k") if name in given}
        results = VERSIONS[version].flash_attn_with_kvcache(**given, return_softmax_lse=True, **arguments)
        assert len(results) == {2: 2, 3: 4}[version]
        torch.testing.assert_close({name: given[name] for name in before}, before, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close([self.k, self.v], self._hold(self.rotated(**arguments)), equal_nan=True)
        tokens = sum(len(each.q) for each in self.requests)
        return [result[:tokens] for result in tokens_first(version, *results)]
