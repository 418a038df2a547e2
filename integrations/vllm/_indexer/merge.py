"""Under decode context parallelism each rank lists the best of its own keys. The best of all are among those."""

from torch import Tensor
from vllm.distributed import get_dcp_group

from weft_attn._host import indexer
from weft_attn._host.compiling import in_dry_run
from weft_attn.integrations.vllm._planning.shards import Shard

_ENTRY_BYTES = 32  # a position and its score, gathered and then put in order, and the top-k's own scratch


def merge_lists(lists: Tensor, scores: Tensor, shard: Shard, scratch_bytes: int) -> None:
    """Replace this rank's lists by the whole request's, which hold positions in it and are the same on every rank."""
    group, width = get_dcp_group(), shard.ranks * lists.shape[1]
    chunk = max(scratch_bytes // (width * _ENTRY_BYTES), 1)
    for own, own_scores in zip(lists.split(chunk), scores.split(chunk), strict=True):
        positions = group.all_gather(shard.positions_of(own).masked_fill_(own < 0, -1), dim=1)
        indexer.top_k(group.all_gather(own_scores, dim=1), own.new_full([len(own)], width), own)
        if not in_dry_run():  # which leaves the chosen columns undefined
            own.copy_(positions.gather(1, own.long()))
