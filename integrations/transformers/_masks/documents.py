"""Documents packed into a row, which `position_ids` mark by restarting, as they do under FlashAttention.

transformers looks for them only where there is neither a cache nor a padding mask, and keeps `position_ids` from the
mask function. So Weft wraps the step that all of its mask builders share.
"""

import functools
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from weft_attn.integrations.transformers._masks.visibility import FEW_QUERIES, Step


class Positions(NamedTuple):
    """Travels as `q_offset`, which mask builders hand to the mask function untouched."""

    first_query: int | Tensor
    ids: Tensor | None  # None if there are no documents left to find


def hand_positions_to_masks() -> None:
    """Models with another attention implementation are not affected."""
    preprocess: Any = masking_utils._preprocess_mask_arguments

    @functools.wraps(preprocess)
    def with_positions(*args: Any, **kwargs: Any) -> Any:
        result = preprocess(*args, **kwargs)
        if len(args) < 6 or result[0] or result[3] == 1 or args[0]._attn_implementation != "weft":
            return result  # not a mask builder's call, a mask that is ready, or a decode step
        _, _, padding, cache, ids, _, *encoded = args
        crosses = len(encoded) > 0 and encoded[0] is not None
        if ids is None and not crosses:
            return result
        searched = padding is None and cache is None
        return *result[:5], Positions(result[5], None if crosses or searched else ids), result[6]

    masking_utils._preprocess_mask_arguments = with_positions


def are_positions(ids: object, batch: int, queries: int) -> TypeGuard[Tensor]:
    """One number a token. Rotary positions with several axes, as in Qwen-VL, restart within a document."""
    return isinstance(ids, Tensor) and ids.ndim == 2 and ids.shape[1] == queries and ids.shape[0] in (1, batch)


def number_documents(ids: Tensor, real: Tensor | None, first: int | Tensor = 0) -> Tensor:
    """Each token's document, from 0. One begins at each later real token that has the row's lowest position.

    That is not always 0: RoBERTa counts from 2. But after `first` cached tokens, the lowest may just be the next.
    """
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
    lowest = ids.where(real, ids.amax()).amin(1, keepdim=True) * (first == 0)
    return (real & (ids == lowest) & (real.cumsum(1) > 1)).cumsum(1)


def find_documents(ids: Tensor, step: Step, padding: Tensor | None) -> Tensor | None:
    """The document at each position up to the last key, or None if the host finds that there is only one.

    It looks where the answer lets a prefill keep to flags, at the price of one wait for the device.
    """
    end, first = step.first_key + step.keys, step.first_query
    real = None
    if padding is not None:
        own = torch.arange(step.queries, device=step.device) + first
        real = pad(padding.bool(), (0, 1))[:, own.clamp(max=padding.shape[1])]
    documents = number_documents(ids.to(step.device), real, first)
    has_flags = padding is None and not isinstance(first, Tensor) and not (is_tracing(ids) or ids.is_meta)
    if has_flags and (first == 0 or step.queries > FEW_QUERIES) and not documents.any():
        return None
    return documents[:, (torch.arange(end, device=step.device) - first).clamp(0, step.queries - 1)]
