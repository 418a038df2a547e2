"""Which keys a layer's queries see, from the mask that it passed or from the lack of one."""

import torch
from torch import Tensor

from weft_attn.integrations.transformers._masks.compact import CompactMask, visibility_of
from weft_attn.integrations.transformers._masks.documents import number_documents
from weft_attn.integrations.transformers._masks.visibility import Visibility


def without_mask(
    module: torch.nn.Module, is_causal: bool | None, slots: Tensor | None, sliding_window: int | None,
    queries: int, keys: int, packed: bool,
) -> Visibility:  # fmt: skip
    """`slots` are the queries' own places among the keys. A trainer that drops the mask leaves `sliding_window`."""
    if not (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        return Visibility()
    if slots is not None and not packed:
        ends = (slots.reshape(-1, queries) + 1).clamp(max=keys)
        return Visibility().within(torch.stack(((ends - (sliding_window or keys)).clamp(min=0), ends)))
    window = (sliding_window - 1, None) if sliding_window else None
    return Visibility(queries > 1 and (True if queries == keys or packed else "top_left"), window)


def read_mask(
    mask: Tensor, bias: Tensor | None, position_ids: Tensor | None, queries: int, keys: int
) -> tuple[Visibility, Tensor | None]:
    """What the mask hides, and what it and `bias` add to the scores. `position_ids` add documents to Weft's own."""
    if torch.compiler.is_compiling():  # of a graph's input, attributes would tell how it came in and not how it is now
        mask = torch.ops.aten.alias(mask)
    if isinstance(mask, CompactMask):
        seen = None if mask.requires_grad else visibility_of(mask)
        # Where eager gets no mask at all, models do not trouble to size it.
        if seen is not None and ((mask.shape[2] == queries and mask.shape[3] == keys) or seen.hides_nothing()):
            if position_ids is not None and not seen.knows_positions:
                seen = _by_position(mask, seen, position_ids)
            return seen, bias
        mask = mask.expand(mask.shape)  # any operation gives the plain tensor
    if mask.dtype == torch.bool:
        return Visibility(mask=mask), bias
    return Visibility(), mask if bias is None else bias + mask


def _by_position(mask: CompactMask, seen: Visibility, ids: Tensor) -> Visibility:
    """For a model that gives `position_ids` to its layers and not to its mask. The first layer works for them all."""
    compiling = torch.compiler.is_compiling()
    if not compiling and mask.by_position is not None and mask.by_position[0] is ids:
        return mask.by_position[1]
    seen = seen.in_each(number_documents(ids.to(mask.device), None if seen.mask is None else seen.mask[:, 0, 0]))
    if not compiling:
        mask.by_position = ids, seen
    return seen
