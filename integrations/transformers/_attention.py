"""The attention function: translates a layer's call into one of Weft's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import weft_attn
from weft_attn._host import verify
from weft_attn._host.calls import attention_by_head
from weft_attn.integrations.transformers._arguments import check_attributes, check_keywords
from weft_attn.integrations.transformers._batching.attention import attend_in_batch
from weft_attn.integrations.transformers._masks.documents import are_positions, number_documents
from weft_attn.integrations.transformers._masks.empty_rows import fill_empty_rows
from weft_attn.integrations.transformers._masks.packing import Packing, read_packing
from weft_attn.integrations.transformers._masks.read import read_mask, without_mask
from weft_attn.integrations.transformers._masks.selection import check_choices, check_chosen, chosen_blocks, chosen_keys
from weft_attn.integrations.transformers._masks.visibility import Visibility
from weft_attn.integrations.transformers._releases import LayerInputs, kept_padding
from weft_attn.integrations.transformers._sparse import attend_to_chosen
from weft_attn.integrations.transformers._warn import announce_reference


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
    position_ids: Tensor | None = None,
    cache_position: Tensor | None = None,
    weft_layer_inputs: LayerInputs | None = None,
    batch_invariant: bool | None = None,
    **unread: Any,
) -> tuple[Tensor, None]:
    """Attend over `[batch, heads, tokens, dim]` tensors; return `[batch, queries, heads, value_dim]` and no weights.

    The mask decides what is seen, as it does for eager: not every model with a window sends `sliding_window`.
    `s_aux` has a sink for each head, and `sinks` one for each query: `[batch, heads, queries, 1]`.
    """
    check_attributes(module, s_aux if sinks is None else sinks, scaling)
    if query.is_cpu:
        announce_reference()
    q, k, v = _operands(query, key, value)
    options: dict[str, Any] = {"scale": scaling}
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if dropout and module.training:
        options["dropout_p"] = dropout
    if batch_invariant:
        options["batch_invariant"] = True

    if unread.get("read_index") is not None:
        extras = {"attention_mask": attention_mask, "position_bias": position_bias, "sinks": sinks}
        _refuse(module, "in continuous batching", **extras, indices=indices, block_indices=block_indices)
        return _in_layer(module, attend_in_batch, module, q, k, v, cu_seq_lens_q, cu_seq_lens_k, options, unread), None

    check_keywords(type(module).__name__, unread)
    queries, keys = q.shape[2], k.shape[2]
    packing = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        packing = read_packing(cu_seq_lens_q, cu_seq_lens_k, q, k)

    if position_ids is None and weft_layer_inputs is not None:
        position_ids = weft_layer_inputs.position_ids
    if queries == 1 or queries != keys or not are_positions(position_ids, q.shape[0], queries):
        position_ids = None
    marks = position_ids if packing is None else None  # offsets overrule them

    if attention_mask is not None:
        seen, bias = read_mask(attention_mask, position_bias, marks, queries, keys)
    else:
        seen, bias = without_mask(module, is_causal, cache_position, queries, keys, packing is not None), position_bias
        if (real := kept_padding(module, weft_layer_inputs, keys)) is not None:
            seen = seen.among(real)
        elif marks is not None and not seen.hides_nothing():  # only a causal layer surely attends to its own tokens
            seen = seen.in_each(number_documents(marks.to(q.device), None))
    empty_rows = seen.empty_rows
    if seen.chosen is not None:  # the mask holds the `indices`
        _refuse(module, "beside an indexer's keys", position_bias=bias, sinks=sinks, block_indices=block_indices)
        if marks is not None:
            check_chosen(marks.to(q.device), seen.chosen)
    elif position_ids is not None and (indices is not None or block_indices is not None):
        check_choices(position_ids.to(q.device), seen, bias, indices)
    if indices is not None and seen.chosen is None:
        seen = seen.among(chosen_keys(indices, keys))
    if block_indices is not None:
        seen = seen.among(chosen_blocks(module, block_indices, q.shape[1], keys))
        if attention_mask is not None:  # an indexer that is not given the mask scores padded rows' keys too
            empty_rows = ~seen.table(queries, keys, q.device).any(3, keepdim=True).transpose(1, 2)

    if bias is not None:
        options["bias"] = bias
    if sinks is not None:
        options["return_lse"] = True
    result = _in_layer(module, _attend, q, k, v, seen, packing, options)
    if sinks is None:  # a sink takes all the weight of an empty row, in eager attention too
        return result if empty_rows is None or s_aux is not None else fill_empty_rows(result, v, empty_rows), None
    out, lse = result
    return (out * (lse[..., None] - sinks.transpose(1, 2)).sigmoid()).to(out.dtype), None


def _refuse(module: torch.nn.Module, where: str, **arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{type(module).__name__} passed `{name}`, which Weft does not take {where}")


def _in_layer(module: torch.nn.Module, attend: Callable[..., Any], *arguments: Any) -> Any:
    """Under WEFT_VERIFY, a wrong result names its layer."""
    if torch.compiler.is_compiling() or not verify.enabled():
        return attend(*arguments)
    with verify.layer(f"{type(module).__name__} {getattr(module, 'layer_idx', '')}".rstrip()):
        return attend(*arguments)


def _attend(q: Tensor, k: Tensor, v: Tensor, seen: Visibility, packing: Packing | None, options: dict[str, Any]) -> Any:
    if seen.chosen is not None:  # the indexer has seen to causality, padding and offsets
        return attend_to_chosen(q, k, v, seen.chosen, options)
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
    return attention_by_head(q, k, v, {**seen.options(), **options})


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Cast and broadcast as eager's matrix products would have them."""
    operands, device = [query, key, value], query.device.type
    if torch.is_autocast_enabled(device):
        operands = [operand.to(torch.get_autocast_dtype(device)) for operand in operands]
    if query.shape[0] != key.shape[0]:  # learned queries serve the whole batch
        batch = max(query.shape[0], key.shape[0])
        operands = [operand.expand(batch, -1, -1, -1) for operand in operands]
    return operands
