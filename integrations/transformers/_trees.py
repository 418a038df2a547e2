"""Batches that hold a shared prompt once, in the forms that TRL, verl and `weft_attn.PrefixTree` pass."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from weft_attn.integrations.transformers._masks.packing import read_offsets
from weft_attn.integrations.transformers._masks.visibility import Visibility
from weft_attn.integrations.transformers._ragged import Ragged

_SEGMENTS = "tree_cu_seqlens_q", "tree_cu_seqlens_k"
_CHAINS = "tree_cu_chains_q", "tree_cu_chains_k"  # from TRL 1.21 on. Segments then serve its recurrent layers alone
_FOR_OTHERS = """
    tree_level_sizes tree_max_seqlen_k tree_max_seqlen_q tree_n_chunks tree_paths tree_segment_depths
    tree_segment_parents
""".split()
TREE_KEYWORDS = ("tree_kv_index", "prefix_grouper", *_SEGMENTS, *_CHAINS, *_FOR_OTHERS)

_FOLLOW_TREES = ("attention", "full_attention", "sliding_attention", "mlp", "moe")
_PATCHED_BY_TRL = ("conv", "linear_attention")


def tree_keyword(keywords: dict[str, Any]) -> str | None:
    """The keyword that makes this call's batch a tree."""
    if keywords.get("tree_kv_index") is not None:
        return "tree_kv_index"
    return None if keywords.get("prefix_grouper") is None else "prefix_grouper"


def read_tree(module: torch.nn.Module, keywords: dict[str, Any], seen: Visibility, q: Tensor, k: Tensor) -> Ragged:
    """Of the mask only the window counts: what it takes for documents, where positions fall back, are branches."""
    name = tree_keyword(keywords)
    if q.shape[2] != k.shape[2] or (seen.causal is not True and q.shape[2] > 1):
        raise NotImplementedError(
            f"{type(module).__name__} passed `{name}`, but a tree needs causal self-attention with no cached tokens"
        )
    _check_layer_types(getattr(module, "config", None), keywords.get("tree_segment_parents") is not None)
    if name == "prefix_grouper":
        return _read_groups(keywords[name], q.shape[0], q.shape[2])._replace(window=seen.window)
    if seen.mask is not None or keywords.get("prefix_grouper") is not None:
        raise ValueError("`tree_kv_index` describes the whole batch: leave out `attention_mask` and `prefix_grouper`")
    index = keywords["tree_kv_index"]
    if not isinstance(index, Tensor) or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        raise TypeError("`tree_kv_index` must be an int32 or int64 tensor of shape [keys]")
    of_queries, of_keys = _SEGMENTS if keywords.get(_CHAINS[0]) is None else _CHAINS
    offsets = read_offsets(of_queries, keywords.get(of_queries), q.shape[0] * q.shape[2], q.device)
    key_offsets = read_offsets(of_keys, keywords.get(of_keys), index.shape[0], q.device, "entries of `tree_kv_index`")
    return Ragged(offsets, key_offsets, True, seen.window, key_rows=index)


def _check_layer_types(config: object, from_trl: bool) -> None:
    """Layers that mix tokens by their place in the row would carry one branch into the next."""
    for kind in getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ():
        if kind not in _FOLLOW_TREES and not (from_trl and kind in _PATCHED_BY_TRL):
            raise NotImplementedError(
                f"This model's {kind} layers cannot follow the branches of a tree: pass its sequences unshared"
            )


@torch.compiler.disable
def _read_groups(grouper: Any, batch: int, tokens: int) -> Ragged:
    """Each row of a `PrefixGrouper` is a prompt and then its responses. The first layer works for them all."""
    if not hasattr(grouper, "group_info"):
        raise TypeError(f"`prefix_grouper` must be a PrefixGrouper that has its groups; got {type(grouper).__name__}")
    groups, real = grouper.group_info, grouper.padding_mask
    if real.shape != (batch, tokens):
        raise ValueError(f"`prefix_grouper` is for a batch of shape {list(real.shape)}; got {[batch, tokens]}")
    if (known := getattr(groups, "weft_batch", None)) is not None:
        return known

    lengths, paths, first = [], [], 0
    for group in groups:
        own = torch.arange(first, first + group.prefix_len + sum(group.suffix_lens))
        prompt, *responses = own.split([group.prefix_len, *group.suffix_lens])
        lengths += [len(prompt) + len(responses[0]), *map(len, responses[1:])]  # the prompt goes with the first
        paths += [torch.cat([prompt, response]) for response in responses]
        first += len(own)
    rows = real.flatten().nonzero()[:, 0]
    offsets, key_offsets = (rows.new_tensor([0, *accumulate(sizes)]).int() for sizes in (lengths, map(len, paths)))
    groups.weft_batch = Ragged(offsets, key_offsets, True, None, rows, rows[torch.cat(paths).to(rows.device)])
    return groups.weft_batch
