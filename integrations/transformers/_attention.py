"""The attention function: translates a layer's call into one of Weft's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from weft_attn._host import verify
from weft_attn._host.calls import attention_by_head
from weft_attn.integrations.transformers._arguments import check_attributes, check_keywords
from weft_attn.integrations.transformers._batching.attention import attend_in_batch
from weft_attn.integrations.transformers._batching.layers import CacheProbe
from weft_attn.integrations.transformers._invariance import as_requests, check_invariant_layer, refuse_invariance
from weft_attn.integrations.transformers._masks.compact import CompactMask
from weft_attn.integrations.transformers._masks.documents import are_positions, number_documents
from weft_attn.integrations.transformers._masks.empty_rows import fill_empty_rows
from weft_attn.integrations.transformers._masks.origin import invariant_by_default
from weft_attn.integrations.transformers._masks.packing import Packing, read_packing
from weft_attn.integrations.transformers._masks.read import read_mask, without_mask
from weft_attn.integrations.transformers._masks.selection import check_choices, check_chosen, chosen_blocks, chosen_keys
from weft_attn.integrations.transformers._masks.visibility import Visibility
from weft_attn.integrations.transformers._ragged import Ragged, attend_ragged
from weft_attn.integrations.transformers._releases import LayerInputs, kept_padding
from weft_attn.integrations.transformers._sharding import check_whole_sequences
from weft_attn.integrations.transformers._sparse import attend_to_chosen
from weft_attn.integrations.transformers._trees import TREE_KEYWORDS, read_tree, tree_keyword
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
    weft_cache_probe: CacheProbe | None = None,
    batch_invariant: bool | None = None,
    **unread: Any,
) -> tuple[Tensor, None]:
    """Attend over `[batch, heads, tokens, dim]` tensors; return `[batch, queries, heads, value_dim]` and no weights.

    The mask decides what is seen, as it does for eager: not every model with a window sends `sliding_window`.
    `s_aux` has a sink for each head, and `sinks` one for each query: `[batch, heads, queries, 1]`.
    """
    check_attributes(module, s_aux if sinks is None else sinks, scaling)
    check_whole_sequences(module, is_causal)
    if weft_cache_probe is not None:
        weft_cache_probe.compare(key, value)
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
    extras = {"position_bias": position_bias, "sinks": sinks, "indices": indices, "block_indices": block_indices}
    if invariant := invariant_by_default() if batch_invariant is None else batch_invariant:
        check_invariant_layer(module, options.get("dropout_p"))
        _refuse(module, "with batch_invariant", **extras)
        options["batch_invariant"] = True

    if unread.get("read_index") is not None:
        _refuse(module, "in continuous batching", attention_mask=attention_mask, **extras)
        return _in_layer(module, attend_in_batch, module, q, k, v, cu_seq_lens_q, cu_seq_lens_k, options, unread), None

    if tree := tree_keyword(unread):
        _refuse(module, f"beside `{tree}`", **extras, cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
        return _in_layer(module, _attend_in_tree, module, q, k, v, attention_mask, is_causal, options, unread), None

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
        window, bias = unread.get("sliding_window"), position_bias
        seen = without_mask(module, is_causal, cache_position, window, queries, keys, packing is not None)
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
    if invariant:
        result = _in_layer(module, _attend_invariantly, q, k, v, attention_mask, seen, packing, marks, options)
    else:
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
        if not biased and seen.fits_offsets():
            return attend_ragged(q, k, v, Ragged(*packing, seen.causal, seen.window), options)
        if queries != keys and (seen.causal or seen.window is not None):
            raise NotImplementedError("with a cache, `cu_seq_lens_q` cannot be combined with padding or a bias")
        seen = seen.within(packing.spans(batch, queries, keys))
    elif not biased:
        seen, k, v = seen.unpad(k, v)
    return attention_by_head(q, k, v, {**seen.options(), **options})


def _attend_invariantly(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seen: Visibility, packing: Packing | None,
    marks: Tensor | None, options: dict[str, Any],
) -> Tensor:  # fmt: skip
    if not _is_a_pattern(mask, seen, options.get("bias")):
        refuse_invariance("a full attention mask, or keys that an indexer chose")
    if packing is not None:
        if not seen.fits_offsets() or (seen.window is not None and q.shape[2] != k.shape[2]):
            refuse_invariance("`cu_seq_lens_q` beside padding, chunks, or a static or sliding cache")
    elif (requests := as_requests(mask, seen, marks, q)) is not None:
        return attend_ragged(q, k, v, requests, {**options, "max_query_length": 1 if q.shape[2] == 1 else None})
    return _attend(q, k, v, seen, packing, options)


def _attend_in_tree(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool | None,
    options: dict[str, Any], keywords: dict[str, Any],
) -> Tensor:  # fmt: skip
    layer, queries, keys = type(module).__name__, q.shape[2], k.shape[2]
    check_keywords(layer, {name: value for name, value in keywords.items() if name not in TREE_KEYWORDS})
    if mask is None:
        seen, bias = without_mask(module, is_causal, None, keywords.get("sliding_window"), queries, keys, True), None
    else:
        seen, bias = read_mask(mask, None, None, queries, keys)
    if not _is_a_pattern(mask, seen, bias):
        raise NotImplementedError(f"{layer} passed a full attention mask beside `{tree_keyword(keywords)}`")
    return attend_ragged(q, k, v, read_tree(module, keywords, seen, q, k), options)


def _is_a_pattern(mask: Tensor | None, seen: Visibility, bias: Tensor | None) -> bool:
    """Whether what is seen follows from the tokens' places in their sequences, so that it holds when they move."""
    is_compact = seen.mask is None if mask is None else isinstance(mask, CompactMask)
    return is_compact and bias is None and seen.chosen is None


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Cast and broadcast as eager's matrix products would have them."""
    operands, device = [query, key, value], query.device.type
    if torch.is_autocast_enabled(device):
        operands = [operand.to(torch.get_autocast_dtype(device)) for operand in operands]
    if query.shape[0] != key.shape[0]:  # learned queries serve the whole batch
        batch = max(query.shape[0], key.shape[0])
        operands = [operand.expand(batch, -1, -1, -1) for operand in operands]
    return operands
