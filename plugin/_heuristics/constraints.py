"""What a caller asks of the way that work is cut up."""

from typing import NamedTuple

from weft_attn.kernels.tiles.config import LaunchConfig


class Constraints(NamedTuple):
    """The options that shape the work. A plan fixes them."""

    max_query_length: int | None = None
    num_splits: int | None = None
    batch_invariant: bool = False
    forced: LaunchConfig | None = None
    padded: bool = False  # requests have lengths apart from their rows
    shares: bool = False  # requests may have leading pages in common
