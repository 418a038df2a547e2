"""Keys that a sparse model's indexer chose.

From 5.26 on, such a layer has transformers turn their numbers into a full mask. Weft wraps that step, and keeps the
numbers. Before that the model's mask is full already, and is narrowed here.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from weft_attn.integrations.transformers._masks.compact import CompactMask
from weft_attn.integrations.transformers._masks.documents import number_documents
from weft_attn.integrations.transformers._masks.visibility import Visibility, marked

_BUILDER = "build_attention_mask_from_topk"
_ACROSS_DOCUMENTS = "`position_ids` restart, but this model's indexer chooses keys across documents"


def keep_choices_compact() -> None:
    """Models with another attention implementation are not affected."""
    if (build := getattr(masking_utils, _BUILDER, None)) is None:
        return

    @functools.wraps(build)
    def compact(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Tensor | None:
        if config._attn_implementation != "weft" or topk_indices.ndim != 3:
            return build(config, topk_indices, query_states, kv_length)
        batch, queries, _ = topk_indices.shape
        empty_rows = (topk_indices < 0).all(2)[..., None, None] if queries > 1 else None
        seen = Visibility(knows_positions=True, empty_rows=empty_rows, chosen=topk_indices)
        return CompactMask(query_states.new_empty(0), (batch, 1, queries, kv_length), *seen)

    for name, module in list(sys.modules.items()):  # models import it by name, and some may have done so
        if name.startswith("transformers.") and vars(module).get(_BUILDER) is build:
            setattr(module, _BUILDER, compact)


def chosen_keys(indices: Tensor, keys: int) -> Tensor:
    """From `[batch, queries, choices]` key numbers to `[batch, 1, queries, keys]`."""
    return marked(indices[:, None], keys)


def chosen_blocks(module: torch.nn.Module, indices: Tensor, heads: int, keys: int) -> Tensor:
    """From `[batch, groups of heads, queries, choices]` block numbers to `[batch, heads, queries, keys]`."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None:
        raise NotImplementedError(
            f"{type(module).__name__} passed `block_indices`, but has no `indexer.block_size` to give their size"
        )
    blocks = marked(indices, (keys + size - 1) // size).repeat_interleave(heads // indices.shape[1], 1)
    return blocks.repeat_interleave(size, 3)[..., :keys]


def check_chosen(position_ids: Tensor, chosen: Tensor) -> None:
    """Refuse packed documents unless the indexer kept to each. Padding chooses nothing."""
    is_key = (chosen >= 0) & (chosen < chosen.shape[1])
    documents = number_documents(position_ids, is_key.any(2)).int()
    of_keys = documents.gather(1, chosen.where(is_key, 0).flatten(1).long()).view_as(chosen)
    torch._assert_async(~(is_key & (of_keys != documents[..., None])).any(), _ACROSS_DOCUMENTS)


def check_choices(position_ids: Tensor, seen: Visibility, bias: Tensor | None, indices: Tensor | None) -> None:
    """The same beside a mask. Blocks never keep to documents: they count from the row's start."""
    tokens = position_ids.shape[1]
    visible = seen.table(tokens, tokens, position_ids.device)
    visible = visible[(None,) * (4 - visible.ndim)]
    if bias is not None:
        visible = visible & (bias > torch.finfo(bias.dtype).min)
    documents = number_documents(position_ids, visible.any(2).any(1))
    mixed = documents > 0
    if indices is not None:
        mixed = visible & chosen_keys(indices, tokens) & (documents[:, None, :, None] != documents[:, None, None])
    torch._assert_async(~mixed.any(), _ACROSS_DOCUMENTS)
