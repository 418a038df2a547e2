"""Attention for a step of continuous batching: one packed row of requests, with no mask.

A step of decodes alone brings a page table, and leaves its new keys to be written. Any other step has written them,
and brings each request's keys gathered from the cache. CUDA graphs pad a step with empty requests and unowned rows.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import weft_attn
from weft_attn.integrations.transformers._arguments import check_keywords
from weft_attn.integrations.transformers._batching.layers import sliding_window
from weft_attn.integrations.transformers._invariance import refuse_invariance

_PAGING = "block_table", "k_cache", "v_cache"
_FOR_OTHERS = "read_index", "write_index", "logits_indices", "logits_processor_args"  # the cache, and the sampler


@dataclass
class _Decodes:
    """What the layers of a forward pass share, and those that have used it."""

    key_lengths: Tensor
    slots: Tensor
    layers: set[torch.nn.Module] = field(default_factory=set)


@torch.compiler.disable  # K's and V's caches are overlapping views, which a compiled write would copy whole
def attend_in_batch(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    key_offsets: Tensor | None,
    options: dict[str, Any],
    keywords: dict[str, Any],
) -> Tensor:
    """From `[1, heads, tokens, dim]` tensors to `[1, tokens, heads, value_dim]`."""
    name = type(module).__name__
    check_keywords(name, {key: value for key, value in keywords.items() if key not in (*_PAGING, *_FOR_OTHERS)})
    if not isinstance(offsets, Tensor) or not isinstance(key_offsets, Tensor):
        raise NotImplementedError(
            f"{name} passed `read_index`, as in continuous batching, but not the offsets that the paged cache gives "
            "a layer when it updates it. Layers that use another's keys do not run there on Weft"
        )
    q, k, v = (operand[0].transpose(0, 1) for operand in (q, k, v))
    options = {**options, "causal": True, "max_query_length": 1 if keywords["max_length_q"] == 1 else None}
    if window := keywords.get("sliding_window") or sliding_window(module.config, module.layer_idx):
        if "batch_invariant" in options:
            refuse_invariance("a sliding window in continuous batching, whose cache drops a request's first keys")
        options["window"] = window - 1, 0
    block_table, k_cache, v_cache = map(keywords.get, _PAGING)
    if block_table is None:
        return weft_attn.ragged_attention(q, k, v, offsets, key_offsets, **options)[None]

    if k_cache is None or v_cache is None or v_cache.data_ptr() != k_cache[1].data_ptr():
        raise NotImplementedError(
            f"{name} passed `block_table`, but not a `k_cache` and a `v_cache` whose pages alternate. This release of "
            "transformers has changed its paged cache: set max_blocks_per_request=0 in ContinuousBatchingConfig"
        )
    step = _decodes(module, offsets, key_offsets, block_table, k_cache.shape[1])
    weft_attn.write_cache(k, v, k_cache[::2], v_cache[::2], step.slots)  # the odd pages of each are the other's
    return weft_attn.paged_attention(q, k_cache, v_cache, offsets, step.key_lengths, block_table, **options)[None]


def _decodes(layer: torch.nn.Module, offsets: Any, key_offsets: Tensor, table: Tensor, page_size: int) -> _Decodes:
    """The first layer works for them all, and leaves the result on the step's `offsets`.

    A graph is captured with the same tensors as the pass before it, and has to hold this work too. So a layer that
    comes again starts afresh.
    """
    step = getattr(offsets, "weft_decodes", None)
    if step is None or layer in step.layers:
        lengths = key_offsets.diff()
        newest = (lengths.long() - 1).clamp(min=0)
        pages = table.gather(1, newest[:, None] // page_size)[:, 0].long() // 2  # among the even ones
        step = offsets.weft_decodes = _Decodes(lengths, (pages * page_size + newest % page_size).where(lengths > 0, -1))
    step.layers.add(layer)
    return step
