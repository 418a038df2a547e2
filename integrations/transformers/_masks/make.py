"""The mask function: turns transformers' description of a mask into a compact one, or else into eager's."""

from typing import Any

import torch
from transformers import masking_utils

from weft_attn.integrations.transformers._arguments import check_keywords
from weft_attn.integrations.transformers._masks.compact import CompactMask
from weft_attn.integrations.transformers._masks.documents import Positions, are_positions, find_documents
from weft_attn.integrations.transformers._masks.empty_rows import ATTENTION_ONLY
from weft_attn.integrations.transformers._masks.origin import Origin, invariant_by_default
from weft_attn.integrations.transformers._masks.pattern import MaskFunction, Pattern, recognise
from weft_attn.integrations.transformers._masks.visibility import Step, Visibility, visibility
from weft_attn.integrations.transformers._warn import warn


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor | Positions = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    config: object = None,
    **unread: Any,
) -> torch.Tensor:
    """The mask for queries from position `q_offset` on and keys from `kv_offset` on.

    `attention_mask` is `[batch, positions]`, false at padding. The result is never None, which would leave causality
    to each layer's own flag.
    """
    check_keywords("The model's mask builder", unread)
    knows_positions = isinstance(q_offset, Positions)
    q_offset, ids = q_offset if isinstance(q_offset, Positions) else (q_offset, None)
    step = Step(q_length, kv_length, q_offset, kv_offset, device)
    documents = find_documents(ids, step, attention_mask) if are_positions(ids, batch_size, q_length) else None

    pattern = recognise(mask_function, foreign=use_vmap)
    if pattern is not None:
        pattern = pattern if documents is None else pattern.in_each(documents)
        may_read_empty_rows = config is not None and getattr(config, "model_type", None) not in ATTENTION_ONLY
        seen = visibility(pattern, step, attention_mask, knows_positions, q_length > 1 and may_read_empty_rows)
        like, shape = torch.empty(0, dtype=dtype, device=device), (batch_size, 1, q_length, kv_length)
        if not torch.compiler.is_compiling():
            return _with_origin(like, shape, seen, pattern, step, attention_mask)
        if invariant_by_default():
            return _outside_the_graph(like, shape, seen, pattern, step, attention_mask)
        return CompactMask(like, shape, *seen)

    warn("Weft has no compact form for this model's attention mask and builds it in full, in quadratic memory.")
    if documents is not None:
        same_document = masking_utils.packed_sequence_mask_function(documents.expand(batch_size, -1))
        mask_function = masking_utils.and_masks(mask_function, same_document)
    return masking_utils.eager_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        dtype=dtype,
        device=device,
        use_vmap=use_vmap,
    )


def _with_origin(
    like: torch.Tensor, shape: tuple[int, ...], seen: Visibility, pattern: Pattern, step: Step,
    padding: torch.Tensor | None,
) -> CompactMask:  # fmt: skip
    if isinstance(step.first_query, torch.Tensor):  # the cache advances it before the first layer attends
        step = step._replace(first_query=step.first_query.clone())
    mask = CompactMask(like, shape, *seen)
    mask.origin = Origin(pattern, step, padding, seen.knows_positions)
    return mask


_outside_the_graph = torch.compiler.disable(_with_origin, reason="WEFT_BATCH_INVARIANT builds masks outside the graph")
