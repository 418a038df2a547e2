"""Gives each token the bits that it has in vLLM.

The kernels round a row's sums tile by tile, and count tiles from a request's first key. So each sequence has to be a
request of its own, with every key at its position: padding, another document before it, or a sliding cache that has
dropped its first keys would all move them. Nothing but `causal` and `window` may hide a key, as in vLLM.
"""

from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from weft_attn.integrations.transformers._masks.documents import number_documents
from weft_attn.integrations.transformers._masks.origin import Origin
from weft_attn.integrations.transformers._masks.pattern import Pattern
from weft_attn.integrations.transformers._masks.visibility import Step, Visibility
from weft_attn.integrations.transformers._ragged import Ragged


def refuse_invariance(case: str, advice: str = "Set WEFT_BATCH_INVARIANT=0 to run without that promise") -> NoReturn:
    raise NotImplementedError(f"With batch_invariant, Weft cannot give vLLM's attention bits for {case}. {advice}")


def check_invariant_layer(layer: torch.nn.Module, dropout: float | None) -> None:
    if getattr(layer, "kv_lora_rank", None) is not None:
        refuse_invariance("MLA, whose projections vLLM absorbs and transformers does not")
    if dropout:
        refuse_invariance("dropout", "Set the model's attention dropout to 0")


def as_requests(mask: Tensor | None, seen: Visibility, marks: Tensor | None, q: Tensor) -> Ragged | None:
    """The batch's sequences, or None if each row is one already. `marks` are `position_ids` that the layer passed."""
    if mask is None:  # keys count from the first, and only a causal layer's documents can move them
        if marks is None or seen.hides_nothing():
            return None
        tokens, left = q.shape[2], None if seen.window is None else seen.window[0]
        return _unpad(Origin(Pattern(left, 0), Step(tokens, tokens, 0, 0, q.device), None), marks, q.shape[0])
    if seen.spans is None and seen.mask is None and seen.window is None:
        return None
    return _of_mask(mask, seen.spans is None and seen.mask is None, marks, q.shape[0])


@torch.compiler.disable
def _of_mask(mask: Tensor, has_flags_alone: bool, marks: Tensor | None, batch: int) -> Ragged | None:
    """The first layer works for them all."""
    origin: Origin | None = getattr(mask, "origin", None)
    if origin is None:
        refuse_invariance("a mask that torch.compile built", "Set WEFT_BATCH_INVARIANT=1 in place of the keyword")
    if has_flags_alone and origin.step.first_key == 0:
        return None
    marks = None if origin.knows_positions else marks
    if origin.unpadded is None or origin.unpadded[0] is not marks:
        origin.unpadded = marks, _unpad(origin, marks, batch)
    return origin.unpadded[1]


@torch.compiler.disable
def _unpad(origin: Origin, marks: Tensor | None, batch: int) -> Ragged:
    """Tables here are `[batch, positions]`, from position 0 to the last key, whether or not the cache holds it."""
    pattern, step = origin.pattern, origin.step
    _check_pattern(pattern, step)
    position = torch.arange(end := step.first_key + step.keys, device=step.device)
    real = position.new_ones(batch, end, dtype=torch.bool)
    if origin.padding is not None:
        real = pad(origin.padding.bool(), (0, end - origin.padding.shape[1])).expand(batch, -1)
    if pattern.right == 0:  # a static cache has slots to spare
        real = real & (position < step.first_query + step.queries)
    if step.first_key and origin.padding is not None:
        _check_window_is_cached(pattern, step, real)

    documents = pattern.documents
    if marks is not None:
        documents += (number_documents(marks.to(step.device), real),)
    bounds = _bounds(documents, batch, position)
    key_offsets, key_rows = _offsets(real, bounds), None
    if origin.padding is not None or step.first_key or step.keys != step.queries:
        # A key that the cache has dropped lies outside every window, so any other can hold its place.
        order = _real_first(real)
        key_rows = order // end * step.keys + (order % end - step.first_key).clamp(min=0)

    if pattern.left is None and pattern.right is None and not documents:  # the queries may be other tokens
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=step.device) * step.queries
        return Ragged(offsets, key_offsets, False, None, None, key_rows)
    rows = None if origin.padding is None else _real_first(real[:, position[: step.queries] + step.first_query])
    offsets = _offsets(real & (position >= step.first_query), bounds)
    causal = pattern.right == 0
    window = None if pattern.left is None and not pattern.right else (pattern.left, None if causal else pattern.right)
    return Ragged(offsets, key_offsets, causal, window, rows, key_rows)


def _check_pattern(pattern: Pattern, step: Step) -> None:
    if pattern.chunks:
        refuse_invariance("chunked attention")
    is_bounded = pattern.left is not None or pattern.right is not None or len(pattern.documents) > 0
    if is_bounded and pattern.right != 0 and step.queries != step.keys:
        refuse_invariance("a bidirectional window or documents beside a cache")
    if step.first_key and pattern.left is None:
        refuse_invariance("a cache that drops keys of a layer with no window")


def _check_window_is_cached(pattern: Pattern, step: Step, real: Tensor) -> None:
    """A window counts real tokens, as in vLLM, but a sliding cache counts padding too."""
    cached = real[:, step.first_key : int(step.first_query)].sum(1)
    if (real[:, : step.first_key].any(1) & (cached < (pattern.left or 0))).any():
        refuse_invariance("a sliding cache that holds padding after real tokens", "Pad the prompts on the left")


def _bounds(documents: tuple[Tensor, ...], batch: int, position: Tensor) -> Tensor:
    """Where each sequence begins, and the last one ends, counted through the whole batch."""
    if not documents:
        return torch.arange(batch + 1, device=position.device) * len(position)
    begins = (position == 0).expand(batch, -1)
    for numbers in documents:
        begins = begins | (numbers.diff(prepend=numbers[:, :1]) != 0)
    return pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0]  # waits for the GPU


def _offsets(counted: Tensor, bounds: Tensor) -> Tensor:
    return pad(counted.flatten().cumsum(0), (1, 0))[bounds].int()


def _real_first(real: Tensor) -> Tensor:
    return real.flatten().byte().argsort(descending=True, stable=True)
