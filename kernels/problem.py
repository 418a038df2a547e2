"""What every attention launcher takes."""

from typing import NamedTuple

import torch

from weft_attn.kernels.steps.cache import Cache
from weft_attn.kernels.steps.cost import Rates
from weft_attn.kernels.steps.dropout import Dropout
from weft_attn.kernels.steps.epilogue import Result
from weft_attn.kernels.steps.masks import Masking
from weft_attn.kernels.steps.prefixes import Sharing
from weft_attn.kernels.steps.scores import Scoring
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


class Work(NamedTuple):
    """What one launch does of a problem: a planned queue, or a dense batch, whose items follow from its shape."""

    programs: int  # at most so many have work
    partials: Partials | None  # None if no tile is split
    queue: Queue | None = None
    page_table: torch.Tensor | None = None
    clears_unowned: bool = False  # this launch also writes the packed rows that no request owns
    splits: int = 1  # of each row tile of a dense batch
    lengths: Lengths = Lengths()  # of a dense batch
    sharing: Sharing | None = None
    beside: int = 0  # 1 if the launch before is this batch's prefill, which need not end first
    sms: int = 0  # of the chip

    @property
    def table_stride(self) -> int:
        return 0 if self.page_table is None else self.page_table.stride(0)
