"""FlashAttention-3's functions on Weft: import them from here instead of from `flash_attn_interface`.

`deterministic`, `pack_gqa`, `sm_margin` and `scheduler_metadata` change no result, and Weft has no use for them.
`s_aux`, which only vLLM's build of FlashAttention has, holds sinks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import weft_attn
from weft_attn._host.checks import DENSE
from weft_attn.integrations._checks import check_axes, unstack
from weft_attn.integrations._flash import calls, kvcache
from weft_attn.integrations._flash.options import Descales, Options, add_descales, bound_queries, translate
from weft_attn.integrations._flash.packing import Packing
from weft_attn.integrations._flash.rotary import make_rotary
from weft_attn.integrations._flash.spans import dense_spans, ragged_spans

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False, *,
    s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """Attention over [batch, tokens, heads, dim].

    `return_attn_probs` gives (out, LSE). The LSE is [batch, heads, queries].
    """
    options = translate(softmax_scale, causal, window_size, softcap, s_aux, return_attn_probs)
    _extend(options, q, k, qv, (q_descale, k_descale, v_descale), None, lambda x: x.unsqueeze(1).expand(k.shape[:-1]))
    if num_splits > 1:
        options["num_splits"] = num_splits
    if attention_chunk:
        options["key_spans"] = dense_spans(q, k, attention_chunk)
    result = weft_attn.attention(q, k, v, **options)
    return _heads_first(*result) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """Attention over requests packed end to end, as [tokens, heads, dim]. The LSE is [heads, tokens].

    `seqused_q` and `seqused_k` are the true lengths of requests that do not fill their rows.
    """
    options = translate(softmax_scale, causal, window_size, softcap, s_aux, return_attn_probs)
    descales = q_descale, k_descale, v_descale
    _extend(options, q, k, qv, descales, cu_seqlens_q, lambda x: Packing(cu_seqlens_k, k.shape[0]).spread(x))
    if num_splits > 1:
        options["num_splits"] = num_splits
    if seqused_q is None:  # else the bound need not hold for the rows
        bound_queries(options, max_seqlen_q)
    if seqused_q is not None or seqused_k is not None:
        options |= {"query_lengths": seqused_q, "key_lengths": seqused_k}
    if attention_chunk:
        options["key_spans"] = ragged_spans(q, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, attention_chunk)
    result = calls.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    return _heads_first(*result) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
    return_softmax_lse: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """Write k and v after the first `cache_seqlens` tokens of the caches, and attend to all of them.

    The caches are [batch, tokens, kv_heads, dim], or with `page_table` [pages, page_size, kv_heads, dim].
    `cu_seqlens_q` divides a packed q, and `cu_seqlens_k_new` packed k and v. `rotary_cos` and `rotary_sin` turn q and
    k first. `return_softmax_lse` gives (out, LSE) and two empty tensors, where FlashAttention has its splits' results.
    """
    options = translate(softmax_scale, causal, window_size, softcap, s_aux, return_softmax_lse)
    _extend(options, q, k_cache, qv, (q_descale, k_descale, v_descale), cu_seqlens_q, None)
    if num_splits > 0:
        options["num_splits"] = num_splits
    if cu_seqlens_q is not None:
        bound_queries(options, max_seqlen_q)
    rotary = make_rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    result = kvcache.attend(
        q, k_cache, v_cache, k, v, rotary, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, options,
        cu_seqlens_q, cu_seqlens_k_new, attention_chunk,
    )  # fmt: skip
    if not return_softmax_lse:
        return result
    out, lse = _heads_first(*result)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for [batch, tokens, 3, heads, dim], or [batch, tokens, num_heads_q + 2 * kv_heads, dim]."""
    if num_heads_q is None or qkv.ndim != len(DENSE):
        q, k, v = unstack("without num_heads_q, qkv", qkv, 3, DENSE)
    else:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or min(kv_heads, num_heads_q) < 1:
            raise ValueError(f"num_heads_q is {num_heads_q}, so k and v cannot share the rest of {qkv.shape[2]} heads")
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge [splits, batch, tokens, heads, dim] into (out, LSE). Here each LSE has its heads last."""
    check_axes("out_partial", out_partial, ("splits", *DENSE))
    if out is None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    elif out_dtype not in (None, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {out_dtype}")
    return weft_attn.combine(out_partial, lse_partial, out=out)


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16, headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, has_softcap: bool = False, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """An empty tensor, since each call plans for itself. To plan once for all layers, use `weft_attn.Plan`."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _extend(
    options: Options, q: Tensor, k: Tensor, qv: Tensor | None, descales: Descales, cu_seqlens_q: Tensor | None,
    by_key: Callable[[Tensor], Tensor] | None,
) -> None:  # fmt: skip
    """With the arguments that only version 3 has."""
    if qv is not None:
        raise NotImplementedError(
            "qv is not supported. For MLA, pass torch.cat([qv, q], -1) as q, the whole latent as K, and its first "
            "columns as V"
        )
    if isinstance(q, Tensor) and q.itemsize == 1:
        options["out_dtype"] = torch.bfloat16
    if not descales[0] is descales[1] is descales[2] is None:
        batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        add_descales(options, q, k, descales, batch, by_key)


def _heads_first(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return out, lse.mT.contiguous()
