"""The tiles of the Hopper backward kernel, as shared memory and registers allow them. This needs no Gluon."""

from dataclasses import dataclass, replace

from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.views import padded_width


@dataclass(frozen=True)
class Geometry:
    """A tile of keys is resident. Each step streams one head's tile of rows past it."""

    tiling: Tiling
    columns: int  # of q and K, which may come in two tiles
    rest: int
    values: int
    fused: bool  # it also sums the gradient of q, which wide heads leave no room for
    splits: int = 1  # of each group of heads. `tiling` counts them as KV heads of their own

    def split(self, splits: int) -> "Geometry":
        tiling = replace(self.tiling, kv_heads=self.tiling.kv_heads * splits, group=self.tiling.group // splits)
        return replace(self, tiling=tiling, splits=splits)

    @property
    def token_bytes(self) -> int:
        """Of K and V, or of q and the output's gradient."""
        return 2 * (self.columns + self.rest + self.values)


def choose_tiling(kv_heads: int, group: int, head_dim: int, value_dim: int) -> Tiling:
    """The sums for K and V take up to 128 registers a thread, and a step's scores and their gradients most others."""
    width = padded_width(max(head_dim, value_dim), 64)
    return Tiling(kv_heads, group, rows=128 if width == 64 else 64, heads=1, keys=128 if width <= 128 else 64)


def choose_geometry(tiling: Tiling, head_dim: int, value_dim: int) -> Geometry:
    if (width := padded_width(max(head_dim, value_dim), 64)) <= 128:
        return Geometry(tiling, width, 0, width, fused=True)
    columns, rest = (128, 64) if 128 < head_dim <= 192 else (padded_width(head_dim, 128), 0)
    return Geometry(tiling, columns, rest, padded_width(value_dim, 128), fused=False)


def choose_splits(group: int, items: int, sms: int) -> int:
    """Under a causal mask the longest item is twice the mean, so the launch needs about two for each SM."""
    return next(n for n in range(1, group + 1) if group % n == 0 and (n == group or n * items >= 1.9 * sms))
