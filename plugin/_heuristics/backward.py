"""The tiles of the backward kernels."""

import functools
from dataclasses import replace

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics.portable import clamp, make_config, tile_row_bytes
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.kernels.tiles.views import padded_width


def _fit(shape: Shape, chip: Chip, resident: int, streamed: int, pair_bytes: int) -> tuple[int, int, int]:
    """Shrink a kernel to the chip. It holds `resident` rows or keys, while tiles of the others are streamed past."""
    row_bytes, stages = sum(tile_row_bytes(shape)), 3
    if chip.backend == "cuda" and (needed := 2 * 16 * row_bytes) > chip.shared_memory:  # AMD's holds them in turn
        raise NotImplementedError(
            f"the backward pass of {shape.dtype} heads of sizes {shape.head_dim} and {shape.value_dim} needs {needed} "
            f"bytes of shared memory, but the chip has {chip.shared_memory}: use a 16-bit dtype"
        )
    copies = 2 if chip.capability // 10 == 10 else 1  # for sm_100, Triton takes up to twice the buffers
    while (
        (resident + copies * stages * streamed) * row_bytes + resident * streamed * (4 + stages * pair_bytes)
    ) > chip.shared_memory:
        if stages > 2 or resident == streamed == 16:
            stages -= 1
        elif resident > streamed:
            resident //= 2
        else:
            streamed //= 2
    return resident, streamed, max(stages, 1)


@functools.lru_cache(maxsize=256)
def configure(shape: Shape, chip: Chip, pair_bytes: int) -> tuple[LaunchConfig, LaunchConfig]:
    """For the gradient of q, and for those of K and V. Each keeps its sums in half of its registers."""
    most = 32 if shape.dtype == torch.float32 else 128
    key_columns, columns = sum(shape.key_columns), sum(shape.key_columns) + shape.value_columns
    rows, keys = (clamp(2**15 // padded_width(width), 16, most) for width in (2 * key_columns, columns))
    rows, streamed_keys, q_stages = _fit(shape, chip, rows, min(rows, 64), pair_bytes)
    keys, streamed_rows, k_stages = _fit(shape, chip, keys, min(keys, 64), pair_bytes)
    by_queries = make_config(shape, chip, rows, streamed_keys, q_stages, peels_masked_tiles=True)
    by_keys = make_config(shape, chip, streamed_rows, keys, k_stages, peels_masked_tiles=True)
    q_warps, k_warps = 8 if rows == 128 else 4, 8 if keys * columns > 2**13 else 4
    return replace(by_queries, warps=q_warps), replace(by_keys, warps=k_warps)
