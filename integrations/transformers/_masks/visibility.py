"""Which keys each query sees, in linear memory. It is worked out once for all layers, with no host sync."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from weft_attn.integrations.transformers._masks.pattern import Pattern

# Up to here a call is a decode, which is bound by memory: copying its keys would cost more than masking them.
FEW_QUERIES = 16


class Visibility(NamedTuple):
    """Limits that all hold at once. Spans are `[2, batch or 1, queries or 1]`: the first key, and the end."""

    causal: bool | Literal["top_left"] = False
    window: tuple[int | None, int | None] | None = None
    packed: bool = False  # all that the spans add to the flags is the bounds of documents
    knows_positions: bool = False  # `position_ids` have nothing to add
    spans: Tensor | None = None
    mask: Tensor | None = None  # true attends; for padding it is [batch, 1, 1, keys]
    # The same again without a mask, which slows every tile of a prefill: spans over keys whose padding was moved last.
    unpadded_order: Tensor | None = None  # [batch, keys]
    unpadded_spans: Tensor | None = None
    empty_rows: Tensor | None = None  # [batch, queries, 1, 1], true where no key is seen; if the model needs them
    chosen: Tensor | None = None  # [batch, queries, choices], an indexer's keys. It comes with no other limit

    def hides_nothing(self) -> bool:
        limits = self.window, self.spans, self.mask, self.chosen
        return not self.causal and all(limit is None for limit in limits)

    def fits_offsets(self) -> bool:
        """Whether the flags say all that there is to say within each document."""
        return self.mask is None and (self.spans is None or self.packed)

    def options(self) -> dict[str, Any]:
        """As keywords of `weft_attn.attention`. Those at their default are left out, which saves the host's time."""
        options: dict[str, Any] = {"causal": self.causal}
        if self.window is not None:
            options["window"] = self.window
        if self.spans is not None:
            options["key_spans"] = self.spans.unbind()
        if self.mask is not None:
            options["mask"] = self.mask
        return options

    def within(self, spans: Tensor) -> "Visibility":
        return Visibility(self.causal, self.window, spans=as_table(_overlap(self.spans, spans)), mask=self.mask)

    def in_each(self, documents: Tensor) -> "Visibility":
        """Keep each token to its own document, where queries and keys are the same tokens."""
        bounds = _bounds(documents, documents)
        unpadded = None
        if self.unpadded_spans is not None and self.mask is not None:
            unpadded = as_table(_overlap(self.unpadded_spans, _count_real(self.mask[:, 0, 0], bounds)))
        spans = as_table(_overlap(self.spans, bounds))
        order = self.unpadded_order
        return Visibility(self.causal, self.window, False, True, spans, self.mask, order, unpadded, self.empty_rows)

    def among(self, mask: Tensor) -> "Visibility":
        mask = mask if self.mask is None else mask & self.mask
        return Visibility(self.causal, self.window, spans=self.spans, mask=mask)

    def unpad(self, k: Tensor, v: Tensor) -> tuple["Visibility", Tensor, Tensor]:
        """Move the padding out of the way in `[batch, heads, keys, dim]` tensors, if there is an order for that."""
        if self.unpadded_order is None:
            return self, k, v
        order = self.unpadded_order[:, None, :, None]
        k, v = (rows.gather(2, order.expand(*rows.shape[:2], -1, rows.shape[3])) for rows in (k, v))
        return Visibility(self.causal, spans=self.unpadded_spans), k, v  # no key moves later, so causality holds

    def table(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """In full: booleans that broadcast to `[batch, 1, queries, keys]`."""
        if self.chosen is not None:
            return marked(self.chosen[:, None], keys)
        left, right = self.window or (None, None)
        key = torch.arange(keys, device=device)
        diagonal = torch.arange(queries, device=device)[:, None] + (0 if self.causal == "top_left" else keys - queries)
        seen = key <= diagonal + (0 if self.causal else keys + queries if right is None else right)
        if left is not None:
            seen = seen & (key >= diagonal - left)
        if self.spans is not None:
            starts, ends = self.spans[:, :, None, :, None]
            seen = seen & (starts <= key) & (key < ends)
        return seen if self.mask is None else seen & self.mask


class Step(NamedTuple):
    """Where the queries and keys of a forward pass lie in their sequence."""

    queries: int
    keys: int
    first_query: int | Tensor  # a static cache counts on the device, and advances that tensor in place
    first_key: int
    device: torch.device | str


def visibility(
    pattern: Pattern, step: Step, padding: Tensor | None, knows_positions: bool, find_empty_rows: bool
) -> Visibility:
    """`padding` is `[batch, positions]`, false at padding. Positions past its end are padding too."""
    flags = _flags(pattern, step)
    exact = flags is not None and len(pattern.chunks) == 0
    flags = flags or Visibility()
    spans = _document_spans(pattern, step) if exact else _spans(pattern, step)
    if padding is None:
        return Visibility(flags.causal, flags.window, exact and spans is not None, knows_positions, as_table(spans))

    real = padding.bool()
    # One row of just the step's keys has no stride that matters, so an eager step can do without a table.
    is_eager_causal = flags.causal is True and flags.window is None and not torch.compiler.is_compiling()
    if is_eager_causal and step.first_key == 0 and real.shape == (1, step.keys):
        real = real.clone()  # the caller may go on to change its own
    else:
        real = as_table(real, step.first_key, step.keys)
    order = unpadded = empty = None
    find_empty_rows = find_empty_rows and not (pattern.left is None and pattern.right is None)  # as in an encoder
    if step.queries > FEW_QUERIES or find_empty_rows:
        counts = _count_real(real, _overlap(spans, _spans(Pattern(pattern.left, pattern.right), step)))
        empty = (counts[0] >= counts[1])[..., None, None] if find_empty_rows else None
    if step.queries > FEW_QUERIES:
        used = step.keys if flags.causal is True else min(step.keys, padding.shape[1] - step.first_key)
        order = real[:, :used].byte().argsort(dim=1, descending=True, stable=True)
        unpadded = as_table(counts)
    # One sequence is seldom padded, and its decode is bound by the host's time.
    if step.queries > FEW_QUERIES or real.shape[0] > 1:
        spans = _overlap(spans, _extent(real))
    spans, mask = as_table(spans), real[:, None, None]
    return Visibility(flags.causal, flags.window, False, knows_positions, spans, mask, order, unpadded, empty)


def _flags(pattern: Pattern, step: Step) -> Visibility | None:
    """The pattern's left and right limits as `causal` and `window`, if those can say them."""
    left, right = pattern.left, pattern.right
    if left is None and right is None:
        return Visibility()
    # Qwen2-MoE asks for a window of no keys when it has no sliding layer.
    if isinstance(step.first_query, Tensor) or (left or 0) < 0 or (right or 0) < 0:
        return None
    window = (left, right) if right != 0 else None if left is None else (left, None)
    if step.first_query + step.queries == step.first_key + step.keys:
        return Visibility(right == 0, window)
    return Visibility("top_left", window) if right == 0 and step.first_query == step.first_key else None


def _spans(pattern: Pattern, step: Step) -> Tensor:
    own = torch.arange(step.queries, device=step.device) + step.first_query
    starts = torch.zeros_like(own) if pattern.left is None else own - pattern.left
    ends = torch.full_like(own, step.first_key + step.keys) if pattern.right is None else own + (pattern.right + 1)
    spans = torch.stack((starts, ends))[:, None]
    for size, origins, positions in pattern.chunks:
        starts = own - ((own if positions is None else positions[:, own]) - origins[:, None]) % size
        spans = _overlap(spans, torch.stack((starts, starts + size)))
    return _overlap(_document_spans(pattern, step), (spans - step.first_key).clamp(0, step.keys))


def _document_spans(pattern: Pattern, step: Step) -> Tensor | None:
    spans = None
    for documents in pattern.documents:
        own = documents[:, torch.arange(step.queries, device=step.device) + step.first_query]
        spans = _overlap(spans, (_bounds(documents, own) - step.first_key).clamp(0, step.keys))
    return spans


def _bounds(documents: Tensor, own: Tensor) -> Tensor:
    return torch.stack([torch.searchsorted(documents, own, right=right) for right in (False, True)])


def _overlap(a: Tensor | None, b: Tensor) -> Tensor:
    return b if a is None else torch.stack((a[0].maximum(b[0]), a[1].minimum(b[1])))


def _extent(real: Tensor) -> Tensor:
    """The span from each row's first real key to its last."""
    keys = real.shape[1]
    key = torch.arange(keys, device=real.device)
    return torch.stack((key.where(real, keys).amin(1, keepdim=True), key.where(real, -1).amax(1, keepdim=True) + 1))


def _count_real(real: Tensor, spans: Tensor) -> Tensor:
    """The number of real keys before each bound, which is where that bound lies once the padding is moved last."""
    return pad(real.cumsum(1), (1, 0)).expand(2, -1, -1).gather(2, spans.expand(-1, real.shape[0], -1))


def marked(indices: Tensor, count: int) -> Tensor:
    """`count` booleans for each list of `indices`. An index that is not among them, such as -1, marks nothing."""
    marks = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool)
    return marks.scatter_(-1, indices.long().where((indices >= 0) & (indices < count), count), True)[..., :count]


def as_table(values: Any, first: int = 0, count: int | None = None) -> Any:
    """A copy of `count` columns, zero past the last, in rows that start at multiples of 16. None stays None.

    Triton compiles a kernel anew for other strides and addresses, so this keeps it to one for all lengths.
    """
    if values is None:
        return None
    columns = values.shape[-1]
    count = columns if count is None else count
    values = values if values.dtype == torch.bool else values.int()
    width = (count // 16 + 1) * 16  # never just `count`, a case that torch.compile would give a graph of its own
    return pad(values, (-first, first + width - columns))[..., :count]
