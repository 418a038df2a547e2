"""A mask in linear memory that passes for eager's additive tensor."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map_only

from weft_attn.integrations.transformers._masks.origin import Origin
from weft_attn.integrations.transformers._masks.visibility import Visibility
from weft_attn.integrations.transformers._warn import warn

_aten = torch.ops.aten
_TENSORS = ("spans", "mask", "unpadded_order", "unpadded_spans", "empty_rows", "chosen")
# Under inference_mode these arrive whole. Elsewhere autograd has taken them apart.
_CONVERSIONS = (_aten.to, _aten.contiguous)


class CompactMask(Tensor):
    """A `Visibility` in the guise of a `[batch, 1, queries, keys]` tensor with no storage.

    It has to be a tensor: `generate` lets only 4D tensors through to the model, and some models compute with their
    mask. The first operation on it builds eager's mask, which stands for it from then on, so that writes are kept.
    An alias, such as `mask.data`, shares that with its `original`.

    torch.compile follows plain attributes of such a tensor and no methods, so `visibility_of` is a function.
    """

    flags: tuple[Any, ...]
    spans: Tensor | None
    mask: Tensor | None
    unpadded_order: Tensor | None
    unpadded_spans: Tensor | None
    empty_rows: Tensor | None
    chosen: Tensor | None
    dense: Tensor | None
    origin: Origin | None = None
    original: "CompactMask | None" = None
    for_aliases: Tensor | None = None  # `dense` as it was built, whatever shape or storage this mask gives it later
    by_position: tuple[Tensor, Visibility] | None = None  # the last `position_ids` that a layer added, and the result
    traced_with: list[str] | None = None  # a graph's input keeps the parts it came with, even if the graph expands it

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["CompactMask"], like: Tensor, shape: tuple[int, ...], *fields: Any) -> "CompactMask":
        """`like` is an empty tensor of the mask's dtype and device, and `fields` are those of a `Visibility`."""
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def __init__(self, like: Tensor, shape: tuple[int, ...], *fields: Any) -> None:
        self.like, self.dense, self.flags = like, None, fields[: -len(_TENSORS)]
        tensors = fields[-len(_TENSORS) :]
        self.spans, self.mask, self.unpadded_order, self.unpadded_spans, self.empty_rows, self.chosen = tensors

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    # These reach for the storage without an operation.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        _expand(self).data = values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _expand(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __dlpack__(self, **options: Any) -> Any:
        return _expand(self).__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return _expand(self).numpy(force=force)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        _follow_original(self)
        names = self.traced_with or [name for name in ("like", "dense", *_TENSORS) if getattr(self, name) is not None]
        return names, (self.flags, tuple(names))

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "CompactMask":
        mask = CompactMask(tensors["like"], shape, *context[0], *map(tensors.get, _TENSORS))
        mask.dense = tensors.get("dense")
        if is_fake(mask.like):
            mask.traced_with = list(tensors)
        return mask

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        mask, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(mask, cls) and _follow_original(mask).dense is None:
            if op.overloadpacket in _CONVERSIONS:
                return op.decompose(*args, **kwargs)
            # Reentrant checkpointing detaches every input of a layer, device_map moves it, and FSDP casts it.
            if op in (_aten.alias.default, _aten.detach.default, _aten._to_copy.default):
                like = op(mask.like, **kwargs)
                if like.is_floating_point():
                    tensors = tree_map_only(Tensor, lambda t: t.to(like.device), [getattr(mask, n) for n in _TENSORS])
                    result = cls(like, mask.shape, *mask.flags, *tensors)
                    result.origin = mask.origin
                    if op.is_view:
                        result.original = mask if mask.original is None else mask.original
                    return result
        args, kwargs = tree_map_only(cls, _expand, (args, kwargs))
        return op(*args, **kwargs)


def visibility_of(mask: CompactMask) -> Visibility | None:
    """None once the model has computed with the mask, and perhaps written to it."""
    if not torch.compiler.is_compiling():
        _follow_original(mask)
    if mask.dense is not None:
        return None
    causal, window, packed, knows_positions = mask.flags
    tensors = mask.spans, mask.mask, mask.unpadded_order, mask.unpadded_spans, mask.empty_rows, mask.chosen
    return Visibility(causal, window, packed, knows_positions, *tensors)


def _follow_original(mask: CompactMask) -> CompactMask:
    if mask.original is not None and mask.dense is None and mask.original.for_aliases is not None:
        mask.dense = mask.original.for_aliases.detach()
    return mask


def _expand(mask: CompactMask) -> Any:
    """Eager's mask: 0 where a key is seen, and the dtype's lowest value elsewhere."""
    if mask.original is not None:
        _expand(mask.original)
    elif (visibility := visibility_of(mask)) is not None:
        warn(
            "This model computes with its attention mask, so Weft builds the mask in full, in quadratic memory. "
            "Layers that bypass transformers' AttentionInterface do not run on Weft's kernels."
        )
        hidden = mask.like.new_full(mask.shape, torch.finfo(mask.dtype).min)
        mask.dense = hidden.masked_fill(visibility.table(mask.shape[2], mask.shape[3], mask.device), 0)
        mask.for_aliases = mask.dense.detach()
    return _follow_original(mask).dense
