"""The plans that take a group's layers through one kind of step, in buffers that a CUDA graph can keep reading."""

import torch
from torch import Tensor

import weft_attn
from weft_attn.integrations.vllm._planning.group import Group, Layer, Mask
from weft_attn.integrations.vllm._planning.metadata import Route, WeftMetadata
from weft_attn.integrations.vllm._planning.spans import band_spans, image_spans, locate_rows


class BandRoute(Route):
    def __init__(self, group: Group, mask: Mask, decoding: bool) -> None:
        self.decoding = decoding
        self._plans = {window: group.plan(mask is Mask.CAUSAL, window, decoding) for window in group.windows}

    def update(self, step: WeftMetadata) -> None:
        for plan in self._plans.values():
            plan.update(step.query_start_loc, step.key_lengths, step.block_table)

    def select(self, layer: Layer, query: Tensor) -> tuple[weft_attn.Plan, None]:
        return self._plans[layer.impl.sliding_window], None


class SpanRoute(Route):
    """The plan hides no key: causality and windows are in the spans."""

    def __init__(self, group: Group, mask: Mask, decoding: bool) -> None:
        self.decoding, self._group, self._sees_images = decoding, group, mask is Mask.IMAGES
        self._plan = group.plan(False, None, decoding)
        self._spans = {
            window: tuple(torch.zeros(group.max_tokens, dtype=torch.int32, device=group.device) for _ in range(2))
            for window in dict.fromkeys(map(_window, group.layers))
        }

    def update(self, step: WeftMetadata) -> None:
        self._plan.update(step.query_start_loc, step.key_lengths, step.block_table)
        rows = locate_rows(step)
        images = image_spans(rows, step.images) if self._sees_images and step.images else None
        for (window, clamps_images), buffers in self._spans.items():
            starts, ends = band_spans(rows, step.causal, window)
            if images is not None:
                starts = starts if clamps_images else starts.minimum(images[0])
                ends = ends.maximum(images[1])
            for buffer, positions in zip(buffers, (starts, ends), strict=True):
                buffer[: len(positions)] = self._group.shard.keys_before(positions)

    def select(self, layer: Layer, query: Tensor) -> tuple[weft_attn.Plan, tuple[Tensor, Tensor]]:
        starts, ends = self._spans[_window(layer)]
        return self._plan, (starts[: len(query)], ends[: len(query)])


def _window(layer: Layer) -> tuple[int | None, bool]:
    """Its size, and whether it hides the start of a row's own image too."""
    return layer.impl.sliding_window, getattr(layer, "mm_prefix_clamp_sliding_window", False)
