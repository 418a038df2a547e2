"""Keys that a sparse model's indexer chose, as a boolean mask. The indexer's own scores are quadratic already."""

import torch
from torch import Tensor

from weft_attn.integrations.transformers._masks.documents import number_documents
from weft_attn.integrations.transformers._masks.visibility import Visibility


def chosen_keys(indices: Tensor, keys: int) -> Tensor:
    """From `[batch, queries, choices]` key numbers to `[batch, 1, queries, keys]`."""
    return _marked(indices[:, None], keys)


def chosen_blocks(module: torch.nn.Module, indices: Tensor, heads: int, keys: int) -> Tensor:
    """From `[batch, groups of heads, queries, choices]` block numbers to `[batch, heads, queries, keys]`."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None:
        raise NotImplementedError(
            f"{type(module).__name__} passed `block_indices`, but has no `indexer.block_size` to give their size"
        )
    blocks = _marked(indices, (keys + size - 1) // size).repeat_interleave(heads // indices.shape[1], 1)
    return blocks.repeat_interleave(size, 3)[..., :keys]


def check_choices(position_ids: Tensor, seen: Visibility, bias: Tensor | None, indices: Tensor | None) -> None:
    """Refuse packed documents unless the indexer kept to each. Blocks never do: they count from the row's start."""
    tokens = position_ids.shape[1]
    visible = seen.table(tokens, tokens, position_ids.device)
    visible = visible[(None,) * (4 - visible.ndim)]
    if bias is not None:
        visible = visible & (bias > torch.finfo(bias.dtype).min)
    documents = number_documents(position_ids, visible.any(2).any(1))
    mixed = documents > 0
    if indices is not None:
        mixed = visible & chosen_keys(indices, tokens) & (documents[:, None, :, None] != documents[:, None, None])
    torch._assert_async(~mixed.any(), "`position_ids` restart, but this model's indexer chooses keys across documents")


def _marked(indices: Tensor, count: int) -> Tensor:
    """A negative index chooses nothing."""
    marks = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool)
    return marks.scatter(-1, indices.long().where(indices >= 0, count), True)[..., :count]
