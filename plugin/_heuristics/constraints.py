"""What a caller asks of the way that work is cut up."""

from typing import NamedTuple

from weft_attn.kernels.tiles.config import LaunchConfig


class Constraints(NamedTuple):
    """The options and settings that shape the work. A plan fixes them."""

    max_query_length: int | None = None
    num_splits: int | None = None
    batch_invariant: bool = False
    forced: LaunchConfig | None = None
    portable: bool = False  # by a setting
    features: frozenset[str] = frozenset()  # those of the call that are known when its tiles are chosen
    windowed: bool = False
    shares: bool = False  # requests may have leading pages in common
    many_rows: bool = False  # and so many may, that tall tiles could pay for a launch
    few_decodes: bool = False  # so few that they may go with the prefills
    short: bool = False  # no request has so many keys that splitting or sharing them would pay for a launch
    very_short: bool = False  # nor so many that the Hopper prefill would make up for its longer start
    few_pairs: bool = False  # of a row and a key: a tall tile's partial results would take longer than its products
    tiny: bool = False  # latency is all that counts


def check_invariance(batch_invariant: bool, num_splits: int | None) -> None:
    if batch_invariant and num_splits is not None:
        raise ValueError("batch_invariant splits keys at fixed positions, so num_splits cannot be given with it")
