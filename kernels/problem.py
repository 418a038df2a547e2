"""What every attention launcher takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from weft_attn.kernels.steps.cache import Cache
from weft_attn.kernels.steps.cost import Rates
from weft_attn.kernels.steps.dropout import Dropout
from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.steps.masks import Masking
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.steps.scores import Scoring
from weft_attn.kernels.steps.scratch import Scratch
from weft_attn.kernels.steps.split_k import Partials
from weft_attn.kernels.tiles.items import Lengths, Queue
from weft_attn.kernels.tiles.views import View


class Problem(NamedTuple):
    """The tensors and options of one attention call."""

    q: View
    cache: Cache
    result: Result
    scoring: Scoring
    masking: Masking
    rates: Rates
    dropout: Dropout | None
    q_rotary: View | None  # q's last columns, if they come as a tensor of their own. Only sparse kernels take that
    seal: None = None  # as in `Result`


class Work(NamedTuple):
    """What one launch does of a problem: a planned queue, or a dense batch, whose items follow from its shape."""

    programs: int  # at most so many have work
    tokens: int  # of q: a request's in a dense batch, else all rows
    keys: int  # of a request in a dense batch
    partials: Partials | None  # None if no tile is split
    splits: int  # of each row tile of a dense batch
    lengths: Lengths  # of a dense batch
    queue: Queue | None = None
    page_table: torch.Tensor | int | None = None  # its address, after a first launch
    table_stride: int = 0
    sharing: Sharing | None = None
    clears_unowned: bool = False  # this launch also writes the packed rows that no request owns
    beside: int = 0  # 1 if the launch before is this batch's own: its prefill, or its shared prefixes
    scratch: Scratch | None = None


Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]  # q, k, v, out and lse

# What an attention kernel's `prepare(problem, config, sms, timer)` returns. It serves every call with that call's key.
# After its first call, its `Problem` comes as plain tuples with addresses in place of the operands.
# It may return the merge of its splits, which has to follow any launch that runs beside it.
Merge = Callable[[], None]
Launch = Callable[[tuple[Any, ...], Operands, Any], Merge | None]  # the last is its `Work` or `ListWork`
