"""FlashAttention-2's functions on Weft: import them from here instead of from `flash_attn`.

Gradients always repeat bit for bit, whatever `deterministic` says. `s_aux`, which FlashAttention lacks, holds sinks.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import weft_attn
from weft_attn._host.checks import DENSE, PACKED
from weft_attn.integrations._checks import check_index, unstack
from weft_attn.integrations._flash import calls, kvcache
from weft_attn.integrations._flash.options import Options, bound_queries, translate
from weft_attn.integrations._flash.rotary import make_rotary

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """Attention over [batch, tokens, heads, dim].

    `return_attn_probs` gives (out, LSE, an empty tensor). The LSE is [batch, heads, queries].
    """
    options = translate(softmax_scale, causal, window_size, softcap, s_aux, return_attn_probs)
    result = weft_attn.attention(q, k, v, **_extend(options, q, alibi_slopes, dropout_p))
    return _with_probs(*result) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None, *,
    s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """Attention over requests packed end to end, as [tokens, heads, dim]. The LSE is [heads, tokens].

    With `block_table`, k and v are [pages, page_size, kv_heads, dim], and there is no backward pass.
    """
    options = translate(softmax_scale, causal, window_size, softcap, s_aux, return_attn_probs)
    bound_queries(_extend(options, q, alibi_slopes, dropout_p), max_seqlen_q)
    if block_table is None:
        result = calls.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    else:
        check_index("cu_seqlens_k", cu_seqlens_k, ("batch + 1",), q)
        result = calls.paged(q, k, v, cu_seqlens_q, cu_seqlens_k.diff(), block_table, options)
    return _with_probs(*result) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """Write k and v after the first `cache_seqlens` tokens of the caches, and attend to all of them.

    The caches are [batch, tokens, kv_heads, dim], or with `block_table` [pages, page_size, kv_heads, dim].
    `rotary_cos` and `rotary_sin` turn q and k first. `return_softmax_lse` gives (out, LSE).
    """
    options = translate(softmax_scale, causal, window_size, softcap, s_aux, return_softmax_lse)
    _extend(options, q, alibi_slopes)
    if num_splits > 0:
        options["num_splits"] = num_splits
    rotary = make_rotary(rotary_cos, rotary_sin, rotary_interleaved, None)
    result = kvcache.attend(
        q, k_cache, v_cache, k, v, rotary, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, options
    )
    return (result[0], _lse(result[1])) if return_softmax_lse else result


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for [batch, tokens, 3, heads, dim]."""
    q, k, v = unstack("qkv", qkv, 3, DENSE)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for a `kv` of [batch, tokens, 2, kv_heads, dim]."""
    k, v = unstack("kv", kv, 2, DENSE)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` for [tokens, 3, heads, dim]."""
    q, k, v = unstack("qkv", qkv, 3, PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` for a `kv` of [tokens, 2, kv_heads, dim]."""
    k, v = unstack("kv", kv, 2, PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def _extend(options: Options, q: Tensor, alibi_slopes: Tensor | None, dropout_p: float = 0.0) -> Options:
    """With the arguments that only version 2 has."""
    if isinstance(q, Tensor) and q.itemsize == 1:  # Weft would ask for an out_dtype, which these functions lack
        raise TypeError(
            f"q has dtype {q.dtype}, but version 2 takes no 8-bit q: use weft_attn.integrations.flash_attn_interface"
        )
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    if dropout_p:
        if "return_lse" in options:
            raise NotImplementedError(
                "return_attn_probs cannot be given with dropout_p, as Weft does not return S_dmask: "
                "use weft_attn.attention with return_lse and dropout_seed, and weft_attn.dropout_mask"
            )
        options["dropout_p"] = dropout_p
    return options


def _lse(lse: Tensor) -> Tensor:
    """Heads come first, and a query that sees no key has +inf."""
    return lse.mT.contiguous().nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Without dropout, FlashAttention's S_dmask is empty too."""
    return out, _lse(lse), out.new_empty(0)
