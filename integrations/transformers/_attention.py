"""The attention function: translates a layer's call into `weft_attn.attention` or `weft_attn.ragged_attention`."""

from typing import Any

import torch
from torch import Tensor

import weft_attn
from weft_attn import _verify
from weft_attn._replay import Replays
from weft_attn.integrations.transformers._compact_mask import CompactMask, visibility_of
from weft_attn.integrations.transformers._packing import Packing, read_packing
from weft_attn.integrations.transformers._selection import chosen_blocks, chosen_keys
from weft_attn.integrations.transformers._visibility import Visibility
from weft_attn.integrations.transformers._warn import warn

# They would change the result. Any other argument that reaches us, such as use_cache, is the model's own business.
_CONTINUOUS_BATCHING = ("block_table", "read_index", "write_index")

_dense_calls = Replays()


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend over `[batch, heads, tokens, dim]` tensors; return `[batch, queries, heads, value_dim]` and no weights.

    The mask decides what is seen, as it does for eager: not every model with a window sends `sliding_window`.
    `s_aux` has a sink for each head, and `sinks` one for each query: `[batch, heads, queries, 1]`.
    """
    _check_arguments(module, kwargs)
    q, k, v = _operands(query, key, value)
    queries, keys = q.shape[2], k.shape[2]
    packing = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        packing = read_packing(cu_seq_lens_q, cu_seq_lens_k, q, k)

    if attention_mask is not None:
        seen, bias = _read_mask(attention_mask, position_bias, queries, keys)
    elif queries > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        seen, bias = Visibility(True if queries == keys or packing is not None else "top_left"), position_bias
    else:
        seen, bias = Visibility(), position_bias
    if indices is not None:
        seen = seen.among(chosen_keys(indices, keys))
    if block_indices is not None:
        seen = seen.among(chosen_blocks(module, block_indices, q.shape[1], keys))

    options: dict[str, Any] = {"scale": scaling}
    if bias is not None:
        options["bias"] = bias
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if dropout and module.training:
        options["dropout_p"] = dropout
    if sinks is not None:
        options["return_lse"] = True

    if torch.compiler.is_compiling() or not _verify.enabled():
        result = _attend(q, k, v, seen, packing, options)
    else:
        with _verify.layer(f"{type(module).__name__} {getattr(module, 'layer_idx', '')}".rstrip()):
            result = _attend(q, k, v, seen, packing, options)
    if sinks is None:
        return result, None
    out, lse = result
    return (out * (lse[..., None] - sinks.transpose(1, 2)).sigmoid()).to(out.dtype), None


def _attend(q: Tensor, k: Tensor, v: Tensor, seen: Visibility, packing: Packing | None, options: dict[str, Any]) -> Any:
    biased = "bias" in options  # a bias knows its keys by their place, so they cannot move
    if packing is not None:
        batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
        # Offsets overrule the documents that transformers infers from position_ids, as they do for FlashAttention.
        if not biased and seen.mask is None and (seen.spans is None or seen.packed):
            q, k, v = (operand.transpose(1, 2).flatten(0, 1) for operand in (q, k, v))
            result = weft_attn.ragged_attention(q, k, v, *packing, causal=seen.causal, window=seen.window, **options)
            if isinstance(result, Tensor):
                return result.unflatten(0, (batch, queries))
            return [part.unflatten(0, (batch, queries)) for part in result]
        if queries != keys and (seen.causal or seen.window is not None):
            raise NotImplementedError("with a cache, `cu_seq_lens_q` cannot be combined with padding or a bias")
        seen = seen.within(packing.spans(batch, queries, keys))
    elif not biased:
        seen, k, v = seen.unpad(k, v)
    options = {**seen.options(), **options}
    if torch.compiler.is_compiling():
        return _attend_dense(q, k, v, options)
    return _dense_calls.call(_attend_dense, (q, k, v, options), options)


def _attend_dense(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """A replay of this needs no views, which would take a fifth of a decode's time on the host."""
    return weft_attn.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)


def _check_arguments(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    for name in _CONTINUOUS_BATCHING:
        if arguments.get(name) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passed `{name}`, but attn_implementation='weft' does not support "
                "continuous batching"
            )
    if arguments.get("output_attentions"):
        warn("Weft returns no attention weights: output_attentions needs 'eager'.")


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Cast and broadcast as eager's matrix products would have them."""
    operands, device = [query, key, value], query.device.type
    if torch.is_autocast_enabled(device):
        operands = [operand.to(torch.get_autocast_dtype(device)) for operand in operands]
    if query.shape[0] != key.shape[0]:  # learned queries serve the whole batch
        batch = max(query.shape[0], key.shape[0])
        operands = [operand.expand(batch, -1, -1, -1) for operand in operands]
    return operands


def _read_mask(mask: Tensor, bias: Tensor | None, queries: int, keys: int) -> tuple[Visibility, Tensor | None]:
    """What the mask hides, and what it and `bias` add to the scores."""
    if torch.compiler.is_compiling():  # of a graph's input, attributes would tell how it came in and not how it is now
        mask = torch.ops.aten.alias(mask)
    if isinstance(mask, CompactMask):
        seen = visibility_of(mask)
        # Where eager gets no mask at all, models do not trouble to size it.
        if seen is not None and ((mask.shape[2] == queries and mask.shape[3] == keys) or seen.hides_nothing()):
            return seen, bias
        mask = mask.expand(mask.shape)  # any operation gives the plain tensor
    if mask.dtype == torch.bool:
        return Visibility(mask=mask), bias
    return Visibility(), mask if bias is None else bias + mask
