"""Chooses each step's route, and keeps it planned, along with those that CUDA graphs hold."""

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from weft_attn.integrations.vllm._planning.group import Group, Mask
from weft_attn.integrations.vllm._planning.metadata import Route, WeftMetadata
from weft_attn.integrations.vllm._planning.routes import BandRoute, SpanRoute
from weft_attn.integrations.vllm._planning.spans import images_in
from weft_attn.integrations.vllm._planning.warm_up import ROWS
from weft_attn.integrations.vllm._refusals import refusal, refuse


class Router:
    """Has two routes for each mask: one for decode steps, and one for any mix of requests.

    A full CUDA graph keeps reading the route that it was captured with, and a step is not told which graph will replay
    it. Capture is given an upper bound on the query length, so a graph with a decode route replays only decode steps,
    but any other graph may replay any step. So a step also updates every captured route that could take it.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._routes: dict[tuple[Mask, bool], Route] = {}
        self._captured: dict[Route, None] = {}
        self._has_images = Mask.IMAGES in group.masks
        self._local_lengths = None
        if group.shard.ranks > 1:
            self._local_lengths = torch.zeros(group.max_requests, dtype=torch.int32, device=group.device)
        for mask in group.masks:
            for decoding in True, False:
                self._route(mask, decoding)

    def plan(self, common: CommonAttentionMetadata) -> WeftMetadata:
        step = describe(common)
        # Diffusion models, whose causality is a tensor, give capture no bound on the query length.
        decoding = common.max_query_len <= self.group.decode_length and isinstance(step.causal, bool)
        if self._local_lengths is not None:
            step.sharded, step.key_lengths = True, self._local_lengths[: len(step.seq_lens)]
        step.route = self._route(self._mask(common), decoding)
        if self._has_images:
            step.images = images_in(common)
            if step.images or self.group.batch_invariant:  # there, another request's image must not change the kernel
                step.mm_prefix_range = self._route(Mask.IMAGES, decoding)
        elif common.mm_req_doc_ranges and not self.group.takes_images and any(common.mm_req_doc_ranges.values()):
            refuse(refusal("the metadata field 'mm_req_doc_ranges' in a model without is_mm_prefix_lm", "TRITON_ATTN"))
        self.update(step)
        for route in self._captured:
            if route is not step.route and route is not step.mm_prefix_range and (decoding or not route.decoding):
                route.update(step)
        return step

    def capture(self, step: WeftMetadata, max_query_length: int) -> None:
        """Note that a graph will hold this step's routes. vLLM captures without images, but may replay with them."""
        assert step.route is not None
        if self._has_images and max_query_length > 1:
            step.mm_prefix_range = self._route(Mask.IMAGES, step.route.decoding)
            step.mm_prefix_range.update(step)
        self._captured |= dict.fromkeys(filter(None, (step.route, step.mm_prefix_range)))

    def update(self, step: WeftMetadata) -> None:
        """Plan the step's own routes from its lengths, which a drafter advances in place."""
        if step.sharded:
            step.key_lengths.copy_(self.group.shard.keys_before(step.seq_lens))
        for route in step.route, step.mm_prefix_range:
            if route is not None:
                route.update(step)

    def run_empty_steps(self) -> None:
        """A step on each route. It has no request, so it launches every kernel and touches no page."""
        for route in self._routes.values():
            step = empty_step(min(ROWS, self.group.max_tokens), self.group.device)
            step.route, step.sharded = route, self._local_lengths is not None
            route.update(step)
            for layer in self.group.layers:
                layer.impl.warm_up(layer, step)

    def _mask(self, common: CommonAttentionMetadata) -> Mask:
        if not isinstance(common.causal, bool):
            return Mask.SPANS
        if self._local_lengths is not None:
            sees_whole_shard = common.max_query_len == 1 and self.group.windows == [None]
            if self.group.batch_invariant or not sees_whole_shard:
                return Mask.SPANS
        return Mask.CAUSAL if common.causal else Mask.BIDIRECTIONAL

    def _route(self, mask: Mask, decoding: bool) -> Route:
        if (route := self._routes.get((mask, decoding))) is None:
            kind = BandRoute if mask in (Mask.CAUSAL, Mask.BIDIRECTIONAL) else SpanRoute
            route = self._routes[mask, decoding] = kind(self.group, mask, decoding)
        return route


def describe(common: CommonAttentionMetadata) -> WeftMetadata:
    """A step without its routes."""
    offsets, lengths = common.query_start_loc, common.seq_lens
    if offsets.shape[0] > lengths.shape[0] + 1:  # some models leave the padding in
        offsets = offsets[: lengths.shape[0] + 1]
    table, slots = common.block_table_tensor, common.slot_mapping
    return WeftMetadata(offsets, lengths, table, slots, common.num_actual_tokens, common.causal, lengths)


def empty_step(rows: int, device: torch.device) -> WeftMetadata:
    offsets, lengths, table = (torch.zeros(size, dtype=torch.int32, device=device) for size in (2, 1, (1, 1)))
    slots = torch.full((rows,), -1, dtype=torch.int64, device=device)
    return WeftMetadata(offsets, lengths, table, slots, rows, True, lengths)
