"""vLLM's masks that a band cannot describe, as a span of keys for each row of q. Nothing here waits for the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from weft_attn.integrations.vllm._planning.metadata import Images, WeftMetadata


class Rows(NamedTuple):
    """Of each row of q. Those that pad the batch hold values that are never read."""

    request: Tensor
    position: Tensor
    keys: Tensor  # of its request


def images_in(step: CommonAttentionMetadata) -> Images:
    """The bidirectional ranges that reach into the step's new tokens. A lone query has nothing ahead to see."""
    if not step.mm_req_doc_ranges or step.max_query_len == 1:
        return []
    offsets, lengths = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()
    return [
        (request, first, last)
        for request, ranges in step.mm_req_doc_ranges.items()
        for first, last in ranges
        if 0 < lengths[request] - first and lengths[request] - last <= offsets[request + 1] - offsets[request]
    ]


def locate_rows(step: WeftMetadata) -> Rows:
    ends = step.query_start_loc[1:]
    row = torch.arange(step.num_actual_tokens, dtype=ends.dtype, device=ends.device)
    request = torch.searchsorted(ends, row, right=True).clamp_(max=len(ends) - 1)
    keys = step.seq_lens[request]
    return Rows(request, keys - ends[request] + row, keys)


def band_spans(rows: Rows, causal: bool | Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """The keys from each start up to each end. A window reaches both ways, unless its request is causal."""
    starts, ends = torch.zeros_like(rows.position), rows.keys
    if window is not None:
        starts, ends = (rows.position - window + 1).clamp_(min=0), ends.minimum(rows.position + window)
    if isinstance(causal, Tensor):
        return starts, torch.where(causal[rows.request].bool(), rows.position + 1, ends)
    return starts, rows.position + 1 if causal else ends


def image_spans(rows: Rows, images: Images) -> tuple[Tensor, Tensor]:
    """The image that each row lies in, or else the row alone."""
    device, dtype = rows.position.device, rows.position.dtype
    request, first, last = async_tensor_h2d(images, device=device, dtype=dtype).unbind(1)
    position = rows.position[:, None]
    inside = (rows.request[:, None] == request) & (first <= position) & (position <= last)
    ends = torch.where(inside, last, position).amax(1) + 1
    return torch.where(inside, first, position).amin(1), ends.minimum(rows.keys)
